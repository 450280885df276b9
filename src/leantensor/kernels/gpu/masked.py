"""One pass over the kept elements of broadcast tensors. What is masked is never loaded.

A block spans the innermost axis along slices and the innermost one within them. A long reduction
is shared among programs, whose totals are then added in a fixed order.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from leantensor.arrays.layout import memory_order, merge_axes
from leantensor.kernels.gpu.launch import launch, power_of_two
from leantensor.kernels.gpu.tracing import jit_formula
from leantensor.kernels.masked_formulas import FORMULAS, Formula, Functions
from leantensor.kernels.portable import masked as portable
from leantensor.kernels.portable.masked import class_histograms

__all__ = ["class_histograms", "sweep"]

Tensor = torch.Tensor
Loop = tuple[int, ...]  # a size, then the steps of x, y, the mask, out, and the slice's slot
_TILE = 2048
_ENOUGH_PROGRAMS = 2048
_LEVELS = 3
_MOST_STATISTICS = 4
_FUNCTIONS = Functions(
    exp=lambda x: x.derive("tl.exp({0})"),
    where=lambda keep, a, b: keep.derive("tl.where({0}, {1}, {2})", a, b),
)


def sweep(
    formula: Formula, shape: tuple[int, ...], axes: tuple[int, ...], mask: Tensor,
    x: Tensor | None = None, y: Tensor | None = None, statistics: Sequence[Any] = (),
    *, out: Tensor | None = None, fill: float = 0, work: torch.dtype = torch.float64,
) -> list[Tensor]:  # fmt: skip
    """As `kernels.cpu.masked.sweep`."""
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    leader = (out if out is not None else mask if x is None else x).expand(shape)
    order = memory_order(shape, leader.stride())
    slots = torch.empty_permuted(kept, order, device="meta")
    strides = [
        (0,) * len(shape) if z is None else z.expand(shape).stride()
        for z in (x, y, mask, out, slots)
    ]
    across, within = (
        _loops(shape, [a for a in order if (a in axes) == inside], strides)
        for inside in (False, True)
    )
    if 0 in shape or not work.is_floating_point or max(len(across), len(within)) > _LEVELS:
        return portable.sweep(
            formula, shape, axes, mask, x, y, statistics, out=out, fill=fill, work=work
        )

    # The axis that is innermost in memory gets the longer side of the block.
    if next((axis in axes for axis in reversed(order) if shape[axis] > 1), True):
        elements = power_of_two(within[0][0], _TILE)
        slices = power_of_two(across[0][0], _TILE // elements)
    else:
        slices = power_of_two(across[0][0], 128)
        elements = power_of_two(within[0][0], _TILE // slices)
    slice_tiles, element_tiles = (
        triton.cdiv(loops[0][0], side) * loops[1][0] * loops[2][0]
        for loops, side in ((across, slices), (within, elements))
    )
    share = triton.cdiv(element_tiles, max(1, _ENOUGH_PROGRAMS // slice_tiles))
    splits, count = triton.cdiv(element_tiles, share), math.prod(kept)
    packed = mask.new_empty((max(len(statistics), 1), count), dtype=work)
    for row, values in zip(packed, statistics, strict=False):
        row.as_strided(kept, slots.stride())[...] = values
    totals = mask.new_empty(
        (splits, max(formula.terms, 1), count if formula.terms else 1), dtype=torch.float64
    )
    launch(
        _sweep, slice_tiles * splits, mask.device,
        x, y, mask, out, None if out is None else out.new_full((1,), fill), packed, totals,
        *across, *within, count, splits, share, element_tiles,
        FORMULA=_formula(formula.number), TERMS=formula.terms, MAXIMUM=formula.takes_maximum,
        STATISTICS=len(statistics), MASK_ACROSS=across[0][3] != 0, MASK_WITHIN=within[0][3] != 0,
        SLICES=slices, ELEMENTS=elements,
    )  # fmt: skip
    if out is not None:
        return []
    merged = (
        totals[0] if splits == 1 else totals.amax(0) if formula.takes_maximum else totals.sum(0)
    )
    return [row.as_strided(kept, slots.stride()) for row in merged]


def _loops(shape: Sequence[int], axes: list[int], strides: list[tuple[int, ...]]) -> list[Loop]:
    """As few as cover these axes, innermost first, and at least `_LEVELS`."""
    loops = merge_axes((shape[axis], *(each[axis] for each in strides)) for axis in axes)[::-1]
    return loops + [(1, 0, 0, 0, 0, 0)] * (_LEVELS - len(loops))


@cache
def _formula(number: int) -> Any:
    def traced(x: Any, y: Any, *statistics: Any) -> list[Any]:
        result = FORMULAS[number].compute(x, y, statistics, _FUNCTIONS)
        return [result[0], result[-1]] if FORMULAS[number].terms else [result, result]

    return jit_formula(("x", "y", *(f"s{n}" for n in range(_MOST_STATISTICS))), traced)


@triton.jit
def _locate(
    tile: tl.tensor, inner: tl.tuple, middle: tl.tuple, outer: tl.tuple, SIDE: tl.constexpr
) -> Any:
    """Where a tile starts in the innermost loop, and the five offsets from the two outer ones."""
    tiles = (inner[0] + SIDE - 1) // SIDE
    i, j = tile // tiles % middle[0], tile // tiles // middle[0]
    offsets = (
        i * middle[1] + j * outer[1], i * middle[2] + j * outer[2], i * middle[3] + j * outer[3],
        i * middle[4] + j * outer[4], i * middle[5] + j * outer[5],
    )  # fmt: skip
    return tile % tiles * SIDE + tl.arange(0, SIDE), offsets


@triton.jit
def _statistic(
    pointer: tl.tensor,
    slot: tl.tensor,
    live: tl.tensor,
    NUMBER: tl.constexpr,
    count: tl.tensor,
    STATISTICS: tl.constexpr,
) -> Any:
    return tl.load(pointer + (NUMBER if NUMBER < STATISTICS else 0) * count + slot, live, 0)


@triton.jit
def _sweep(
    x_ptr: tl.tensor, y_ptr: tl.tensor, mask_ptr: tl.tensor, out_ptr: tl.tensor,
    fill_ptr: tl.tensor, statistics_ptr: tl.tensor, totals_ptr: tl.tensor, across: tl.tuple,
    across_middle: tl.tuple, across_outer: tl.tuple, within: tl.tuple, within_middle: tl.tuple,
    within_outer: tl.tuple, count: tl.tensor, splits: tl.tensor, share: tl.tensor,
    element_tiles: tl.tensor, FORMULA: tl.constexpr, TERMS: tl.constexpr, MAXIMUM: tl.constexpr,
    STATISTICS: tl.constexpr, MASK_ACROSS: tl.constexpr, MASK_WITHIN: tl.constexpr,
    SLICES: tl.constexpr, ELEMENTS: tl.constexpr,
) -> None:  # fmt: skip
    """Blocks are (slice, element)."""
    program = tl.program_id(0).to(tl.int64)
    split = program % splits
    slices, base = _locate(program // splits, across, across_middle, across_outer, SLICES)
    i = slices[:, None]
    live, slot = i < across[0], base[4] + i * across[5]
    s0 = _statistic(statistics_ptr, slot, live, 0, count, STATISTICS)
    s1 = _statistic(statistics_ptr, slot, live, 1, count, STATISTICS)
    s2 = _statistic(statistics_ptr, slot, live, 2, count, STATISTICS)
    s3 = _statistic(statistics_ptr, slot, live, 3, count, STATISTICS)
    zeros = tl.zeros((SLICES, ELEMENTS), statistics_ptr.dtype.element_ty)
    first = tl.full((SLICES, ELEMENTS), float("-inf") if MAXIMUM else 0, tl.float64)
    second = tl.zeros((SLICES, ELEMENTS), tl.float64)
    tile, end = split * share, tl.minimum((split + 1) * share, element_tiles)
    while tile < end:
        elements, at = _locate(tile, within, within_middle, within_outer, ELEMENTS)
        j = elements[None, :]
        inside = live & (j < within[0])
        # A mask that is seen to be constant along an axis lets the loads along it stay wide.
        mask_at, readable = mask_ptr + base[2] + at[2], tl.full((1, 1), 1, tl.int1)
        mask_at += tl.zeros((1, 1), tl.int64)
        if MASK_ACROSS:
            mask_at, readable = mask_at + i * across[3], readable & live
        if MASK_WITHIN:
            mask_at, readable = mask_at + j * within[3], readable & (j < within[0])
        flags = tl.load(mask_at, readable, 0)
        keep = inside & ((flags.to(tl.float64) if flags.dtype.is_floating() else flags) != 0)
        x, y = zeros, zeros
        if x_ptr is not None:
            x = tl.load(x_ptr + base[0] + at[0] + i * across[1] + j * within[1], keep, 0).to(
                zeros.dtype
            )
        if y_ptr is not None:
            y = tl.load(y_ptr + base[1] + at[1] + i * across[2] + j * within[2], keep, 0).to(
                zeros.dtype
            )
        a, b = FORMULA(x, y, s0, s1, s2, s3)
        if out_ptr is not None:
            if out_ptr.dtype.element_ty != tl.float64:
                a = a.to(tl.float32)
            values = tl.where(keep, a, tl.load(fill_ptr).to(a.dtype))
            tl.store(out_ptr + base[3] + at[3] + i * across[4] + j * within[4], values, inside)
        elif MAXIMUM:
            first = tl.where(keep & ((a > first) | (a != a)), a.to(tl.float64), first)
        else:
            first += tl.where(keep, a, 0.0).to(tl.float64)
            if TERMS == 2:
                second += tl.where(keep, b, 0.0).to(tl.float64)
        tile += 1
    if out_ptr is None:
        total = tl.sum(tl.where(first != first, first, 0) if MAXIMUM else first, 1)
        if MAXIMUM:  # tl.max ignores NaN
            total = tl.where(total != total, total, tl.max(first, 1))
        tl.store(totals_ptr + split * TERMS * count + slot, total[:, None], live)
        if TERMS == 2:
            tl.store(
                totals_ptr + (split * TERMS + 1) * count + slot, tl.sum(second, 1)[:, None], live
            )
