"""The span of addresses that an array touches, to tell cheaply which arrays may share memory."""

from collections.abc import Sequence


def reach_of(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """From the first element, in bytes: where the array starts, and where it has ended."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(shape, strides, strict=True)]
    return sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0) + itemsize
