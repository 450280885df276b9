"""Reduce gathered rows of a table, segment by segment."""

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, INT64, UINT64, Array, DType
from leantensor.arrays.views import address_of
from leantensor.kernels.cpu.base.calls import address_in
from leantensor.kernels.cpu.base.formats import register_dtype
from leantensor.kernels.cpu.base.launch import Prepared, count_tasks, kernel
from leantensor.kernels.cpu.base.memory import (
    CACHE_LINE,
    Pointer,
    advance,
    gather,
    load,
    prefetch,
    prefetch_far,
    store,
)
from leantensor.kernels.cpu.base.patience import is_due
from leantensor.kernels.cpu.base.registry import inline, primitive
from leantensor.kernels.cpu.base.vectors import (
    SCALAR,
    Operand,
    Scalar,
    Vector,
    constant,
    convert,
    emit,
    maximum,
    minimum,
    multiply_add,
    rarely,
    reinterpret,
    spread,
    where,
)
from leantensor.kernels.cpu.bounds import segment_end, task_start
from leantensor.kernels.segment_modes import MAX, MIN, NO_PADDING, SQRT_N, SUM

Totals: TypeAlias = tuple[Vector, ...]  # one for each cache line of a row

LEAST_ROW_BYTES = 32  # a shorter row takes as long
_MOST_TASKS = 64
_MOST_GENERAL = 2**16  # elements that the general variant may be given
_MOST_HALF_BYTES = 256  # two such runs fill AVX2's registers
# How many entries early a row is prefetched. The first-level cache can wait for few lines at once,
# so a table that overflows the second level has two stages: into that one, and then into the first.
_ONLY, _SOON, _LATER = 16, 12, 40
_CACHED_TABLE_BYTES = 2**20
# Long segments are summed in blocks, so that small terms still count when the total is large.
_BLOCK_ROWS = 256
# A giant segment, with an eighth of all entries and this many bytes, is cut up for all threads.
_GIANT_BYTES = 2**22
_MOST_GIANTS = 8
# What the kernel reports: whether it failed, whether it left giants, and for each of those its
# number, start and stop.
REPORT_WORDS = 2 + 3 * _MOST_GIANTS
_Report = ctypes.c_int64 * REPORT_WORDS
Giants: TypeAlias = list[list[int]]


def reduce_segments(
    out: Array,
    table: Array,
    indices: Array | None,
    bounds: Array,
    weights: Array | None,
    mode: int,
    padding: int = NO_PADDING,
    by_ids: bool = False,
) -> bool:
    """`out[s]` = the reduction of `table[indices[i]]` over segment `s`; False on a bad input.

    `bounds` holds each segment's first position or, `by_ids`, each position's segment, sorted.
    `out` and `table` are 2-D; `out`'s rows and the 1-D arrays are contiguous. Without `indices`,
    rows are taken in order.
    """
    arrays = (out, table, indices, bounds, weights)
    (segments, width), count = out.shape, len(table if indices is None else indices)
    strided = width > 1 and table.strides[1] != table.itemsize
    dtypes = (None if x is None else x.dtype for x in arrays)
    kind = (*dtypes, width, strided, mode, padding != NO_PADDING, by_ids)
    if (count + segments) * width <= _MOST_GENERAL and not is_due(kind):
        return _reduce_generally(out, table, indices, bounds, weights, mode, padding, by_ids)
    _, launch = prepare_reduction(*kind)
    addresses = (0 if x is None else address_of(x) for x in arrays)
    sizes = (segments, len(table), count, len(bounds), out.strides[0], *table.strides)
    giants = launch(*addresses, *sizes, padding)
    return giants is not None and reduce_giants(giants, out, table, indices, weights, mode, padding)


def _reduce_generally(
    out: Array, table: Array, indices: Array | None, bounds: Array, weights: Array | None,
    mode: int, padding: int, by_ids: bool,
) -> bool:  # fmt: skip
    """The same bits, a column at a time, from a variant that serves every width and grouping."""
    rows = np.arange(len(table), dtype=INT64) if indices is None else np.asarray(indices, INT64)
    bounds, work = np.asarray(bounds, INT64), register_dtype(table.dtype)
    is_float_sum = work.kind == "f" and mode not in (MAX, MIN)
    if is_float_sum and (weights is None or weights.itemsize < work.itemsize):
        weights = np.ones(len(rows), work) if weights is None else weights.astype(work)
    arrays = (out, table, rows, bounds, weights)
    dtypes = (None if x is None else x.dtype for x in arrays)
    constants = (int if is_float_sum else mode, 0, 0, 0, 1, int)
    variant = _reduce.variant((int, INT64, int, int, *dtypes, *[int] * 8, *constants))
    report = _Report()
    variant.launch(
        1, 1, ctypes.addressof(report), len(rows), out.shape[1],
        *(0 if x is None else address_of(x) for x in arrays),
        len(out), len(table), len(rows), len(bounds), out.strides[0], *table.strides, padding,
        mode, 0, 0, 0, 1, by_ids,
    )  # fmt: skip
    return not report[0]


def reduce_giants(
    giants: Giants, out: Array, table: Array, indices: Array | None, weights: Array | None,
    mode: int, padding: int,
) -> bool:  # fmt: skip
    """Each one's pieces are reduced as segments, and then merged in order."""
    for segment, start, stop in giants:
        own = slice(start, stop)
        rows, source = (None, table[own]) if indices is None else (indices[own], table)
        factors = None if weights is None else weights[own]
        if rows is not None and padding != NO_PADDING:
            counts = rows != padding
            rows, factors = rows[counts], None if factors is None else factors[counts]
        count = len(source if rows is None else rows)
        pieces = np.arange(0, count, max(1, -(-count // _MOST_TASKS)))
        partials = np.empty((len(pieces), out.shape[1]), register_dtype(table.dtype))
        is_extreme = mode in (MAX, MIN)
        if count and not reduce_segments(
            partials, source, rows, pieces, factors, mode if is_extreme else SUM
        ):
            return False
        with np.errstate(all="ignore"):
            if is_extreme:
                out[segment] = (np.max if mode == MAX else np.min)(partials, 0) if count else 0
            elif mode == SUM:
                out[segment] = partials.sum(0, FLOAT64 if partials.dtype.kind == "f" else out.dtype)
            else:
                wide = (
                    None if factors is None else factors.astype(FLOAT64) ** (1 + (mode == SQRT_N))
                )
                divisor = count if wide is None else wide.sum()
                divisor = math.sqrt(divisor) if mode == SQRT_N else divisor
                out[segment] = partials.sum(0, FLOAT64) / divisor if divisor else 0
    return True


@lru_cache(maxsize=256)
def prepare_reduction(
    out: DType, table: DType, indices: DType | None, bounds: DType, weights: DType | None,
    width: int, strided: bool, mode: int, padded: bool, by_ids: bool,
) -> Prepared:  # fmt: skip
    """`reduce_segments` for callers in a hurry.

    Its launch gives None on a bad input, and else the segments that are left to `reduce_giants`.
    """
    # Two runs of `half` columns cover a row, overlapping if need be, so no load is partial.
    most = 4 if strided else _MOST_HALF_BYTES // max(4, table.itemsize)
    half = min(most, 1 << (width - 1).bit_length() >> 1)  # 0 for a single column
    exact = width == 2 * half and not strided  # then the compiler knows every column
    constants = (mode, half, int(exact), int(strided), int(padded), int(by_ids))
    variant = _reduce.variant(
        (int, INT64, int, int, out, table, indices, bounds, weights, *[int] * 8, *constants)
    )
    run = variant.launch

    def launch(*words: int) -> Giants | None:
        report = _Report()
        tasks, longest = divide_work(words[5], words[7], width * table.itemsize)
        run(tasks, tasks, ctypes.addressof(report), longest, width, *words, *constants)
        return reported_giants(report)

    return Prepared(variant, launch)


def reported_giants(report: Any) -> Giants | None:
    """None if the kernel met a bad input."""
    if report[0] or not report[1]:
        return None if report[0] else []
    return [report[n : n + 3] for n in range(2, REPORT_WORDS, 3) if report[n + 2]]


@inline
def divide_work(segments: int, count: int, row_bytes: int) -> tuple[int, int]:
    """The number of tasks, and the length beyond which a segment is a giant."""
    row_bytes = max(row_bytes, LEAST_ROW_BYTES)
    tasks = count_tasks((count + segments) * row_bytes, min(segments, _MOST_TASKS))
    return tasks, max(count // _MOST_GIANTS + 1, _GIANT_BYTES // row_bytes, _BLOCK_ROWS)


@primitive
def row_at(indices: Pointer | None, position: Scalar) -> Scalar:
    return position if indices is None else indices[position]


@primitive
def weight_at(weights: Pointer | None, position: Operand) -> Scalar:
    return 1.0 if weights is None else weights[position]


@primitive
def outside(row: Scalar, rows: Scalar) -> Scalar:
    return reinterpret(row, UINT64) >= reinterpret(rows, UINT64)  # negative wraps to huge


def _is_among(mode: int | Vector, *modes: int) -> bool:
    """A mode that is known only at run time is taken for a mean, whose divisor may be 1."""
    return isinstance(mode, int) and mode in modes


@primitive
def _identities(table: Pointer, mode: int, half: int, exact: int) -> Totals:
    dtype, lanes = register_dtype(table.dtype), _line_lanes(table, half << exact)
    start: float = 0
    if _is_among(mode, MAX, MIN):
        limits = (-math.inf, math.inf) if dtype.kind == "f" else _integer_limits(dtype)
        start = limits[mode == MIN]
    return (constant(start, dtype, lanes),) * max(1, 2 * half // lanes)


def _integer_limits(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _line_lanes(table: Pointer, columns: int) -> int:
    return min(max(columns, 1), CACHE_LINE // table.dtype.itemsize)


def _combine(total: Vector, values: Vector, weight: Vector | None, mode: int) -> Vector:
    if _is_among(mode, MAX, MIN):
        best = maximum(values, total) if mode == MAX else minimum(values, total)
        if best.dtype.kind != "f":
            return best
        # NaN wins, as in NumPy. Setting every bit makes one, and is cheaper than a select.
        bits = reinterpret(best, f"i{best.dtype.itemsize}")
        return reinterpret(bits | -convert(values != values, bits.dtype), best.dtype)
    return total + values if weight is None else multiply_add(values, weight, total)


def _columns(totals: Totals, high: Scalar) -> list[Any]:
    """Where each total starts: in two runs, of which the second is `high` columns on."""
    lanes, count = totals[0].lanes, (len(totals) + 1) // 2
    return [n % count * lanes + (high if n >= count else 0) for n in range(len(totals))]


@primitive
def _add_row(
    totals: Totals, row: Pointer, high: Scalar, step: Scalar, weights: Pointer | None,
    position: Scalar, mode: int, strided: int,
) -> Totals:  # fmt: skip
    weight = None if weights is None else weights[position]
    lanes, combined = totals[0].lanes, []
    for total, column in zip(totals, _columns(totals, high), strict=True):
        if strided:
            values = gather(advance(row, step * column), step, lanes)
        else:
            values = load(row + column, lanes)
        combined.append(_combine(total, values, weight, mode))
    return tuple(combined)


@primitive
def _prefetch_rows(
    totals: Totals, columns: Pointer, high: Scalar, row_step: Scalar, rows: Scalar,
    indices: Pointer | None, position: Scalar, left: Scalar, exact: int, strided: int,
) -> None:  # fmt: skip
    """Ask for these columns of coming rows, of which `left` follow the block.

    The branches are built here because Numba would take long over them. LLVM lifts them out.
    """
    if strided:
        return
    run_bytes, lines = totals[0].lanes * columns.dtype.itemsize, _columns(totals, high)
    last, lines = lines[-1] + (totals[0].lanes - 1), lines if run_bytes == CACHE_LINE else [0]

    def ask(function: Callable[[Pointer], None], distance: int, with_end: bool) -> None:
        row = advance(columns, row_at(indices, position + minimum(left, distance)) * row_step)
        for column in lines:
            function(row + column)
        if with_end and exact:  # only a row that starts within a line ends in one more
            with emit().if_then(((address_in(columns) | row_step) & (run_bytes - 1) != 0).value):
                function(row + last)
        elif with_end and len(totals) > 1:
            function(row + last)

    with emit().if_else((rows * row_step > _CACHED_TABLE_BYTES).value) as (large, small):
        with large:
            ask(prefetch, _SOON, False)
            ask(prefetch_far, _LATER, True)
        with small:
            ask(prefetch, _ONLY, True)


@primitive
def _merge(totals: Totals, others: Totals, mode: int) -> Totals:
    return tuple(_combine(a, b, None, mode) for a, b in zip(totals, others, strict=True))


@primitive
def _store_row(
    row: Pointer, high: Scalar, totals: Totals, kept: Scalar, divisor: Scalar, mode: int
) -> None:
    for total, column in zip(totals, _columns(totals, high), strict=True):
        if _is_among(mode, MAX, MIN):
            total = where(spread(kept, INT64, SCALAR) > 0, total, 0)
        elif not _is_among(mode, SUM):
            total = where(divisor != 0, total / divisor, 0)
        store(row + column, total)


@kernel
def _reduce(
    task: int, tasks: int, report: Pointer, longest: int, width: int,
    out: Pointer, table: Pointer, indices: Pointer | None, bounds: Pointer, weights: Pointer | None,
    segments: int, rows: int, count: int, bound_count: int,
    out_step: int, row_step: int, column_step: int, padding: int,
    MODE: int, HALF: int, EXACT: int, STRIDED: int, PADDED: int, BY_IDS: int,
) -> None:  # fmt: skip
    first, stop = task_start(task, tasks, bounds, bound_count, segments, count, BY_IDS)
    last, end = task_start(task + 1, tasks, bounds, bound_count, segments, count, BY_IDS)
    if EXACT:
        width = 2 * HALF
    for segment in range(first, last):
        start = stop
        stop = segment_end(bounds, bound_count, segment, start, count, BY_IDS)
        if start < 0 or stop < start or stop > count:
            report[0] = 1
            return
        if rarely(stop - start > longest):
            giant = report + (2 + 3 * (start // longest))
            report[1], giant[0], giant[1], giant[2] = 1, segment, start, stop
            continue
        column = 0
        while column < width:
            high = min(column + HALF, width - HALF)
            low = max(0, high - HALF)
            columns = advance(table, low * column_step)
            kept, divisor, position = 0, 0.0, start
            earlier = _identities(table, MODE, HALF, EXACT)
            while True:
                totals = _identities(table, MODE, HALF, EXACT)
                block_end = min(position + _BLOCK_ROWS, stop)
                while position < block_end:
                    index = row_at(indices, position)
                    if rarely(outside(index, rows)):
                        report[0] = 1
                        return
                    if not (PADDED and index == padding):
                        totals = _add_row(
                            totals, advance(columns, index * row_step), high - low, column_step,
                            weights, position, MODE, STRIDED,
                        )  # fmt: skip
                        _prefetch_rows(
                            totals, columns, high - low, row_step, rows, indices, position,
                            count - block_end, EXACT, STRIDED,
                        )  # fmt: skip
                        weight = np.float64(weight_at(weights, position))
                        divisor += weight * weight if MODE == SQRT_N else weight
                        kept += 1
                    position += 1
                if rarely(stop - start > _BLOCK_ROWS):
                    earlier = totals = _merge(earlier, totals, MODE)
                if position == stop:
                    break
            if weights is None:
                divisor = float(kept)
            if MODE == SQRT_N:
                divisor = math.sqrt(divisor)
            elif MODE == SUM:
                divisor = 1.0
            result = advance(out, segment * out_step) + low
            _store_row(result, high - low, totals, kept, divisor, MODE)
            column += max(2 * HALF, 1)
    if stop != end or last < first:  # segment ids that are out of order or out of range
        report[0] = 1
