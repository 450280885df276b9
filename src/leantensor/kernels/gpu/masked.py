"""One pass over the kept elements of broadcast tensors. What is masked is never loaded.

A long reduction is shared among programs, whose totals are then added in a fixed order.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from leantensor.arrays.layout import memory_order
from leantensor.kernels.gpu.launch import launch
from leantensor.kernels.gpu.masked_tiles import SweepSide, plan_tiles
from leantensor.kernels.gpu.scalars import pack_sizes, size_of
from leantensor.kernels.gpu.symbols import jit_formula
from leantensor.kernels.masked_formulas import FORMULAS, Formula, MaskedFunctions
from leantensor.kernels.portable import masked as portable
from leantensor.kernels.portable.masked import class_histograms

__all__ = ["class_histograms", "sweep"]

Tensor = torch.Tensor
_ENOUGH_PROGRAMS = 2048
_MOST_STATISTICS = 4
_FUNCTIONS = MaskedFunctions(
    exp=lambda x: x.derive("tl.exp({0})"),
    where=lambda keep, a, b: keep.derive("tl.where({0}, {1}, {2})", a, b),
)


def sweep(
    formula: Formula, shape: tuple[int, ...], axes: tuple[int, ...], mask: Tensor,
    x: Tensor | None = None, y: Tensor | None = None, statistics: Sequence[Any] = (),
    *, out: Tensor | None = None, fill: float = 0, work: torch.dtype = torch.float64,
) -> list[Tensor]:  # fmt: skip
    """As `kernels.cpu.masked.sweep`."""
    if 0 in shape or not work.is_floating_point:
        return portable.sweep(
            formula, shape, axes, mask, x, y, statistics, out=out, fill=fill, work=work
        )
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    leader = (out if out is not None else mask if x is None else x).expand(shape)
    order = memory_order(shape, leader.stride())
    slots = torch.empty_permuted(kept, order, device="meta")
    strides = [
        (0,) * len(shape) if z is None else z.expand(shape).stride()
        for z in (x, y, mask, out, slots)
    ]
    tiling = plan_tiles(shape, axes, order, strides, max(2, 16 // leader.itemsize))
    slices, elements = tiling.slices, tiling.elements
    share = triton.cdiv(elements.tiles, max(1, _ENOUGH_PROGRAMS // slices.tiles))
    splits, count = triton.cdiv(elements.tiles, share), math.prod(kept)
    packed = mask.new_empty((max(len(statistics), 1), count), dtype=work)
    for row, values in zip(packed, statistics, strict=False):
        if torch.is_tensor(values):
            row.as_strided(kept, slots.stride()).copy_(values)
        else:  # assigning it could copy it from the host
            row.fill_(values)
    totals = mask.new_empty(
        (splits, max(formula.terms, 1), count if formula.terms else 1), dtype=torch.float64
    )
    launch(
        _sweep, slices.tiles * splits, mask.device,
        x, y, mask, out, None if out is None else out.new_full((1,), fill), packed, totals,
        _pack(slices), _pack(elements), pack_sizes((count, splits, share, elements.tiles)),
        FORMULA=_formula(formula.number), TERMS=formula.terms, MAXIMUM=formula.takes_maximum,
        STATISTICS=len(statistics), SLICES=slices.lanes, ELEMENTS=elements.lanes,
        AXIS=int(tiling.elements_lead), UNIT=slices.unit * elements.unit,
        WIDE=sum(is_wide << array for array, is_wide in enumerate(tiling.wide)),
    )  # fmt: skip
    if out is not None:
        return []
    merged = (
        totals[0] if splits == 1 else totals.amax(0) if formula.takes_maximum else totals.sum(0)
    )
    return [row.as_strided(kept, slots.stride()) for row in merged]


def _pack(side: SweepSide) -> tuple[tuple[int, ...], ...]:
    return pack_sizes((side.units, side.advance)), *map(pack_sizes, side.loops)


@cache
def _formula(number: int) -> Any:
    def traced(x: Any, y: Any, *statistics: Any) -> list[Any]:
        result = FORMULAS[number].compute(x, y, statistics, _FUNCTIONS)
        return [result[0], result[-1]] if FORMULAS[number].terms else [result, result]

    return jit_formula(("x", "y", *(f"s{n}" for n in range(_MOST_STATISTICS))), traced)


@triton.jit
def _locate(
    tile: tl.tensor, side: tl.tuple, LANES: tl.constexpr, AXIS: tl.constexpr, UNIT: tl.constexpr
) -> Any:
    """Which of a tile's lanes exist on this side, and how far along it each array is there."""
    lane = tl.expand_dims(tl.arange(0, LANES), 1 - AXIS).to(tl.int64)
    if AXIS == 1:
        lane = lane // UNIT
    advance = size_of(side[0][1])
    rest = tile * advance + lane
    live = (lane < advance) & (rest < size_of(side[0][0]))
    x = tl.zeros_like(lane)
    y, mask, out, slot = x, x, x, x
    for level in tl.static_range(1, len(side)):
        loop, index = side[level], rest
        if level < len(side) - 1:
            rest = index // size_of(loop[0])
            index -= rest * size_of(loop[0])
        x, y = x + index * size_of(loop[1]), y + index * size_of(loop[2])
        mask, out = mask + index * size_of(loop[3]), out + index * size_of(loop[4])
        slot += index * size_of(loop[5])
    return live, (x, y, mask, out, slot)


@triton.jit
def _offsets(steps: tl.tensor, ARRAY: tl.constexpr, WIDE: tl.constexpr, UNIT: tl.constexpr) -> Any:
    """Written so that the compiler can prove a wide array's units consecutive and aligned."""
    if (WIDE >> ARRAY) & 1:
        steps = steps * UNIT + (tl.arange(0, steps.shape[1]) % UNIT)[None, :]
    return steps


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
    fill_ptr: tl.tensor, statistics_ptr: tl.tensor, totals_ptr: tl.tensor, slices: tl.tuple,
    elements: tl.tuple, sizes: tl.tuple, FORMULA: tl.constexpr, TERMS: tl.constexpr,
    MAXIMUM: tl.constexpr, STATISTICS: tl.constexpr, SLICES: tl.constexpr, ELEMENTS: tl.constexpr,
    AXIS: tl.constexpr, UNIT: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A slice's elements lie along `AXIS` of a block. Bit n of `WIDE` stands for array n."""
    count, splits, share = size_of(sizes[0]), size_of(sizes[1]), size_of(sizes[2])
    program = tl.program_id(0).to(tl.int64)
    split = program % splits
    live, base = _locate(program // splits, slices, SLICES, 1 - AXIS, UNIT)
    slot = _offsets(base[4], 4, WIDE, UNIT)
    s0 = _statistic(statistics_ptr, slot, live, 0, count, STATISTICS)
    s1 = _statistic(statistics_ptr, slot, live, 1, count, STATISTICS)
    s2 = _statistic(statistics_ptr, slot, live, 2, count, STATISTICS)
    s3 = _statistic(statistics_ptr, slot, live, 3, count, STATISTICS)
    second = tl.zeros((SLICES if AXIS else ELEMENTS, ELEMENTS if AXIS else SLICES), tl.float64)
    first = second - float("inf") if MAXIMUM else second
    zeros = second.to(statistics_ptr.dtype.element_ty)
    tile, end = split * share, tl.minimum((split + 1) * share, size_of(sizes[3]))
    while tile < end:
        exists, at = _locate(tile, elements, ELEMENTS, AXIS, UNIT)
        inside = live & exists
        flags = tl.load(mask_ptr + (base[2] + at[2]), inside, 0)
        keep = inside & ((flags.to(tl.float64) if flags.dtype.is_floating() else flags) != 0)
        x, y = zeros, zeros
        if x_ptr is not None:
            x = tl.load(x_ptr + _offsets(base[0] + at[0], 0, WIDE, UNIT), keep, 0).to(zeros.dtype)
        if y_ptr is not None:
            y = tl.load(y_ptr + _offsets(base[1] + at[1], 1, WIDE, UNIT), keep, 0).to(zeros.dtype)
        a, b = FORMULA(x, y, s0, s1, s2, s3)
        if out_ptr is not None:
            if out_ptr.dtype.element_ty != tl.float64:
                a = a.to(tl.float32)
            values = tl.where(keep, a, tl.load(fill_ptr).to(a.dtype))
            tl.store(out_ptr + _offsets(base[3] + at[3], 3, WIDE, UNIT), values, inside)
        elif MAXIMUM:
            first = tl.where(keep & ((a > first) | (a != a)), a.to(tl.float64), first)
        else:
            first += tl.where(keep, a, 0.0).to(tl.float64)
            if TERMS == 2:
                second += tl.where(keep, b, 0.0).to(tl.float64)
        tile += 1
    if out_ptr is None:
        total = tl.sum(tl.where(first != first, first, 0) if MAXIMUM else first, AXIS)
        if MAXIMUM:  # tl.max ignores NaN
            total = tl.where(total != total, total, tl.max(first, AXIS))
        totals_ptr += split * TERMS * count + slot
        tl.store(totals_ptr, tl.expand_dims(total, AXIS), live)
        if TERMS == 2:
            tl.store(totals_ptr + count, tl.expand_dims(tl.sum(second, AXIS), AXIS), live)
