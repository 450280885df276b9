"""The one place that asks which framework an array belongs to."""

import sys
from typing import Any

import numpy as np

from leantensor.arrays.tensors import is_tensor
from leantensor.dispatch.declaration import Declaration
from leantensor.dispatch.front_end import FrontEnd
from leantensor.dispatch.standard import Standard

NUMPY = FrontEnd()
_PLAIN = (type(None), np.ndarray, int, float, list, tuple)
_registered: list[FrontEnd] = []


def register(front_end: FrontEnd) -> None:
    _registered.append(front_end)


def front_end_of(value: object) -> FrontEnd:
    if is_tensor(value):
        return _torch_front_end()
    if type(value) is not np.ndarray:
        if _is_instance(value, "jax", "Array"):
            return _jax_front_end()
        for front_end in _registered:
            if front_end.owns(value):
                return front_end
    return NUMPY


def _torch_front_end() -> FrontEnd:
    import leantensor.dispatch.torch_front_end as module  # it imports torch

    return module.TORCH


def _jax_front_end() -> FrontEnd:
    import leantensor.dispatch.jax_front_end as module

    return module.JAX


def _is_instance(value: object, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, there is no instance."""
    if isinstance(value, _PLAIN) or is_tensor(value):  # `torch.compile` need not look further
        return False
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_variable(value: object) -> bool:
    return _is_instance(value, "keras", "Variable")


def unwrapped(value: Any) -> Any:
    """A Keras variable's array, which carries its gradient. Anything else as it is."""
    return value.value if is_variable(value) else value


def is_traced(value: object) -> bool:
    return _is_instance(value, "jax.core", "Tracer")


class ForJax:
    """Marks a call's leading argument: even if it is concrete, the result is a JAX array."""

    def __init__(self, value: Any) -> None:
        self.value = value


def as_array(value: Any, name: str, *others: Any) -> Any:
    """The argument that decides a call's framework, as one of its arrays.

    Plain data, which includes concrete JAX arrays, goes to NumPy: unless one of the call's `others`
    is a tracer or a Keras variable, whose gradient NumPy would lose.
    """
    if is_tensor(value):
        return _torch_front_end().adopt(value, name)
    if isinstance(value, ForJax):
        return _jax_front_end().adopt(unwrapped(value.value), name)
    if is_tensor(value := unwrapped(value)):
        return as_array(value, name)
    for other in (value, *others):
        if other is None or type(other) is np.ndarray:
            continue
        if is_traced(array := unwrapped(other)):
            return _jax_front_end().adopt(value, name)
        if array is not other and is_tensor(array):
            return _torch_front_end().convert(value, name, array)
    return (NUMPY if _is_instance(value, "jax", "Array") else front_end_of(value)).adopt(
        value, name
    )


def as_kind_of(model: Any, value: Any, name: str) -> Any:
    """Another argument, in `model`'s framework and on its device."""
    return front_end_of(model).convert(unwrapped(value), name, model)


def standard_for(array: Any) -> Standard:
    return front_end_of(array).standard


class Operation(Declaration):
    """A declaration that can be called: its first argument chooses the front end."""

    def __call__(self, *arguments: Any) -> Any:
        return front_end_of(arguments[0]).run(self, arguments)
