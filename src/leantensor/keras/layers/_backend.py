"""The library, as it serves Keras's backend."""

import importlib
from typing import Any

from leantensor.dispatch.front_ends import ForJax
from leantensor.keras._sparsity import IS_JAX

if not IS_JAX:  # now, so that `torch.compile` does not meet the import
    importlib.import_module("leantensor.dispatch.torch_front_end")


def leading(array: Any) -> Any:
    """As a call's leading argument: the result is then the backend's kind of array."""
    return ForJax(array) if IS_JAX else array
