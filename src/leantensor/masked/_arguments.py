"""Checks that need no values, so that they also run while a framework traces."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.checks import FLOATS, INTEGERS, as_integer
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.front_ends import as_array, as_kind_of, standard_for, unwrapped

NUMBERS = (*FLOATS, *INTEGERS, "bool")
# From here on a finite number rounds to infinity.
_OVERFLOWS = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119, "float32": 2.0**128 - 2.0**103}


def as_data(
    value: Any, name: str, allowed: tuple[str, ...] = FLOATS, *, beside: Sequence[Any] = ()
) -> Any:
    """The leading argument. `beside` are the call's other arrays."""
    return of_dtype(as_array(value, name, *beside), name, allowed)


def of_dtype(array: Any, name: str, allowed: tuple[str, ...] = FLOATS) -> Any:
    if dtype_name(array) not in allowed:
        raise TypeError(f"{name} has dtype {dtype_name(array)}; allowed are {', '.join(allowed)}")
    return array


def as_broadcasting(value: Any, name: str, x: Any, *, or_scalar: bool = False) -> Any:
    """A mask or weights of `x`'s rank. Guessing the missing axes could mask the wrong one."""
    array = of_dtype(as_kind_of(x, value, name), name, NUMBERS)
    if or_scalar and array.ndim == 0:
        return array.reshape((1,) * x.ndim)
    if array.ndim == x.ndim and all(a in (1, b) for a, b in zip(array.shape, x.shape, strict=True)):
        return array
    problem = f"{name} has shape {tuple(array.shape)} and the data {tuple(x.shape)}; it must have"
    if array.ndim >= x.ndim:
        raise ValueError(f"{problem} the same rank and broadcast to that shape")
    fix = f"{name}[...{', None' * (x.ndim - array.ndim)}]"
    raise ValueError(f"{problem} the same rank, so add the axes that it lacks, as in {fix}")


def as_mask(mask: Any, x: Any) -> Any:
    """None keeps everything."""
    if mask is None:
        return as_broadcasting(True, "mask", x, or_scalar=True)
    return as_broadcasting(without_gradient(mask), "mask", x)


def without_gradient(value: Any) -> Any:
    array = unwrapped(value)
    return standard_for(array).constant(array)


def as_axes(axis: Any, ndim: int) -> list[int]:
    if axis is None:
        return list(range(ndim))
    given = [as_integer("axis", x) for x in (axis if isinstance(axis, (tuple, list)) else [axis])]
    axes = [x % ndim for x in given if -ndim <= x < ndim]
    if len(set(axes)) != len(given):
        raise ValueError(f"axis is {axis}; it must name distinct axes in [{-ndim}, {ndim})")
    return sorted(axes)


def as_fill(fill: Any, dtype: str) -> float:
    number = fill.item() if isinstance(fill, np.generic) else fill
    if not isinstance(number, numbers.Real):
        raise TypeError(f"fill is {fill!r}; it must be a number")
    value: Any = number
    if dtype in FLOATS:
        fits = not _OVERFLOWS.get(dtype, float("inf")) <= abs(value) < float("inf")
    else:
        bits, signed = (
            (int(dtype.partition("int")[2]), dtype[0] == "i") if dtype != "bool" else (1, False)
        )
        lowest = -(2 ** (bits - 1)) if signed else 0
        fits = lowest <= value < lowest + 2**bits and value == int(value)
    if not fits:
        raise ValueError(f"fill is {fill!r}, which x's dtype {dtype} cannot hold")
    return float(value) if dtype in FLOATS else int(value)
