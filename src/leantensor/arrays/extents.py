"""The span of addresses that an array touches, to tell cheaply which arrays may share memory."""

from collections.abc import Sequence

import numpy as np

from leantensor.arrays.dtypes import Array


def reach_of(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """From the first element, in bytes: where the array starts, and where it has ended."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0) + itemsize


def find_overlaps(written: Array, read: Array) -> tuple[bool, Array]:
    """Whether written spans meet each other, and which read ones meet them.

    Each has a row of starts and a row of ends.
    """
    ordered = written.copy()
    ordered.sort()  # starts and ends each by themselves: counting needs no pairs
    starts, ends = ordered[0], ordered[1]
    met = starts.searchsorted(read[1]) > ends.searchsorted(read[0], "right")
    return bool(np.count_nonzero(starts[1:] < ends[:-1])), met.nonzero()[0]
