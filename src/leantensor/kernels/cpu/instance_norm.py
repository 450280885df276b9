"""Normalise each channel in float64, without ever holding one in that type."""

import math

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, itemsize, read, write
from leantensor.kernels.cpu.base.vectors import (
    convert_like,
    first_lanes,
    float64s,
    lane_sum,
    multiply_add,
    where,
)
from leantensor.kernels.cpu.tiles import task_range

_LANES = 32


def instance_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Of a non-empty (sample, channel, ...), with a scale and a bias for each channel."""
    if not scale.shape == bias.shape == x.shape[1:2]:
        raise ValueError(
            f"a scale of {scale.shape} and a bias of {bias.shape} do not fit {x.shape}"
        )
    x, result = np.require(x, requirements=("C", "A")), np.empty(x.shape, x.dtype)
    weights, rows = (np.array(x, FLOAT64) for x in (scale, bias)), len(x) * x.shape[1]
    sizes, tasks = (rows, x.shape[1], x.size // rows), count_tasks(x.nbytes, rows)
    _normalise(tasks, tasks, x, *weights, result, *sizes, float(epsilon), _LANES)
    return result


@kernel
def _normalise(
    task: int, tasks: int, x: Pointer, scale: Pointer, bias: Pointer, result: Pointer, rows: int,
    channels: int, width: int, epsilon: float, LANES: int,
) -> None:  # fmt: skip
    step, zero = itemsize(x), float64s(0.0, LANES)
    for row in task_range(task, tasks, rows):
        source, target, sums, squares = x + row * width, result + row * width, zero, zero
        for at in range(0, width, LANES):
            sums = sums + convert_like(read(source + at, step, width - at, LANES), zero)
        mean = lane_sum(sums) / width
        for at in range(0, width, LANES):
            gaps = convert_like(read(source + at, step, width - at, LANES), zero) - mean
            gaps = where(first_lanes(width - at, LANES), gaps, 0.0)
            squares = multiply_add(gaps, gaps, squares)
        inverse = 1 / math.sqrt(lane_sum(squares) / width + epsilon)
        factor, shift = scale[row % channels], bias[row % channels]
        for at in range(0, width, LANES):
            gaps = convert_like(read(source + at, step, width - at, LANES), zero) - mean
            write(target + at, step, width - at, gaps * inverse * factor + shift, LANES)
