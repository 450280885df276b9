"""Add single numbers to their segments, in whatever order they come."""

from functools import lru_cache

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, INT64, Array, DType
from leantensor.arrays.views import address_of
from leantensor.kernels.cpu.base.launch import Prepared, count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, advance, load, prefetch, read
from leantensor.kernels.cpu.base.registry import primitive
from leantensor.kernels.cpu.base.vectors import (
    Scalar,
    Vector,
    any_lane,
    convert,
    lane,
    lane_sum,
    rarely,
)
from leantensor.kernels.cpu.segment import outside, row_at, weight_at
from leantensor.kernels.cpu.tiles import task_range

MOST_TOTALS_AN_ID = 16  # callers keep to it, so that scratch follows the ids and not the result
_MOST_TASKS = 8
_AHEAD = 32
_LANES = 8
_CACHED_TOTALS = 2**15


def scatter_sum(
    out: Array, values: Array, indices: Array | None, ids: Array, weights: Array | None
) -> bool:
    """`out[s]` = the sum of `values[indices[i]]` wherever `ids[i]` is `s`; False on a bad input.

    All are 1-D, and all but the floats `values` contiguous.
    """
    arrays = (out, values, indices, ids, weights)
    _, launch = prepare_scatter(*(None if x is None else x.dtype for x in arrays))
    addresses = (0 if x is None else address_of(x) for x in arrays)
    return bool(launch(*addresses, len(out), len(values), len(ids), values.strides[0]))


@lru_cache(maxsize=64)
def prepare_scatter(*dtypes: DType | None) -> Prepared:
    """`scatter_sum` for callers in a hurry."""
    variant = _scatter.variant((int, FLOAT64, int, *dtypes, *[int] * 4))

    def launch(*words: int) -> bool:
        segments, count, tasks = words[5], words[7], 1
        if count >= 4 * segments and count > _CACHED_TOTALS:
            most = count_tasks(16 * count, min(_MOST_TASKS, count // segments // 2))
            tasks = 1 << most.bit_length() - 1  # as many for each thread
        room = segments + 8  # so that two tasks share no cache line
        totals = np.empty(tasks * room)
        totals[-1] = 0
        variant.launch(tasks, tasks, totals_at := address_of(totals), room, *words)
        if tasks > 1 and not totals[-1]:
            merge, mergers = (
                _merge.variant((int, dtypes[0], FLOAT64, int, int, int)),
                count_tasks(totals.nbytes),
            )
            merge.launch(mergers, mergers, words[0], totals_at, room, segments, tasks)
        return not totals[-1]

    return Prepared(variant, launch)


@kernel
def _scatter(
    task: int, tasks: int, totals: Pointer, room: int, out: Pointer, values: Pointer,
    indices: Pointer | None, ids: Pointer, weights: Pointer | None,
    segments: int, rows: int, count: int, step: int,
) -> None:  # fmt: skip
    """Each task has float64 totals of its own. The last of all is set on a bad input."""
    own, share = totals + task * room, task_range(task, tasks, count)
    for segment in range(segments):
        own[segment] = 0.0
    position = share.start
    while indices is None and weights is None and position + _LANES <= share.stop:
        if segments > _CACHED_TOTALS:
            _prefetch_totals(own, ids + min(position + _AHEAD, count - _LANES))
        found, numbers = _ids_at(ids + position), advance(values, position * step)
        if rarely(_any_outside(found, segments)):
            break
        if any_lane(found != ids[position]):
            _add_each(own, found, numbers, step)
        else:  # with sorted ids, each addition would wait for the one before
            own[lane(found, 0)] += _sum_of_lanes(numbers, step)
        position += _LANES
    for entry in range(position, share.stop):
        segment, row = ids[entry], row_at(indices, entry)
        if rarely(outside(segment, segments) | outside(row, rows)):
            totals[tasks * room - 1] = 1.0
            return
        coming = min(entry + _AHEAD, count - 1)
        prefetch(own + ids[coming])
        prefetch(advance(values, row_at(indices, coming) * step))
        own[segment] += np.float64(advance(values, row * step)[0]) * weight_at(weights, entry)
    for segment in range(segments if tasks == 1 else 0):
        out[segment] = own[segment]


@primitive
def _ids_at(ids: Pointer) -> Vector:
    return convert(load(ids, _LANES), INT64)


@primitive
def _any_outside(ids: Vector, segments: Scalar) -> Scalar:
    return any_lane((ids | (segments - 1 - ids)) < 0)


@primitive
def _prefetch_totals(totals: Pointer, ids: Pointer) -> None:
    for position in range(_LANES):
        prefetch(totals + ids[position])


@primitive
def _add_each(totals: Pointer, ids: Vector, values: Pointer, step: Scalar) -> None:
    for position in range(_LANES):
        total = totals + lane(ids, position)
        total[0] = total[0] + convert(advance(values, step * position)[0], FLOAT64)


@primitive
def _sum_of_lanes(values: Pointer, step: Scalar) -> Scalar:
    return lane_sum(convert(read(values, step, _LANES, _LANES), FLOAT64))


@kernel
def _merge(
    task: int, tasks: int, out: Pointer, totals: Pointer, room: int, segments: int, copies: int
) -> None:
    for segment in task_range(task, tasks, segments):
        total = totals[segment]
        for copy in range(1, copies):
            total += totals[copy * room + segment]
        out[segment] = total
