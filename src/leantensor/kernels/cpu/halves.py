"""Convert to and from float16, which NumPy does one element at a time."""

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, DType
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, itemsize, read, write
from leantensor.kernels.cpu.base.registry import primitive
from leantensor.kernels.cpu.base.vectors import Vector, convert, reinterpret, where
from leantensor.kernels.cpu.tiles import task_range

_LANES = 8
_UINT32 = np.dtype(np.uint32)


def converted(values: Array, dtype: DType) -> Array:
    """Between float16 and float32 or float64, rounding once."""
    if values.flags.f_contiguous and not values.flags.c_contiguous:
        return converted(values.T, dtype).T
    values = np.require(values, requirements=("C", "A"))
    result = np.empty(values.shape, dtype)
    tasks = count_tasks(values.nbytes + result.nbytes)
    _convert(tasks, tasks, values, result, values.size, _LANES)
    return result


@primitive
def _rounded_to_odd(x: Vector) -> Vector:
    """In float32, with a last bit that tells whether anything was lost."""
    if x.dtype != FLOAT64:
        return x
    nearest = convert(x, FLOAT32)
    back, bits = convert(nearest, FLOAT64), reinterpret(nearest, _UINT32)
    bits = where(abs(back) > abs(x), bits - 1, bits)
    return reinterpret(where(abs(back - x) > 0.0, bits | 1, bits), FLOAT32)


@kernel
def _convert(
    task: int, tasks: int, values: Pointer, result: Pointer, count: int, LANES: int
) -> None:
    share = task_range(task, tasks, count)
    for start in range(share.start, share.stop, LANES):
        left = share.stop - start
        x = _rounded_to_odd(read(values + start, itemsize(values), left, LANES))
        write(result + start, itemsize(result), left, x, LANES)
