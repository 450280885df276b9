"""Softmax along the last axis, in one pass over memory and on all threads."""

import math

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, itemsize, read, write
from leantensor.kernels.cpu.base.registry import primitive
from leantensor.kernels.cpu.base.vectors import (
    Vector,
    convert_like,
    first_lanes,
    float64s,
    full_like,
    lane_max,
    lane_sum,
    maximum,
    where,
)
from leantensor.kernels.cpu.exponential import exp_of_non_positive
from leantensor.kernels.cpu.tiles import task_range

_LANES = 8


def row_softmax(x: Array, work: DType) -> Array:
    """Of a non-empty float32 or float64 array, computed and returned in `work`."""
    x = np.require(x, requirements=("C", "A"))
    result, rows = np.empty(x.shape, work), x.size // x.shape[-1]
    tasks = count_tasks(4 * result.nbytes, rows)
    _softmax(tasks, tasks, x, result, np.zeros(_LANES, work), rows, x.shape[-1], _LANES)
    return result


@primitive
def _exp(x: Vector) -> Vector:
    return exp_of_non_positive(x)


@kernel
def _softmax(
    task: int, tasks: int, x: Pointer, result: Pointer, zeros: Pointer, rows: int, width: int,
    LANES: int,
) -> None:  # fmt: skip
    step, wide_step = itemsize(x), itemsize(result)
    zero = read(zeros, wide_step, LANES, LANES)
    for row in task_range(task, tasks, rows):
        source, target = x + row * width, result + row * width
        peaks, sums = full_like(zero, -math.inf), float64s(0.0, LANES)
        for start in range(0, width, LANES):
            values = convert_like(read(source + start, step, width - start, LANES), zero)
            peaks = maximum(where(first_lanes(width - start, LANES), values, -math.inf), peaks)
        peak = lane_max(peaks)
        for start in range(0, width, LANES):
            left = width - start
            terms = _exp(convert_like(read(source + start, step, left, LANES), zero) - peak)
            sums = sums + convert_like(where(first_lanes(left, LANES), terms, 0.0), sums)
            write(target + start, wide_step, left, terms, LANES)
        share = full_like(zero, 1 / lane_sum(sums))
        for start in range(0, width, LANES):
            terms = read(target + start, wide_step, width - start, LANES)
            write(target + start, wide_step, width - start, terms * share, LANES)
