"""The slices of a masked array, a bounded number at a time."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from leantensor.arrays.blocks import Block, blocks
from leantensor.arrays.checks import FLOATS
from leantensor.arrays.dtypes import FLOAT64, DType
from leantensor.kernels import masked_formulas as formulas
from leantensor.kernels.masked_formulas import Formula
from leantensor.masked._either import is_numpy, sweep

Array: TypeAlias = Any  # an ndarray, or a tensor on a device
Axes = Sequence[int]
_MOST_COUNTED_BY_NUMPY = 4096  # in less time than a launch takes
# Each slice needs a few float64 statistics. This many keep them within a few MiB.
_MOST_SLICES = 2**15


def reduced_shape(shape: Sequence[Any], axes: Axes) -> tuple[Any, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def reduced_dtype(dtype: str, kind: str) -> str:
    if dtype in FLOATS:
        return dtype
    return "float64" if kind == "mean" else "uint64" if dtype == "uint64" else "int64"


def group_axes(ndim: int, groups: int) -> tuple[list[int], list[int]]:
    """What a group spans, and what a channel spans. Axis `groups + 1` has a group's channels."""
    spanned = [axis for axis in range(1, ndim) if axis != groups]
    return spanned, [axis for axis in spanned if axis != groups + 1]


class Slices:
    """Some whole slices. Its methods take whole arrays, and look only at its own part of them."""

    def __init__(self, shape: tuple[int, ...], axes: Axes, mask: Array, block: Block) -> None:
        self._axes = tuple(axes)
        self._block = tuple(slice(None) if n in axes else x for n, x in enumerate(block))
        self._shape = tuple(len(range(n)[x]) for n, x in zip(shape, self._block, strict=True))
        self._mask = self.part(mask)

    def part(self, array: Array) -> Array:
        own = (
            x if size != 1 else slice(None)
            for x, size in zip(self._block, array.shape, strict=True)
        )
        return array[(*own, ...)]

    def over(self, axes: Axes) -> "Slices":
        """The same elements, cut into the smaller slices that span only some of the axes."""
        finer = copy.copy(self)
        finer._axes = tuple(axes)
        return finer

    def count(self) -> Array:
        """How many elements each slice keeps. Only the mask's own elements are read."""
        mask = self._mask
        if is_numpy(mask) and mask.size <= _MOST_COUNTED_BY_NUMPY:
            counts = (mask != 0).sum(tuple(self._axes), FLOAT64, keepdims=True)
        else:
            (counts,) = sweep(formulas.COUNT, tuple(mask.shape), self._axes, mask, work=FLOAT64)
        repeats = math.prod(self._shape[axis] for axis in self._axes if mask.shape[axis] == 1)
        return counts * repeats

    def total(
        self,
        formula: Formula,
        *inputs: Array,
        statistics: Sequence[Any] = (),
        work: DType = FLOAT64,
    ) -> list[Array]:
        x, y = (*map(self.part, inputs), None, None)[:2]
        return sweep(formula, self._shape, self._axes, self._mask, x, y, statistics, work=work)

    def fill(
        self,
        out: Array,
        formula: Formula,
        *inputs: Array,
        statistics: Sequence[Any] = (),
        work: DType = FLOAT64,
        otherwise: float = 0,
    ) -> None:
        x, y = (*map(self.part, inputs), None, None)[:2]
        sweep(
            formula,
            self._shape,
            self._axes,
            self._mask,
            x,
            y,
            statistics,
            out=self.part(out),
            fill=otherwise,
            work=work,
        )


def in_groups(
    shape: Sequence[int], axes: Axes, mask: Array, most: int = _MOST_SLICES
) -> Iterator[Slices]:
    most *= 1 if is_numpy(mask) else 16  # a device needs more work for each launch
    for block in blocks(reduced_shape(shape, axes), most):
        yield Slices(tuple(shape), axes, mask, block)
