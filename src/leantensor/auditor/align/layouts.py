"""The ways in which two programs may lay out the same values, as heads first or tokens first."""

import functools
import itertools
import operator
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import Array

Shape = tuple[int, ...]

_MOST_AXES = 5


class Relayout(NamedTuple):
    """Split a tensor's axes, reorder them, and merge them again."""

    start: Shape
    split: Shape
    axes: Shape
    end: Shape

    def apply(self, value: Array) -> Array:
        return value.reshape(self.split).transpose(self.axes).reshape(self.end)

    def undo(self, value: Array) -> Array:
        moved = value.reshape([self.split[x] for x in self.axes])
        return moved.transpose(np.argsort(self.axes)).reshape(self.start)


@functools.lru_cache(1024)
def arrangements(start: Shape, end: Shape) -> list[Relayout]:
    """Those that change something, where the axes of one shape are made of the other's."""
    found: dict[tuple[Shape, Shape], None] = {}
    for fine, coarse in ((start, end), (end, start)):
        sizes = tuple(n for n in fine if n != 1)
        for axes in itertools.permutations(range(len(sizes))) if len(sizes) <= _MOST_AXES else ():
            moved = tuple(sizes[x] for x in axes)
            if _cuts(moved) >= _cuts(coarse) and (start != end or axes != tuple(sorted(axes))):
                back = tuple(map(int, np.argsort(axes)))
                found[(sizes, axes) if fine is start else (moved, back)] = None
    is_same_size = np.prod(start) == np.prod(end)
    return [Relayout(start, *x, end) for x in found if is_same_size]


def _cuts(shape: Shape) -> set[int]:
    return {1, *itertools.accumulate(shape, operator.mul)}
