"""Checks that need no values, so that torch can trace them; and the choice of NumPy or torch."""

from typing import Any

from leantensor.arrays.checks import FLOATS, INTEGERS, as_integer
from leantensor.arrays.views import as_array, as_kind_of, dtype_name, is_tensor
from leantensor.masked import _operations

NUMBERS = (*FLOATS, *INTEGERS, "bool")


def operations_for(*arrays: Any) -> Any:
    """The module with the implementations: `_operations` and `_torch` have the same names."""
    if not is_tensor(arrays[0]):
        return _operations
    from leantensor.dispatch.torch_library import refuse_forward_mode
    from leantensor.masked import _torch

    refuse_forward_mode(*arrays)
    return _torch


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
    return value.detach() if is_tensor(value) else value


def as_axes(axis: Any, ndim: int) -> list[int]:
    if axis is None:
        return list(range(ndim))
    given = [as_integer("axis", x) for x in (axis if isinstance(axis, tuple | list) else [axis])]
    axes = [x % ndim for x in given if -ndim <= x < ndim]
    if len(set(axes)) != len(given):
        raise ValueError(f"axis is {axis}; it must name distinct axes in [{-ndim}, {ndim})")
    return sorted(axes)
