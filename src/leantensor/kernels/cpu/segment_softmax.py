"""Masked formulas applied by segment id, in the order of the entries: no sort is needed.

Arrays are contiguous and 2-D. A table has a row for each segment, padded to whole vectors.
"""

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, DType
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import (
    Pointer,
    itemsize,
    load,
    load_first,
    prefetch,
    read,
    store,
    take,
    write,
)
from leantensor.kernels.cpu.base.registry import primitive
from leantensor.kernels.cpu.base.vectors import (
    SCALAR,
    Scalar,
    Vector,
    convert,
    where,
    widen_integers,
)
from leantensor.kernels.cpu.exponential import exp_of_non_positive
from leantensor.kernels.cpu.segment import outside
from leantensor.kernels.cpu.tiles import task_range
from leantensor.kernels.masked_formulas import FORMULAS, Formula, MaskedFunctions

_FUNCTIONS = MaskedFunctions(exp_of_non_positive, where)
_MOST_TABLES = 8
_AHEAD = 16
_BLOCK = 1024
_ENTRIES = 16  # in a vector, where a row has only one number


def _lanes(width: int) -> int:
    return min(8, 1 << (width - 1).bit_length())


def total_by_id(
    formula: Formula, ids: Array, segments: int, x: Array, y: Array | None = None,
    known: Array | None = None, *, work: DType,
) -> Array:  # fmt: skip
    """A table of the formula's totals in `work`, given the table `known` as its statistic."""
    lanes = _lanes(x.shape[1])
    # Each task has a table of its own, and together they stay a part of the input.
    tasks = count_tasks(x.nbytes, min(_MOST_TABLES, len(ids) // (4 * segments)))
    shape = (tasks, segments, -(-x.shape[1] // lanes) * lanes)
    tables = np.full(shape, -np.inf, work) if formula.takes_maximum else np.zeros(shape, FLOAT64)
    _launch(formula, tasks, tables, ids, x, y, known, None, work, tables.shape[1:])
    with np.errstate(all="ignore"):
        merged, merge = tables[0], np.maximum if formula.takes_maximum else np.add
        for table in tables[1:]:
            merge(merged, table, out=merged)
    return np.asarray(merged, work)


def fill_by_id(
    formula: Formula, out: Array, ids: Array, x: Array, y: Array | None, *known: Array
) -> None:
    first, second = (*known, None)[:2]
    assert first is not None
    _launch(formula, count_tasks(x.nbytes), out, ids, x, y, first, second, first.dtype, first.shape)


def _launch(
    formula: Formula, tasks: int, out: Array, ids: Array, x: Array, y: Array | None,
    first: Array | None, second: Array | None, work: DType, table: tuple[int, ...],
) -> None:  # fmt: skip
    lanes = _lanes(x.shape[1])
    if x.shape[1] == 1:
        operands = (out, ids, x, y, first, second, np.empty(tasks * _BLOCK, work), len(x), table[0])
        _down_one_column(tasks, tasks, *operands, formula.number, not formula.terms, _ENTRIES)
        return
    _by_id(
        tasks, tasks, out, ids, x, y, first, second, np.empty(1, work), *x.shape, *table,
        formula.number, not formula.terms, lanes, x.shape[1] % lanes == 0,
    )  # fmt: skip


@primitive
def _compute(
    number: int, work: Pointer, x: Pointer, y: Pointer | None, at: Scalar, left: Scalar,
    first: Pointer | None, second: Pointer | None, slot: Scalar, coming: Scalar,
    lanes: int, whole: int,
) -> Vector:  # fmt: skip
    def given(array: Pointer) -> Vector:
        values = load(array + at, lanes) if whole else load_first(array + at, left, lanes)
        return convert(values, work.dtype)

    tables = [table for table in (first, second) if table is not None]
    for table in tables:
        prefetch(table + coming)
    known = tuple(load(table + slot, lanes) for table in tables)
    result = FORMULAS[number].compute(given(x), None if y is None else given(y), known, _FUNCTIONS)
    value: Vector = result[0] if FORMULAS[number].terms else result
    return value


@primitive
def _take_in(number: int, slot: Pointer, value: Vector) -> None:
    total = load(slot, value.lanes)
    term = convert(value, total.dtype)
    if FORMULAS[number].takes_maximum:  # a NaN is passed over here, and met again in the sum
        store(slot, where(term > total, term, total))
    else:
        store(slot, total + term)


@kernel
def _by_id(
    task: int, tasks: int, out: Pointer, ids: Pointer, x: Pointer, y: Pointer | None,
    first: Pointer | None, second: Pointer | None, work: Pointer,
    count: int, width: int, segments: int, room: int,
    FORMULA: int, FILLS: int, LANES: int, WHOLE: int,
) -> None:  # fmt: skip
    table = out + task * segments * room
    for entry in task_range(task, tasks, count):
        segment, coming = ids[entry], ids[min(entry + _AHEAD, count - 1)]
        if outside(segment, segments):  # the caller checked, but another thread may have written
            continue
        for column in range(0, width, LANES):
            at, slot, left = entry * width + column, segment * room + column, width - column
            later = coming * room + column
            value = _compute(
                FORMULA, work, x, y, at, left, first, second, slot, later, LANES, WHOLE
            )
            if FILLS:
                write(out + at, itemsize(out), LANES if WHOLE else left, value, LANES)
            else:
                prefetch(table + later)
                _take_in(FORMULA, table + slot, value)


@primitive
def _compute_entries(
    number: int, work: Pointer, x: Pointer, y: Pointer | None, left: Scalar,
    first: Pointer | None, second: Pointer | None, segments: Vector,
) -> Vector:  # fmt: skip
    def given(array: Pointer) -> Vector:
        return convert(read(array, array.dtype.itemsize, left, segments.lanes), work.dtype)

    known = tuple(take(table, segments) for table in (first, second) if table is not None)
    result = FORMULAS[number].compute(given(x), None if y is None else given(y), known, _FUNCTIONS)
    value: Vector = result[0] if FORMULAS[number].terms else result
    return value


@primitive
def _from(array: Pointer | None, start: Scalar) -> Pointer | None:
    return None if array is None else array + start


@kernel
def _down_one_column(
    task: int, tasks: int, out: Pointer, ids: Pointer, x: Pointer, y: Pointer | None,
    first: Pointer | None, second: Pointer | None, work: Pointer, count: int, segments: int,
    FORMULA: int, FILLS: int, LANES: int,
) -> None:  # fmt: skip
    table, share = out + task * segments, task_range(task, tasks, count)
    for block in range(share.start, share.stop, _BLOCK):
        end, terms = min(block + _BLOCK, share.stop), work + task * _BLOCK
        for start in range(block, end, LANES):
            left = end - start
            own = widen_integers(read(ids + start, itemsize(ids), left, LANES))
            own = where((own >= 0) & (own < segments), own, 0)  # another thread may have written
            values = _compute_entries(
                FORMULA, work, x + start, _from(y, start), left, first, second, own
            )
            if FILLS:
                write(out + start, itemsize(out), left, values, LANES)
            else:
                store(terms + (start - block), values)
        # In one loop, each of these additions would wait for a long chain of arithmetic.
        for entry in range(block, block if FILLS else end):
            segment = ids[entry]
            if not outside(segment, segments):
                _take_in(FORMULA, table + segment, load(terms + (entry - block), SCALAR))
