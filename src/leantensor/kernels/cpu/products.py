"""Matrix products that read their factors where they lie, and widen them only inside the cache."""

import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT64, Array, DType
from leantensor.kernels.cpu.base.host import host
from leantensor.kernels.cpu.base.launch import kernel
from leantensor.kernels.cpu.base.memory import (
    CACHE_LINE,
    Pointer,
    itemsize,
    load,
    prefetch,
    store,
    take,
    write,
)
from leantensor.kernels.cpu.base.registry import inline
from leantensor.kernels.cpu.base.threads import get_num_threads
from leantensor.kernels.cpu.base.vectors import full_like, multiply_add
from leantensor.kernels.cpu.tiles import task_range

_RUN = 8  # elements that are copied at once
_STRIP = 6  # rows whose sums stay in registers
# A panel of the right factor stays in the first-level cache, and the rest of a tile in the second.
_ROWS, _COLUMNS, _DEPTH = 192, 256, 128
_PITCH = _DEPTH + _RUN  # or all rows of a strip would share a few cache sets
_ROOM = _ROWS * _PITCH + _ROWS * _COLUMNS + _DEPTH * 64
_TASKS_FOR_A_THREAD = 4


class Stack(NamedTuple):
    """Matrices in an aligned array of any strides. The axes between the two counts form a row."""

    array: Array
    leading: int  # axes that count the matrices
    trailing: int  # axes that together count the columns

    def offsets(self) -> tuple[Array, Array, Array]:
        """In elements: of each matrix, of each row in it, and of each column in that."""
        x, last = self.array, self.array.ndim - self.trailing
        pairs = zip(x.shape, x.strides, strict=True)
        axes = [np.arange(size, dtype=INT64) * (step // x.itemsize) for size, step in pairs]
        matrices, rows, columns = (
            reduce(np.add.outer, part, np.zeros(1, INT64)).ravel()
            for part in (axes[: self.leading], axes[self.leading : last], axes[last:])
        )
        return matrices, rows, columns


def stacked_product(
    left: Stack, right: Stack, work: DType, dtype: DType, bias: Array | None = None
) -> Array:
    """(matrix, row, column) in `dtype`, summed in `work`. `bias` is by matrix and row.

    No result depends on the processor's vectors or on the number of threads.
    """
    lefts, rows, terms = left.offsets()
    rights, layers, columns = right.offsets()
    shape = len(lefts), len(rows), len(columns)
    are_aligned = left.array.flags.aligned and right.array.flags.aligned
    if (len(lefts), len(terms)) != (len(rights), len(layers)) or not (are_aligned and len(terms)):
        raise ValueError(f"cannot multiply the shapes {left.array.shape} and {right.array.shape}")
    starts = np.ascontiguousarray(np.broadcast_to(0 if bias is None else bias, shape[:2]), work)
    result = np.empty(shape, dtype)
    if not result.size:
        return result
    lanes = (256 if "+avx512f" in host().features else 64) // work.itemsize
    height = _even_share(len(rows), _ROWS, _STRIP)
    width = _even_share(len(columns), _COLUMNS, lanes)
    tiles = len(lefts) * math.ceil(len(rows) / height) * math.ceil(len(columns) / width)
    tasks = min(tiles, _TASKS_FOR_A_THREAD * get_num_threads())
    room = np.empty(tasks * _ROOM + CACHE_LINE, work)
    room = room[-room.ctypes.data % CACHE_LINE // work.itemsize :]
    _tiles(
        tasks, tasks, tiles, left.array, lefts, rows, *_in_runs(terms, _RUN),
        right.array, rights, layers, *_in_runs(columns, lanes), starts, result, room,
        len(rows), len(terms), len(columns), height, width, lanes,
    )  # fmt: skip
    return result


def _even_share(total: int, most: int, multiple: int) -> int:
    return math.ceil(total / math.ceil(total / most) / multiple) * multiple


def _in_runs(offsets: Array, multiple: int) -> tuple[Array, Array]:
    """Filled up with the last one; and for each run of them, whether they are adjacent."""
    filled = np.concatenate([offsets, offsets[-1:].repeat(-len(offsets) % multiple)])
    return filled, (np.diff(filled.reshape(-1, _RUN)) == 1).all(1).astype(INT64)


@inline
def _copy(
    source: Pointer, offsets: Pointer, are_adjacent: Pointer, first: int, count: int, to: Pointer
) -> None:
    for at in range(0, count, _RUN):
        if are_adjacent[(first + at) >> 3]:
            store(to + at, load(source + offsets[first + at], _RUN))
        else:
            store(to + at, take(source, load(offsets + (first + at), _RUN)))


@kernel
def _tiles(
    task: int, tasks: int, tiles: int, left: Pointer, lefts: Pointer, rows: Pointer, terms: Pointer,
    term_runs: Pointer, right: Pointer, rights: Pointer, layers: Pointer, columns: Pointer,
    column_runs: Pointer, starts: Pointer, result: Pointer, room: Pointer, row_count: int,
    depth: int, column_count: int, height: int, width: int, LANES: int,
) -> None:  # fmt: skip
    block = room + task * _ROOM
    sums = block + _ROWS * _PITCH
    panel = sums + _ROWS * _COLUMNS
    down, across = (row_count + height - 1) // height, (column_count + width - 1) // width
    zero = full_like(load(panel, LANES), 0.0)
    for tile in task_range(task, tasks, tiles):
        matrix, top, side = tile // (down * across), tile // across % down, tile % across * width
        top *= height
        tall, wide = min(height, row_count - top), min(width, column_count - side)
        filled = (tall + _STRIP - 1) // _STRIP * _STRIP
        for first in range(0, depth, _DEPTH):
            count = min(_DEPTH, depth - first)
            for row in range(filled):
                source = left + (lefts[matrix] + rows[top + min(row, tall - 1)])
                _copy(source, terms, term_runs, first, count, block + row * _PITCH)
            for column in range(0, wide, LANES):
                for k in range(count):
                    source = right + (rights[matrix] + layers[first + k])
                    _copy(source, columns, column_runs, side + column, LANES, panel + k * LANES)
                    prefetch(source + (columns[side + column] + LANES))
                    prefetch(source + (columns[side + column] + LANES + LANES // 2))
                for row in range(0, filled, _STRIP):
                    strip, kept = block + row * _PITCH, sums + (column * _ROWS + row * LANES)
                    s0 = s1 = s2 = s3 = s4 = s5 = zero
                    for k in range(count):
                        layer = load(panel + k * LANES, LANES)
                        s0 = multiply_add(layer, strip[k], s0)
                        s1 = multiply_add(layer, strip[k + _PITCH], s1)
                        s2 = multiply_add(layer, strip[k + 2 * _PITCH], s2)
                        s3 = multiply_add(layer, strip[k + 3 * _PITCH], s3)
                        s4 = multiply_add(layer, strip[k + 4 * _PITCH], s4)
                        s5 = multiply_add(layer, strip[k + 5 * _PITCH], s5)
                    if first:
                        s0, s1 = s0 + load(kept, LANES), s1 + load(kept + LANES, LANES)
                        s2 = s2 + load(kept + 2 * LANES, LANES)
                        s3 = s3 + load(kept + 3 * LANES, LANES)
                        s4 = s4 + load(kept + 4 * LANES, LANES)
                        s5 = s5 + load(kept + 5 * LANES, LANES)
                    store(kept, s0)
                    store(kept + LANES, s1)
                    store(kept + 2 * LANES, s2)
                    store(kept + 3 * LANES, s3)
                    store(kept + 4 * LANES, s4)
                    store(kept + 5 * LANES, s5)
        for row in range(tall):
            place = matrix * row_count + top + row
            for column in range(0, wide, LANES):
                total = load(sums + (column * _ROWS + row * LANES), LANES) + starts[place]
                target = result + (place * column_count + side + column)
                write(target, itemsize(result), wide - column, total, LANES)
