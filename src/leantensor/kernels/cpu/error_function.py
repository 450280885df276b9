"""The error function, which NumPy lacks, from the C library and on all threads."""

import math

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer
from leantensor.kernels.cpu.tiles import task_range

_COST_IN_BYTES = 128  # a call takes as long as reading this much


def erf(x: Array) -> Array:
    return _apply(x, gelu=False)


def gelu(x: Array) -> Array:
    return _apply(x, gelu=True)


def _apply(x: Array, gelu: bool) -> Array:
    result = np.array(x, dtype=np.result_type(x, np.float32), order="C")
    tasks = count_tasks(result.size * _COST_IN_BYTES)
    _error_function(tasks, tasks, result, result.size, gelu)
    return result


@kernel
def _error_function(task: int, tasks: int, values: Pointer, count: int, GELU: int) -> None:
    for position in task_range(task, tasks, count):
        if GELU:
            x = np.float64(values[position])
            values[position] = 0.5 * x * math.erfc(-x * math.sqrt(0.5))  # 1 + erf would cancel
        else:
            values[position] = math.erf(values[position])
