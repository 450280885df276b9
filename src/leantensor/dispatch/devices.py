"""Which kernels serve a tensor: ours for the CPU, ours in Triton, or plain torch operations."""

import importlib
import importlib.util
import warnings
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np

Route: TypeAlias = Literal["cpu", "gpu", "portable"]

# Tests set this to "gpu" or "portable", to send CPU tensors down a device's path.
_cpu_route: Route = "cpu"


def cpu_route() -> Route:
    return _cpu_route


def route_of(array: Any) -> Route:
    """The one choice of kernels, for an ndarray or a tensor."""
    if isinstance(array, (np.ndarray, np.generic)):
        return "cpu"
    if array.is_cpu:
        return _cpu_route
    runs_triton = array.is_cuda and _has_triton() and _triton_runs_on(array.device)
    return "gpu" if runs_triton else "portable"


def on_host(tensor: Any) -> bool:
    """Whether its route is "cpu", without trying Triton."""
    return bool(tensor.is_cpu) and _cpu_route == "cpu"


def kernels_for(tensor: Any, name: str) -> Any:
    """The module `kernels.gpu.<name>` if Triton can serve the tensor, else its portable twin."""
    package = "gpu" if route_of(tensor) == "gpu" else "portable"
    return importlib.import_module(f"leantensor.kernels.{package}.{name}")


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@cache
def _triton_runs_on(device: Any) -> bool:
    """Tried before any real kernel, so that a failure leaves nothing half written."""
    try:
        importlib.import_module("leantensor.kernels.gpu.probe").try_triton(device)
    except Exception as error:  # its import, its compilers and its driver each have their own
        warnings.warn(
            f"Triton cannot run on {device} ({error}); plain torch operations serve instead",
            stacklevel=2,
        )
        return False
    return True
