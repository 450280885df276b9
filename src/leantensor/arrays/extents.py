"""The span of addresses that an array touches, to tell cheaply which arrays may share memory."""

import bisect
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from leantensor.arrays.views import address_of

Extent = tuple[int, int]  # the first byte, and one past the last


def extent_of(array: Any) -> Extent:
    """Of an ndarray or a dense tensor."""
    if isinstance(array, np.ndarray):
        start, steps = address_of(array), array.strides
    else:
        start, steps = array.data_ptr(), tuple(x * array.itemsize for x in array.stride())
    if 0 in array.shape:
        return start, start
    reaches = [(size - 1) * step for size, step in zip(array.shape, steps, strict=True)]
    return (
        start + sum(x for x in reaches if x < 0),
        start + sum(x for x in reaches if x > 0) + array.itemsize,
    )


class Extents:
    """The memory of several arrays."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        ordered = sorted(x for x in extents if x[0] < x[1])
        self._starts = [start for start, _ in ordered]
        self._ends = list(itertools.accumulate((end for _, end in ordered), max))

    def meets(self, extent: Extent) -> bool:
        before = bisect.bisect_left(self._starts, extent[1])
        return before > 0 and self._ends[before - 1] > extent[0]
