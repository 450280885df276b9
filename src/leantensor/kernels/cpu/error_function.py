"""The error function, which NumPy lacks, on all threads."""

import functools
import math
from collections.abc import Iterable

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array, DType
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, itemsize, read, write
from leantensor.kernels.cpu.base.registry import primitive
from leantensor.kernels.cpu.base.vectors import (
    Vector,
    any_lane,
    convert_like,
    float64s,
    full_like,
    multiply_add,
    where,
)
from leantensor.kernels.cpu.exponential import exp_of_non_positive
from leantensor.kernels.cpu.tiles import task_range

_LANES = 32  # several registers, so that the steps of a polynomial overlap
_COST_IN_BYTES = 128  # a call of the C library takes as long as reading this much
_SERIES_TERMS, _TAIL_DEGREE = 18, 18
_SATURATES = 6.0  # from here on erf rounds to 1


def erf(x: Array, work: DType = FLOAT32) -> Array:
    """Within 3 ulps of a float64, and returned in `work` or in a wider type of `x`."""
    x = np.require(x, np.result_type(x, FLOAT32), ("C", "A"))
    result = np.empty(x.shape, np.result_type(x, work))
    tasks = count_tasks(4 * result.nbytes)
    _erf(tasks, tasks, x, result, x.size, _LANES)
    return result


def gelu(x: Array) -> Array:
    result = np.array(x, dtype=np.result_type(x, np.float32), order="C")
    tasks = count_tasks(result.size * _COST_IN_BYTES)
    _gelu(tasks, tasks, result, result.size)
    return result


def _polynomial(x: Vector, rising: Iterable[float]) -> Vector:
    *lower, highest = map(float, rising)
    return functools.reduce(
        lambda value, term: multiply_add(value, x, term), reversed(lower), full_like(x, highest)
    )


@primitive
def _below_one(x: Vector) -> Vector:
    terms = ((-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(_SERIES_TERMS))
    return x * _polynomial(x * x, (2 / math.sqrt(math.pi) * term for term in terms))


@primitive
def _from_one(size: Vector) -> Vector:
    """erfc(a) exp(a²) is so smooth in t = (9a - 19) / (5a + 5) that a short polynomial fits it."""
    places = np.cos(np.pi * (np.arange(200) + 0.5) / 200)  # t is -1 at a = 1, and 1 at a = 6
    scaled = [math.erfc(a) * math.exp(a * a) for a in (19 + 5 * places) / (9 - 5 * places)]
    fit = np.polynomial.Chebyshev.fit(places, scaled, _TAIL_DEGREE, domain=(-1, 1))
    a = where(size > _SATURATES, _SATURATES, size)
    t = multiply_add(a, 9.0, -19.0) / multiply_add(a, 5.0, 5.0)
    tail = _polynomial(t, np.polynomial.chebyshev.cheb2poly(fit.coef))
    return multiply_add(tail * -1.0, exp_of_non_positive(a * a * -1.0), 1.0)


@kernel
def _erf(task: int, tasks: int, x: Pointer, result: Pointer, count: int, LANES: int) -> None:
    share = task_range(task, tasks, count)
    for start in range(share.start, share.stop, LANES):
        left = share.stop - start
        values = convert_like(read(x + start, itemsize(x), left, LANES), float64s(0.0, LANES))
        found, is_far = _below_one(values), abs(values) >= 1.0
        if any_lane(is_far):
            far = _from_one(abs(values))
            found = where(is_far, where(values < 0.0, far * -1.0, far), found)
        write(result + start, itemsize(result), left, found, LANES)


@kernel
def _gelu(task: int, tasks: int, values: Pointer, count: int) -> None:
    for position in task_range(task, tasks, count):
        x = np.float64(values[position])
        values[position] = 0.5 * x * math.erfc(-x * math.sqrt(0.5))  # 1 + erf would cancel
