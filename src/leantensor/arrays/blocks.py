"""Cut a shape into blocks of bounded size, for work that needs a temporary."""

import itertools
import math
from collections.abc import Iterator, Sequence

Block = tuple[slice, ...]


def blocks(shape: Sequence[int], most: int) -> Iterator[Block]:
    """A slice for each axis. A block has at most `most` elements, consecutive in C order."""
    extents = [
        max(1, min(size, most // max(1, math.prod(shape[axis + 1 :]))))
        for axis, size in enumerate(shape)
    ]
    starts = (range(0, size, extent) for size, extent in zip(shape, extents, strict=True))
    for origin in itertools.product(*starts):
        yield tuple(
            slice(x, min(x + n, size)) for x, n, size in zip(origin, extents, shape, strict=True)
        )
