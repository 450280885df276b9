"""Rearrange the ids of bags, checking each on the way."""

import ctypes
import math
from functools import cache

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, INT32, INT64, Array, DType
from leantensor.arrays.views import address_of
from leantensor.kernels.cpu.base.calls import address_in
from leantensor.kernels.cpu.base.launch import BYTES_PER_TASK, Variant, count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, advance
from leantensor.kernels.cpu.base.registry import inline
from leantensor.kernels.cpu.base.vectors import rarely
from leantensor.kernels.cpu.groups import plan_digits, sort_keys
from leantensor.kernels.cpu.segment import outside, weight_at
from leantensor.kernels.cpu.tiles import task_range
from leantensor.kernels.segment_modes import SQRT_N, SUM

MOST_TRANSPOSED = 2**16  # more ids than this are sorted faster on several threads

# Transposed bags lie in int64 words: three numbers, and then lists as long as the ids.
KEPT, FOUND, _COUNT, _HEADER = range(4)  # the entries that count (none on a bad input); the rows
_KEYS, _SPARE, _UNSORTED_BAGS, _BAGS, _BOUNDS, _ROWS, _FACTORS, _UNSORTED_FACTORS = range(8)
_CURSORS, _LISTS = 8, 12

# Stacking has two stages, and only the second can be shared. A small batch has both in one launch.
_PLACES, _MOVES, BOTH_STAGES = 1, 2, 3
_STACKED_BYTES = 16
MOST_STACKED_ALONE = 2 * BYTES_PER_TASK // _STACKED_BYTES  # ids and bags


def number_entries(ids: Array, rows: int, offsets: Array, bags: int) -> Array | None:
    """The bag of each id up to the last bag's end; None if an id or an offset is bad."""
    out = np.empty(len(ids) + 1, INT32 if bags < 2**31 else INT64)
    out[-1], tasks = 0, count_tasks(3 * out.nbytes, bags)
    _number_entries(tasks, tasks, out, ids, len(ids), rows, offsets, len(offsets), bags)
    if out[-1] or (len(offsets) and offsets[0]):
        return None
    return out[: (offsets[bags] if len(offsets) > bags else len(ids)) if bags else 0]


@kernel
def _number_entries(
    task: int, tasks: int, out: Pointer, ids: Pointer, count: int, rows: int,
    offsets: Pointer, offset_count: int, bags: int,
) -> None:  # fmt: skip
    """`out[count]` is set on a bad input."""
    for bag in task_range(task, tasks, bags):
        start, stop = offsets[bag], offsets[bag + 1] if bag + 1 < offset_count else count
        is_bad = start < 0 or stop < start or stop > count
        for position in range(start, start if is_bad else stop):
            is_bad |= outside(ids[position], rows)
            out[position] = bag
        if rarely(is_bad):
            out[count] = 1


def transposed_size(count: int) -> int:
    return _HEADER + _LISTS * count


def transposing(
    ids: DType, offsets: DType, weights: DType | None, factors: DType | None
) -> Variant:
    """The kernel that lists, for each row, the bags that hold it and the factor of each."""
    return _transpose.variant((FLOAT64, factors, INT64, ids, offsets, weights, *[int] * 7))


def unpack_transposed(
    lists: Array, factors: DType | None, dense: bool
) -> tuple[Array, Array, Array | None]:
    """Copies of each entry's row, bag and factor."""
    kept, found, count = lists[:_HEADER]
    each = lists[_HEADER : transposed_size(count)].reshape(_LISTS, count)
    rows = each[_BOUNDS, :kept].copy()
    if not dense:
        rows = np.repeat(each[_ROWS, :found], np.diff(rows[:found], append=kept))
    scales = None if factors is None else each[_FACTORS].view(factors)[:kept].copy()
    return rows, each[_BAGS, :kept].copy(), scales


@inline
def _list(lists: Pointer, number: int) -> Pointer:
    start: int = lists[_COUNT] * number
    return lists + (_HEADER + start)


@inline
def used_rows(lists: Pointer) -> Pointer:
    return _list(lists, _ROWS)


@inline
def addresses(lists: Pointer) -> tuple[int, int, int]:
    """Of each entry's bag; each row's first entry, or if dense each entry's row; the factors."""
    bags, bounds, factors = _list(lists, _BAGS), _list(lists, _BOUNDS), _list(lists, _FACTORS)
    return address_in(bags), address_in(bounds), address_in(factors)


@inline
def _bit_length(number: int) -> int:
    bits = 1
    while number >> bits:
        bits += 1
    return bits


@kernel
def _transpose(
    task: int, null: Pointer, null_factors: Pointer | None, lists: Pointer, ids: Pointer,
    offsets: Pointer, weights: Pointer | None, count: int, rows: int, bags: int,
    offset_count: int, padding: int, mode: int, dense: int,
) -> None:  # fmt: skip
    lists[KEPT], lists[_COUNT], shift, bits = 0, count, _bit_length(count), _bit_length(rows)
    if shift + bits > 63:
        return
    keys, unsorted_bags = _list(lists, _KEYS), _list(lists, _UNSORTED_BAGS)
    unsorted_factors = advance(null, address_in(_list(lists, _UNSORTED_FACTORS)))
    kept, stop = 0, 0
    for bag in range(bags):
        start, stop = stop, offsets[bag + 1] if bag + 1 < offset_count else count
        if rarely((stop < start) | (stop > count)):
            return
        first, total = kept, 0.0
        for position in range(start, stop):
            row, weight = ids[position], np.float64(weight_at(weights, position))
            if rarely(outside(row, rows)):
                return
            if row != padding:
                keys[kept], unsorted_bags[kept] = row << shift | kept, bag
                if null_factors is not None:
                    unsorted_factors[kept] = weight
                    total += weight * weight if mode == SQRT_N else weight
                kept += 1
        if mode != SUM:
            inverse = 1 / (math.sqrt(total) if mode == SQRT_N else total) if total != 0 else 0.0
            for entry in range(first, kept):
                unsorted_factors[entry] *= inverse
    passes, digit = plan_digits(bits, shift)
    keys = sort_keys(keys, _list(lists, _SPARE), kept, _list(lists, _CURSORS), shift, passes, digit)
    sorted_bags, bounds, used = _list(lists, _BAGS), _list(lists, _BOUNDS), _list(lists, _ROWS)
    found, previous = 0, -1
    for position in range(kept):
        row, entry = keys[position] >> shift, keys[position] & (1 << shift) - 1
        sorted_bags[position], used[found] = unsorted_bags[entry], row
        bounds[position if dense else found] = row if dense else position
        if null_factors is not None:
            factors = advance(null_factors, address_in(_list(lists, _FACTORS)))
            factors[position] = unsorted_factors[entry]
        found += row != previous
        previous = row
    lists[KEPT], lists[FOUND] = kept, found


def stack_bags(
    ids: Array, offsets: Array, batch: int, tables: Array, with_positions: bool
) -> tuple[Array, Array, Array] | None:
    """The bags of some tables by sample, as rows of those tables stacked; None on a bad input.

    `offsets` is closed, and has `batch` bags for each table in turn. The three rows of `tables` are
    each one's turn, its size, and its first row in the stack. Returns the rows, their closed
    offsets and, if asked, where each one stood. Past the last offset they are 0.
    """
    count, bags, failed = len(ids), batch * tables.shape[1], ctypes.c_int64()
    rows, starts = np.empty(count, INT64), np.empty(bags + 1, INT64)
    positions = np.empty(count * with_positions, INT64)
    arrays = (rows, positions, starts, ids, offsets, tables)
    words = (ctypes.addressof(failed), *map(address_of, arrays), count, batch, tables.shape[1])
    launch = moving(ids.dtype, offsets.dtype, with_positions).launch
    is_small = count + bags <= MOST_STACKED_ALONE
    launch(1, BOTH_STAGES if is_small else _PLACES, 1, *words)
    if not (is_small or failed):
        tasks = count_tasks(_STACKED_BYTES * (int(starts[-1]) + bags), batch)
        launch(tasks, _MOVES, tasks, *words)
    return None if failed else (rows, starts, positions)


@cache
def moving(ids: DType, offsets: DType, with_positions: bool) -> Variant:
    arrays = (INT64, INT64, INT64 if with_positions else None, INT64, ids, offsets, INT64)
    return _move_bags.variant((int, int, *arrays, int, int, int))


@inline
def _place_bags(
    starts: Pointer, offsets: Pointer, count: int, batch: int, tables: Pointer, table_count: int
) -> int:
    """The number of ids in all these bags, or -1 if an offset is bad."""
    total = 0
    for sample in range(batch):
        for place in range(table_count):
            bag = tables[place] * batch + sample
            start, stop = offsets[bag], offsets[bag + 1]
            if rarely((start < 0) | (stop < start) | (stop > count)):
                return -1
            starts[sample * table_count + place] = total
            total += stop - start
    starts[batch * table_count] = total
    return total if total <= count and offsets[0] == 0 else -1


@kernel
def _move_bags(
    task: int, stages: int, tasks: int, failed: Pointer, rows: Pointer, positions: Pointer | None,
    starts: Pointer, ids: Pointer, offsets: Pointer, tables: Pointer, count: int, batch: int,
    table_count: int,
) -> None:  # fmt: skip
    if stages & _PLACES:
        total = _place_bags(starts, offsets, count, batch, tables, table_count)
        if total < 0:
            failed[0] = 1
            return
        for unused in range(total, count):
            rows[unused] = 0
            if positions is not None:
                positions[unused] = 0
    if not stages & _MOVES:
        return
    share, is_bad = task_range(task, tasks, batch), False
    for place in range(table_count):
        size, first_row = tables[table_count + place], tables[2 * table_count + place]
        for sample in share:
            bag = sample * table_count + place
            target, length = starts[bag], starts[bag + 1] - starts[bag]
            source = min(max(offsets[tables[place] * batch + sample], 0), count - length)
            for step in range(length):
                row = ids[source + step]
                is_bad |= outside(row, size)
                rows[target + step] = first_row + row
                if positions is not None:
                    positions[target + step] = source + step
    if is_bad:
        failed[0] = 1
