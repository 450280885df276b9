"""The protocol through which leantensor runs any runtime. `docs/backends.md` has an example."""

from importlib import import_module
from typing import TYPE_CHECKING

from leantensor.backends.model import Model
from leantensor.backends.protocol import Backend
from leantensor.graph.errors import BackendCrashError, BackendError, UnsupportedError

__all__ = ["Backend", "BackendCrashError", "BackendError", "Model", "UnsupportedError"]

if TYPE_CHECKING:
    from leantensor.backends.resolving import is_installed as is_installed
    from leantensor.backends.resolving import resolve_backend as resolve_backend
    from leantensor.graph.errors import MissingBackendError as MissingBackendError
else:

    def __getattr__(name: str) -> object:
        """Private names, on first use: they need onnx, which a worker must do without."""
        if name == "MissingBackendError":
            return getattr(import_module("leantensor.graph.errors"), name)
        if name in ("is_installed", "resolve_backend"):
            return getattr(import_module(f"{__name__}.resolving"), name)
        raise AttributeError(name)
