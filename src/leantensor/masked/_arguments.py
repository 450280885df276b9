"""Checks that need no values, so that they also run while a framework traces."""

from typing import Any

from leantensor.arrays.checks import FLOATS, INTEGERS, as_integer
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.front_ends import as_array, as_kind_of, standard_for

NUMBERS = (*FLOATS, *INTEGERS, "bool")


def as_data(value: Any, name: str, allowed: tuple[str, ...] = FLOATS) -> Any:
    array = as_array(value, name)
    if dtype_name(array) not in allowed:
        raise TypeError(f"{name} has dtype {dtype_name(array)}; allowed are {', '.join(allowed)}")
    return array


def as_broadcasting(value: Any, name: str, x: Any, *, or_scalar: bool = False) -> Any:
    """A mask or weights of `x`'s rank. Guessing the missing axes could mask the wrong one."""
    array = as_data(as_kind_of(x, value, name), name, NUMBERS)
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
    return standard_for(value).constant(value)


def as_axes(axis: Any, ndim: int) -> list[int]:
    if axis is None:
        return list(range(ndim))
    given = [as_integer("axis", x) for x in (axis if isinstance(axis, tuple | list) else [axis])]
    axes = [x % ndim for x in given if -ndim <= x < ndim]
    if len(set(axes)) != len(given):
        raise ValueError(f"axis is {axis}; it must name distinct axes in [{-ndim}, {ndim})")
    return sorted(axes)
