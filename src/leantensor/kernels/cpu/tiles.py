"""Visit two arrays of one shape and any strides together, in tiles that suit the cache."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.arrays.layout import merge_axes
from leantensor.kernels.cpu.base.memory import Pointer
from leantensor.kernels.cpu.base.registry import inline

_TILE_ELEMENTS = 16384
_SHORT_ROW = 8
# When one array is read across its rows: few enough of them that they stay in the first-level
# cache, even if a power-of-two stride maps them all to one set.
_CROSSED_ROWS, _CROSSED_COLUMNS = 512, 16
_FIELDS = 5


class _TileAxis(NamedTuple):
    size: int
    tile: int
    first_step: int  # bytes
    second_step: int  # bytes
    index_step: int  # positions in C order


class Tiling(NamedTuple):
    axes: Array  # one `_TileAxis` a row; a tile spans the last two
    tiles: int


@lru_cache(maxsize=512)
def plan_tiles(shape: tuple[int, ...], first: tuple[int, ...], second: tuple[int, ...]) -> Tiling:
    """Plan from a non-empty shape and the two arrays' strides."""
    positions = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    loops = merge_axes(zip(shape, first, second, positions, strict=True))
    axes = [_TileAxis(size, 1, *steps) for size, *steps in loops]
    # Nearest neighbours in memory last. A broadcast axis says nothing about that.
    axes.sort(key=lambda axis: abs(axis.first_step or axis.second_step), reverse=True)
    axes = [_TileAxis(1, 1, 0, 0, 0)] * (2 - len(axes)) + axes
    columns = axes.pop()
    nearest = min(axes, key=lambda axis: abs(axis.second_step) or math.inf)
    crossed = 0 < abs(nearest.second_step) < abs(columns.second_step)
    rows = axes.pop(axes.index(nearest) if crossed else -1)
    if columns.size < min(_SHORT_ROW, rows.size):
        rows, columns = columns, rows
        height, width = rows.size, _TILE_ELEMENTS // 32
    elif crossed and rows.size >= _SHORT_ROW:
        height, width = _CROSSED_ROWS, _CROSSED_COLUMNS
    else:
        width = min(columns.size, _TILE_ELEMENTS // 32 if crossed else _TILE_ELEMENTS)
        height = _TILE_ELEMENTS // width
    axes += [rows._replace(tile=height), columns._replace(tile=width)]
    return Tiling(np.array(axes, INT64), math.prod(-(-axis.size // axis.tile) for axis in axes))


@inline
def task_range(task: int, tasks: int, total: int) -> range:
    """A task's even share of `range(total)`."""
    share, extra = total // tasks, total % tasks
    return range(task * share + min(task, extra), (task + 1) * share + min(task + 1, extra))


@inline
def axis_steps(axes: Pointer, axis: int) -> tuple[int, int, int]:
    """How the two byte offsets and the C-order position move along an axis."""
    record = axes + axis * _FIELDS
    return record[2], record[3], record[4]


@inline
def locate_tile(axes: Pointer, rank: int, tile: int) -> tuple[int, int, int, int, int]:
    """A tile's two byte offsets, its C-order position, and its numbers of rows and columns."""
    first = second = index = rows = columns = 0
    for axis in range(rank - 1, -1, -1):
        size, extent = axes[axis * _FIELDS], axes[axis * _FIELDS + 1]
        count = (size + extent - 1) // extent
        start = tile % count * extent
        tile //= count
        first_step, second_step, index_step = axis_steps(axes, axis)
        first += start * first_step
        second += start * second_step
        index += start * index_step
        if axis == rank - 1:
            columns = min(extent, size - start)
        elif axis == rank - 2:
            rows = min(extent, size - start)
    return first, second, index, rows, columns
