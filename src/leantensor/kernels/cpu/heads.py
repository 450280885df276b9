"""Weighted sums of gathered rows, and dot products of them, with a weight for each head.

A table is contiguous, of shape (rows, heads, width). Callers have checked every index.
"""

import numpy as np

from leantensor.arrays.dtypes import Array, accumulator_of
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import (
    CACHE_LINE,
    Pointer,
    advance,
    itemsize,
    load,
    load_first,
    prefetch,
    store,
    write,
)
from leantensor.kernels.cpu.base.registry import inline, primitive
from leantensor.kernels.cpu.base.vectors import (
    Scalar,
    Vector,
    convert_like,
    full_like,
    lane_sum,
    multiply_add,
)
from leantensor.kernels.cpu.segment import outside, row_at
from leantensor.kernels.cpu.tiles import task_range

_AHEAD = 8
# Long segments are summed in blocks, so that small terms still count when the total is large.
_BLOCK_ROWS = 256


def _vectors(width: int) -> tuple[int, bool]:
    """The lanes of a vector, and whether whole ones cover a head."""
    lanes = 16 if width % 16 == 0 else min(8, 1 << (width - 1).bit_length())
    return lanes, width % lanes == 0


def add_weighted(
    out: Array,
    table: Array,
    rows: Array | None,
    weights: Array,
    order: Array | None,
    offsets: Array,
) -> None:
    """`out[s]` = Σ `weights[e, :, None] * table[rows[e]]` for `e` in `order[offsets[s]:][:size]`.

    Segment `s` ends where the next begins. Without `rows` or `order`, entry i is i.
    """
    segments, heads, width = out.shape
    lanes, whole = _vectors(width)
    tasks = count_tasks((len(weights) + segments) * table[0].nbytes, min(segments, 64))
    cost = offsets + np.arange(segments + 1)
    cuts = cost.searchsorted(np.arange(tasks + 1) * cost[-1] // tasks)
    room = -(-width // lanes) * lanes
    totals = np.zeros((tasks, 2 * heads * room + CACHE_LINE), accumulator_of(table.dtype))
    _add_weighted(
        tasks, out, table, len(table), rows, weights, order, len(weights), offsets, cuts,
        totals, totals.shape[1], heads, width, room, lanes, whole,
    )  # fmt: skip


@primitive
def _piece(at: Pointer, left: Scalar, lanes: int, whole: int) -> Vector:
    return load(at, lanes) if whole else load_first(at, left, lanes)


@inline
def _prefetch_row(row: Pointer, length: int) -> None:
    for offset in range(0, length * itemsize(row) + CACHE_LINE - 1, CACHE_LINE):
        prefetch(advance(row, offset))


@kernel
def _add_weighted(
    task: int, out: Pointer, table: Pointer, table_rows: int, rows: Pointer | None,
    weights: Pointer, order: Pointer | None, count: int, offsets: Pointer, cuts: Pointer,
    totals: Pointer, totals_per_task: int, heads: int, width: int, room: int,
    LANES: int, WHOLE: int,
) -> None:  # fmt: skip
    recent, length = totals + task * totals_per_task, heads * width
    earlier = recent + heads * room
    zero = full_like(load(recent, LANES), 0)
    for segment in range(cuts[task], cuts[task + 1]):
        start = offsets[segment]
        for position in range(start, offsets[segment + 1]):
            entry = row_at(order, position)
            if order is not None:
                distant = order[min(position + 2 * _AHEAD, count - 1)]
                prefetch(weights + distant * heads)
                if rows is not None:
                    prefetch(rows + distant)
            coming = row_at(rows, row_at(order, min(position + _AHEAD, count - 1)))
            _prefetch_row(table + coming * length, length)
            row = row_at(rows, entry)
            if outside(row, table_rows):  # another thread wrote to the indices
                continue
            for head in range(heads):
                values, weight = (
                    table + (row * length + head * width),
                    weights[entry * heads + head],
                )
                for column in range(0, width, LANES):
                    slot = recent + (head * room + column)
                    piece = _piece(values + column, width - column, LANES, WHOLE)
                    store(slot, multiply_add(piece, weight, load(slot, LANES)))
            if (position - start) % _BLOCK_ROWS == _BLOCK_ROWS - 1:
                for at in range(0, heads * room, LANES):
                    store(earlier + at, load(earlier + at, LANES) + load(recent + at, LANES))
                    store(recent + at, zero)
        for head in range(heads):
            for column in range(0, width, LANES):
                at, place = head * room + column, out + (segment * length + head * width + column)
                total = load(earlier + at, LANES) + load(recent + at, LANES)
                write(place, itemsize(out), width - column, total, LANES)
                store(earlier + at, zero)
                store(recent + at, zero)


def dot_rows(out: Array, table: Array, rows: Array | None, grad: Array, segments: Array) -> None:
    """`out[e, h] = table[rows[e], h] · grad[segments[e], h]`."""
    tasks = count_tasks(len(out) * table[0].nbytes)
    _dot_rows(
        tasks, tasks, out, len(out), table, len(table), rows, grad, len(grad), segments,
        *table.shape[1:], *_vectors(table.shape[2]),
    )  # fmt: skip


@kernel
def _dot_rows(
    task: int, tasks: int, out: Pointer, count: int,
    table: Pointer, table_rows: int, rows: Pointer | None,
    grad: Pointer, grad_rows: int, segments: Pointer, heads: int, width: int,
    LANES: int, WHOLE: int,
) -> None:  # fmt: skip
    length = heads * width
    zero = full_like(_piece(table, width, LANES, WHOLE), 0)
    for entry in task_range(task, tasks, count):
        coming = min(entry + _AHEAD, count - 1)
        _prefetch_row(table + row_at(rows, coming) * length, length)
        if segments[coming] != segments[max(coming - 1, 0)]:
            _prefetch_row(grad + segments[coming] * length, length)
        row, segment = row_at(rows, entry), segments[entry]
        if outside(row, table_rows) or outside(segment, grad_rows):
            continue
        for head in range(heads):
            total = zero
            for column in range(0, width, LANES):
                at, left = head * width + column, width - column
                values = _piece(table + (row * length + at), left, LANES, WHOLE)
                factors = _piece(grad + (segment * length + at), left, LANES, WHOLE)
                total = multiply_add(values, convert_like(factors, values), total)
            out[entry * heads + head] = lane_sum(total)
