"""The one place that asks which framework an array belongs to."""

from typing import Any

import numpy as np

from leantensor.arrays.tensors import is_tensor
from leantensor.dispatch.declaration import Declaration
from leantensor.dispatch.front_end import FrontEnd
from leantensor.dispatch.standard import Standard

NUMPY = FrontEnd()
_registered: list[FrontEnd] = []


def register(front_end: FrontEnd) -> None:
    _registered.append(front_end)


def front_end_of(value: object) -> FrontEnd:
    if is_tensor(value):
        return _torch_front_end()
    if type(value) is not np.ndarray:
        for front_end in _registered:
            if front_end.owns(value):
                return front_end
    return NUMPY


def _torch_front_end() -> FrontEnd:
    import leantensor.dispatch.torch_front_end as module  # it imports torch

    return module.TORCH


def as_array(value: Any, name: str) -> Any:
    """The argument that decides a call's framework, as one of its arrays."""
    return front_end_of(value).adopt(value, name)


def as_kind_of(model: Any, value: Any, name: str) -> Any:
    """Another argument, in `model`'s framework and on its device."""
    return front_end_of(model).convert(value, name, model)


def standard_for(array: Any) -> Standard:
    return front_end_of(array).standard


class Operation(Declaration):
    """A declaration that can be called: its first argument chooses the front end."""

    def __call__(self, *arguments: Any) -> Any:
        return front_end_of(arguments[0]).run(self, arguments)
