"""The error function, which NumPy lacks. Imported on first use, because it brings in Numba."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from leantensor.graph.operators.dtypes import Array


def _compiled(function: Callable[..., None]) -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # There is no folder that the cache can be written to.
        return numba.njit(nogil=True)(function)


@_compiled
def _erf_in_place(values: Array) -> None:
    for index in range(values.size):
        values[index] = math.erf(values[index])


@_compiled
def _gelu_in_place(values: Array) -> None:
    for index in range(values.size):
        x = np.float64(values[index])
        # 1 + erf would cancel to nothing for negative x.
        values[index] = 0.5 * x * math.erfc(-x * math.sqrt(0.5))


def _apply(kernel: Callable[[Array], None], x: Array) -> Array:
    # Working on the copy means one compiled version whatever the input's layout.
    result = np.array(x, dtype=np.result_type(x, np.float32), order="C")
    kernel(result.reshape(-1))
    return result


def erf(x: Array) -> Array:
    return _apply(_erf_in_place, x)


def gelu(x: Array) -> Array:
    return _apply(_gelu_in_place, x)
