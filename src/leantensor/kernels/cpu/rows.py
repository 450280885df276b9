"""Visit broadcast arrays row by row, in memory order, and share the rows among tasks."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.arrays.layout import memory_order, merge_axes
from leantensor.kernels.cpu.base.launch import count_tasks
from leantensor.kernels.cpu.base.memory import Pointer
from leantensor.kernels.cpu.base.registry import inline

Steps = tuple[int, ...]
Offsets = tuple[int, int, int, int, int, int]

# A loop moves four arrays (in bytes), the slot of the slice, and the first column of the row.
SLOT, COLUMN = 4, 5
_FIELDS = 7
_SHORT_ROW = 8
_LONGEST_ROW = 4096  # its float64 accumulators stay in the first two cache levels
_PRIVATE_BYTES = 2**20


class _RowLoop(NamedTuple):
    size: int
    steps: Steps


class RowPlan(NamedTuple):
    loops: Array  # a size and six steps each, outermost first
    width: int  # of the whole innermost axis
    longest: int  # of one row; a longer axis is cut, and a loop moves `COLUMN`
    steps: Steps  # from one column to the next
    units: int  # tasks get whole units
    rows_per_unit: int
    tasks: int
    private: bool  # whether tasks share slices, and so need accumulators of their own
    slot_order: tuple[int, ...]  # the axes in the order in which slices are numbered


def steps_of(array: Array | None, ndim: int) -> Steps:
    if array is None:
        return (0,) * ndim
    return tuple(
        step if size != 1 else 0 for size, step in zip(array.shape, array.strides, strict=True)
    )


@lru_cache(maxsize=512)
def plan_rows(
    shape: tuple[int, ...],
    reduced: tuple[int, ...],
    arrays: tuple[Steps, ...],
    leader: int,
    slot_bytes: int,
) -> RowPlan:
    """`arrays[leader]` sets the order. `slot_bytes` is what a slice accumulates, if anything."""
    order = memory_order(shape, arrays[leader])
    loops = _merged_loops(shape, reduced, arrays, order)
    if loops[-1].size < _SHORT_ROW <= loops[-2].size:
        loops[-2:] = loops[-1], loops[-2]
    width, steps = loops.pop()
    longest = min(width, _LONGEST_ROW)
    loops.append(
        _RowLoop(-(-width // longest), (*(step * longest for step in steps[:COLUMN]), longest))
    )
    loops = [loop for loop in loops if loop.size > 1] or [_RowLoop(1, (0,) * 6)]
    rows = math.prod(loop.size for loop in loops)
    tasks = count_tasks(4 * math.prod(shape), min(rows, 64))
    units, private = rows, False
    if slot_bytes and tasks > 1:
        slices = math.prod(size for axis, size in enumerate(shape) if axis not in reduced)
        owned = [loop for loop in loops if loop.steps[SLOT]]
        units = math.prod(loop.size for loop in owned)
        copies = _PRIVATE_BYTES // (slices * slot_bytes)
        if (units >= tasks and loops[: len(owned)] == owned) or copies < min(units, tasks, 8):
            loops = owned + [loop for loop in loops if not loop.steps[SLOT]]
            tasks = min(tasks, units)
        else:
            units, private, tasks = rows, True, max(1, min(tasks, copies))
    table = np.array([(size, *moves) for size, moves in loops], INT64)
    return RowPlan(table, width, longest, steps, units, rows // units, tasks, private, order)


def _merged_loops(
    shape: Sequence[int], reduced: Sequence[int], arrays: Sequence[Steps], order: Sequence[int]
) -> list[_RowLoop]:
    axes, slot_step = [], 1
    for axis in reversed(order):
        steps = (*(array[axis] for array in arrays), 0 if axis in reduced else slot_step, 0)
        axes.append((shape[axis], *steps))
        slot_step *= 1 if axis in reduced else shape[axis]
    loops = [_RowLoop(loop[0], loop[1:]) for loop in merge_axes(reversed(axes))]
    return [_RowLoop(1, (0,) * 6)] * (2 - len(loops)) + loops


@inline
def moved(at: Offsets, loop: Pointer, times: int) -> Offsets:
    return (
        at[0] + loop[1] * times, at[1] + loop[2] * times, at[2] + loop[3] * times,
        at[3] + loop[4] * times, at[4] + loop[5] * times, at[5] + loop[6] * times,
    )  # fmt: skip


@inline
def innermost(loops: Pointer, depth: int) -> Pointer:
    return loops + (depth - 1) * _FIELDS


@inline
def locate_row(loops: Pointer, depth: int, row: int) -> tuple[Offsets, int]:
    """A row's offsets, and how many rows the innermost loop has left, this one included."""
    size, zero = innermost(loops, depth)[0], row - row
    left, at = size - row % size, (zero, zero, zero, zero, zero, zero)
    for level in range(depth - 1, -1, -1):
        loop = loops + level * _FIELDS
        at = moved(at, loop, row % loop[0])
        row //= loop[0]
    return at, left
