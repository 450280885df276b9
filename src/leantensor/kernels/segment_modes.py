"""What a segment kernel can be asked, on any device."""

from typing import Any, NamedTuple

SUM, MEAN, SQRT_N, MAX, MIN = range(5)
# The two halves of an extreme's gradient, on devices.
FIRST_MATCH = 5  # the first position whose value equals the segment's row of `matches`, or is NaN
SUM_OF_WINS = 6  # the sum, over the columns in which the entry's row of `matches` equals its tag
NO_PADDING = -1


class DeviceEntries(NamedTuple):
    """Contiguous 1-D tensors, in the order of the segments."""

    indices: Any  # None: entry i is row i
    offsets: Any  # one more than there are segments
    size: int
    weights: Any = None
    padding: int = NO_PADDING
    tags: Any = None
