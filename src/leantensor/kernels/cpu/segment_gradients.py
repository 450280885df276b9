"""The parts of a segment reduction's gradient that are not segment reductions themselves.

Callers have checked every index.
"""

from leantensor.arrays.dtypes import Array
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, advance, itemsize, prefetch, read, write
from leantensor.kernels.cpu.base.vectors import (
    convert_like,
    float64s,
    full_like,
    int64s,
    lane_sum,
    multiply_add,
    where,
)
from leantensor.kernels.cpu.tiles import task_range

_LANES = 8
_AHEAD = 8


def add_row_dots(dots: Array, table: Array, rows: Array, grad: Array, segments: Array) -> None:
    """`dots[i] += table[rows[i]] · grad[segments[i]]`."""
    count, width = len(dots), table.shape[1]
    tasks = count_tasks(count * width * table.itemsize)
    _add_row_dots(
        tasks, tasks, dots, count, width, table, *table.strides, rows, grad, *grad.strides, segments
    )


@kernel
def _add_row_dots(
    task: int, tasks: int, dots: Pointer, count: int, width: int,
    table: Pointer, row_step: int, column_step: int, rows: Pointer,
    grad: Pointer, grad_row_step: int, grad_column_step: int, segments: Pointer,
) -> None:  # fmt: skip
    for entry in task_range(task, tasks, count if width else 0):
        row = advance(table, rows[entry] * row_step)
        coming = advance(table, rows[min(entry + _AHEAD, count - 1)] * row_step)
        upstream = advance(grad, segments[entry] * grad_row_step)
        total = full_like(read(row, column_step, 1, _LANES), 0)
        for column in range(0, width, _LANES):
            left = width - column
            values = read(advance(row, column * column_step), column_step, left, _LANES)
            prefetch(advance(coming, column * column_step))
            factors = read(
                advance(upstream, column * grad_column_step), grad_column_step, left, _LANES
            )
            total = multiply_add(values, convert_like(factors, values), total)
        dots[entry] += lane_sum(total)


def find_extremes(
    winners: Array,
    table: Array,
    rows: Array,
    segments: Array,
    starts: Array,
    entries: Array,
    largest: bool,
) -> None:
    """`winners[s, c]` = the first entry of segment `s` with the extreme value in column `c`.

    The entries of segment `segments[g]` are `entries[starts[g]:starts[g + 1]]`.
    """
    width = table.shape[1]
    tasks = count_tasks(len(entries) * width * table.itemsize, len(segments))
    _find_extremes(
        tasks, tasks, winners, winners.strides[0], width, table, *table.strides, rows,
        segments, len(segments), starts, entries, len(entries), largest,
    )  # fmt: skip


@kernel
def _find_extremes(
    task: int, tasks: int, winners: Pointer, winners_step: int, width: int,
    table: Pointer, row_step: int, column_step: int, rows: Pointer,
    segments: Pointer, groups: int, starts: Pointer, entries: Pointer, count: int, largest: int,
) -> None:  # fmt: skip
    for group in task_range(task, tasks, groups):
        start, stop = starts[group], starts[group + 1] if group + 1 < groups else count
        for column in range(0, width, _LANES):
            columns, left = advance(table, column * column_step), width - column
            winner = int64s(entries[start], _LANES)
            best = read(
                advance(columns, rows[entries[start]] * row_step), column_step, left, _LANES
            )
            for position in range(start + 1, stop):
                entry = entries[position]
                row = advance(columns, rows[entry] * row_step)
                values = read(row, column_step, left, _LANES)
                prefetch(advance(row, 2 * _LANES * column_step))
                better = values > best if largest else values < best
                better |= (values != values) & (best == best)
                best, winner = where(better, values, best), where(better, entry, winner)
            result = advance(winners, segments[group] * winners_step) + column
            write(result, itemsize(winners), left, winner, _LANES)


def route_to_extremes(
    out: Array,
    targets: Array | None,
    grad: Array,
    winners: Array,
    segments: Array,
    starts: Array,
    entries: Array,
) -> None:
    """Row `targets[g]` (or `g`) of `out` = the sum of `grad` wherever one of its entries won."""
    width = out.shape[1]
    tasks = count_tasks(len(entries) * width * grad.itemsize, len(starts))
    _route_to_extremes(
        tasks, tasks, out, out.strides[0], targets, width, grad, *grad.strides,
        winners, winners.strides[0], segments, len(starts), starts, entries, len(entries),
    )  # fmt: skip


@kernel
def _route_to_extremes(
    task: int, tasks: int, out: Pointer, out_step: int, targets: Pointer | None, width: int,
    grad: Pointer, row_step: int, column_step: int, winners: Pointer, winners_step: int,
    segments: Pointer, groups: int, starts: Pointer, entries: Pointer, count: int,
) -> None:  # fmt: skip
    for group in task_range(task, tasks, groups):
        start, stop = starts[group], starts[group + 1] if group + 1 < groups else count
        result = advance(out, (group if targets is None else targets[group]) * out_step)
        for column in range(0, width, _LANES):
            columns, left = advance(grad, column * column_step), width - column
            total = float64s(0.0, _LANES)
            for position in range(start, stop):
                entry = entries[position]
                segment = segments[entry]
                winner = advance(winners, segment * winners_step) + column
                won = read(winner, itemsize(winners), left, _LANES) == entry
                upstream = read(advance(columns, segment * row_step), column_step, left, _LANES)
                total += convert_like(where(won, upstream, 0), total)
            write(result + column, itemsize(out), left, total, _LANES)
