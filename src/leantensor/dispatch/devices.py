"""Which kernels serve a tensor: ours for the CPU, ours in Triton, or plain torch operations."""

import importlib
import importlib.util
from functools import cache
from typing import Any

# Tests set this to "gpu" or "portable", to send CPU tensors down a device's path.
_cpu_route = "cpu"


def on_host(tensor: Any) -> bool:
    return bool(tensor.is_cpu) and _cpu_route == "cpu"


def uses_triton(tensor: Any) -> bool:
    return _cpu_route == "gpu" if tensor.is_cpu else bool(tensor.is_cuda) and _has_triton()


def kernels_for(tensor: Any, name: str) -> Any:
    """The module `kernels.gpu.<name>` if Triton can serve the tensor, else its portable twin."""
    package = "gpu" if uses_triton(tensor) else "portable"
    return importlib.import_module(f"leantensor.kernels.{package}.{name}")


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
