"""One pass over the kept elements of broadcast arrays, applying a formula.

A row whose mask is 0 throughout is never read. Elsewhere, what is masked may be loaded, but a
select drops it before it reaches any result.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, INT64, Array, DType
from leantensor.arrays.layout import in_order
from leantensor.kernels.cpu.base.formats import register_dtype
from leantensor.kernels.cpu.base.launch import kernel
from leantensor.kernels.cpu.base.memory import Pointer, advance, load, prefetch, read, store, write
from leantensor.kernels.cpu.base.registry import primitive
from leantensor.kernels.cpu.base.vectors import (
    SCALAR,
    Scalar,
    Vector,
    any_lane,
    constant,
    convert,
    first_lanes,
    fold_lanes,
    lane,
    spread,
    where,
)
from leantensor.kernels.cpu.exponential import exp_of_non_positive
from leantensor.kernels.cpu.rows import (
    COLUMN,
    SLOT,
    innermost,
    locate_row,
    moved,
    plan_rows,
    steps_of,
)
from leantensor.kernels.cpu.tiles import task_range
from leantensor.kernels.masked_formulas import FORMULAS, Formula, MaskedFunctions

_LANES = 16
_FUNCTIONS = MaskedFunctions(exp_of_non_positive, where)
_PREFETCH_ELEMENTS = 1024
Totals = tuple[Vector, ...]


def sweep(
    formula: Formula,
    shape: tuple[int, ...],
    axes: tuple[int, ...],
    mask: Array,
    x: Array | None = None,
    y: Array | None = None,
    statistics: Sequence[Any] = (),
    *,
    out: Array | None = None,
    fill: float = 0,
    work: DType = FLOAT64,
) -> list[Array]:
    """Fill `out`, or return the formula's totals over `axes`, which stay with size 1.

    All arrays broadcast to `shape`, and the statistics to the totals' shape. `work` is the type
    that the formula computes in.
    """
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    slices, start = math.prod(kept), -np.inf if formula.takes_maximum else 0.0
    summed = _total_dtype(formula)
    if 0 in shape:
        return [np.full(kept, start, summed) for _ in range(formula.terms)]
    arrays = tuple(steps_of(array, len(shape)) for array in (x, y, mask, out))
    leader = 3 if out is not None else 2 if x is None else 0
    plan = plan_rows(shape, axes, arrays, leader, 8 * formula.terms)
    # Padded, so that two tasks do not share a cache line.
    room = slices + _LANES
    packed = np.zeros((len(statistics), room), work)
    for slots, values in zip(packed, statistics, strict=True):
        in_order(slots[:slices], kept, plan.slot_order)[...] = values
    totals = np.full((plan.tasks if plan.private else 1, formula.terms, room), start, summed)
    moves = zip((x, y, mask, out), plan.steps, strict=False)
    adjacent = plan.steps[SLOT] <= 1 and all(
        array is None or step == array.itemsize or (place, step) == (2, 0)
        for place, (array, step) in enumerate(moves)
    )
    _sweep(
        plan.tasks, plan.tasks, plan.units, plan.rows_per_unit, plan.loops, len(plan.loops),
        plan.width, plan.longest, x, y, mask, out, *plan.steps[:COLUMN],
        None if out is None else np.array(fill, out.dtype),
        packed, totals, room, formula.terms * room * plan.private,
        formula.number, len(statistics), plan.steps[SLOT] == 0, plan.steps[2] == 0, adjacent,
    )  # fmt: skip
    with np.errstate(all="ignore"):
        merged = (
            totals[0]
            if len(totals) == 1
            else totals.max(0)
            if formula.takes_maximum
            else totals.sum(0)
        )
    return [in_order(slots[:slices], kept, plan.slot_order) for slots in merged]


def _total_dtype(formula: Formula) -> DType:
    return INT64 if formula.in_integers else FLOAT64


@primitive
def _sizes(*arrays: Pointer | None) -> tuple[Scalar, ...]:
    return tuple(constant(0 if x is None else x.dtype.itemsize, INT64) for x in arrays)


@primitive
def _is_kept(mask: Pointer) -> Scalar:
    return load(mask, SCALAR) != 0


@primitive
def _kept_lanes(mask: Pointer, step: Scalar, left: Scalar, whole_row: int) -> Vector:
    if whole_row:
        return first_lanes(left, _LANES)
    return read(mask, step, left, _LANES) != 0  # lanes past the end are read as 0


@primitive
def _input(
    array: Pointer | None, row: Scalar, coming: Scalar, step: Scalar, column: Scalar, left: Scalar
) -> Vector | None:
    if array is None:
        return None
    prefetch(advance(array, coming + step * column))
    return read(advance(array, row + step * column), step, left, _LANES)


@primitive
def _compute(
    number: int, x: Vector | None, y: Vector | None, statistics: Pointer, count: int,
    room: Scalar, slot_step: Scalar, left: Scalar, one_slice: int,
) -> Totals:  # fmt: skip
    work = register_dtype(statistics.dtype)
    known = tuple(
        spread(statistics[room * k], work, _LANES)
        if one_slice
        else read(statistics + room * k, slot_step * work.itemsize, left, _LANES)
        for k in range(count)
    )
    x, y = (None if value is None else convert(value, work) for value in (x, y))
    result = FORMULAS[number].compute(x, y, known, _FUNCTIONS)
    if not FORMULAS[number].terms:
        return (result,)
    summed = _total_dtype(FORMULAS[number])
    return tuple(convert(spread(term, work, _LANES), summed) for term in result)


@primitive
def _filler(fill: Pointer) -> Vector:
    value = load(fill, SCALAR)
    return spread(value, value.dtype, _LANES)


@primitive
def _or_fill(keep: Vector, values: Totals, filler: Vector) -> Vector:
    return where(keep, convert(values[0], filler.dtype), filler)


@primitive
def _no_totals(number: int) -> Totals:
    start = -math.inf if FORMULAS[number].takes_maximum else 0
    summed = _total_dtype(FORMULAS[number])
    return (constant(start, summed, _LANES),) * max(1, FORMULAS[number].terms)


def _combine(number: int, total: Vector, term: Vector) -> Vector:
    if FORMULAS[number].takes_maximum:
        return where((term > total) | (term != term), term, total)
    return total + term


@primitive
def _add_terms(number: int, totals: Totals, terms: Totals, keep: Vector) -> Totals:
    if not FORMULAS[number].terms:  # never reached, but Numba types every branch
        return totals
    pairs = zip(totals, _only_kept(number, terms, keep, False), strict=True)
    return tuple(_combine(number, total, term) for total, term in pairs)


@primitive
def _only_kept(number: int, terms: Totals, keep: Vector, whole_row: int) -> Totals:
    nothing = _no_totals(number)[0]
    if whole_row or not FORMULAS[number].terms:
        return terms
    return tuple(where(keep, term, nothing) for term in terms)


@primitive
def _add_to_slices(number: int, slots: Pointer, room: Scalar, terms: Totals) -> None:
    """A whole vector of adjacent slices, or for scalar terms one slice."""
    for position, term in enumerate(terms[: FORMULAS[number].terms]):
        slot = slots + room * position
        store(slot, _combine(number, load(slot, term.lanes), term))


@primitive
def _folded(number: int, totals: Totals) -> Totals:
    return tuple(fold_lanes(total, lambda a, b: _combine(number, a, b)) for total in totals)


@primitive
def _one_lane(terms: Totals, position: Scalar) -> Totals:
    return tuple(lane(term, position) for term in terms)


@kernel
def _sweep(
    task: int, tasks: int, units: int, rows_per_unit: int, loops: Pointer, depth: int,
    width: int, longest: int,
    x: Pointer | None, y: Pointer | None, mask: Pointer, out: Pointer | None,
    x_step: int, y_step: int, mask_step: int, out_step: int, slot_step: int, fill: Pointer,
    statistics: Pointer, totals: Pointer, room: int, totals_per_task: int,
    FORMULA: int, STATISTICS: int, ONE_SLICE: int, WHOLE_ROWS: int, ADJACENT: int,
) -> None:  # fmt: skip
    """`ONE_SLICE`: a row lies in one slice. `WHOLE_ROWS`: a row has one mask value."""
    if ADJACENT:  # known steps take the choice of how to load out of the inner loop
        x_step, y_step, mask_step, out_step = _sizes(x, y, mask, out)
        slot_step = 1 - ONE_SLICE
    totals += task * totals_per_task
    share, inner = task_range(task, tasks, units), innermost(loops, depth)
    row, end = share.start * rows_per_unit, share.stop * rows_per_unit
    lead = min(16, _PREFETCH_ELEMENTS // longest + 1)
    while row < end:
        start, run = locate_row(loops, depth, row)
        run = min(run, end - row)
        row, ahead = row + run, 0
        for turn in range(run):
            at = moved(start, inner, turn)
            columns = min(longest, width - at[COLUMN])
            if WHOLE_ROWS and not _is_kept(advance(mask, at[2])):
                if out is not None:
                    for column in range(0, columns, _LANES):
                        place = advance(out, at[3] + column * out_step)
                        write(place, out_step, columns - column, _filler(fill), _LANES)
                continue
            # Stay some kept rows ahead: the processor's own prefetcher would run into masked ones.
            for _ in range(lead if ahead == 0 else 1):
                ahead += 1
                while WHOLE_ROWS and ahead < run:
                    if _is_kept(advance(mask, moved(start, inner, ahead)[2])):
                        break
                    ahead += 1
            coming = moved(start, inner, ahead)
            sums = _no_totals(FORMULA)
            for column in range(0, columns, _LANES):
                left, slot = columns - column, at[SLOT] + column * slot_step
                keep = _kept_lanes(
                    advance(mask, at[2] + column * mask_step), mask_step, left, WHOLE_ROWS
                )
                if not (WHOLE_ROWS or any_lane(keep)):
                    if out is not None:
                        place = advance(out, at[3] + column * out_step)
                        write(place, out_step, left, _filler(fill), _LANES)
                    continue
                a = _input(x, at[0], coming[0], x_step, column, left)
                b = _input(y, at[1], coming[1], y_step, column, left)
                result = _compute(
                    FORMULA, a, b, statistics + slot, STATISTICS, room, slot_step, left, ONE_SLICE
                )
                if out is not None:
                    place = advance(out, at[3] + column * out_step)
                    write(place, out_step, left, _or_fill(keep, result, _filler(fill)), _LANES)
                elif ONE_SLICE:
                    sums = _add_terms(FORMULA, sums, result, keep)
                else:
                    terms = _only_kept(FORMULA, result, keep, WHOLE_ROWS)
                    if slot_step == 1 and left >= _LANES:
                        _add_to_slices(FORMULA, totals + slot, room, terms)
                    else:
                        for position in range(min(left, _LANES)):
                            slots = totals + (slot + position * slot_step)
                            _add_to_slices(FORMULA, slots, room, _one_lane(terms, position))
            if out is None and ONE_SLICE:
                _add_to_slices(FORMULA, totals + at[SLOT], room, _folded(FORMULA, sums))
