"""Hold a backend to the protocol: check what it returns, and turn what it raises into one line."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from leantensor.graph.wire import NARROW_TYPES, name_of
from leantensor.program.errors import (
    BackendError,
    MissingBackendError,
    UnsupportedError,
    list_names,
    one_line,
)

if TYPE_CHECKING:
    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Backend


def start(
    make: Callable[[Mapping[str, str]], Backend], options: Mapping[str, str], name: str
) -> Backend:
    """Raises MissingBackendError or BackendError if the backend cannot be used here."""
    try:
        return make(options)
    except (BackendError, MissingBackendError):
        raise
    except Exception as error:
        kind = MissingBackendError if isinstance(error, ImportError) else BackendError
        raise kind(f"{name} cannot start: {one_line(error)}") from error


class Loaded:
    """A model that a backend has loaded. Several threads may run it at once."""

    def __init__(self, backend: Backend, spec: str, model: Model) -> None:
        self._backend = backend
        self._spec = spec
        self._model = model  # which keeps its file
        self._lock = threading.Lock()
        try:
            self._run = backend.load(model)
        except (Exception, SystemExit) as error:
            raise self._failure("load", error) from error

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs, which share no memory with the inputs or with anything of the backend's."""
        try:
            if self._backend.is_reentrant:
                return self._checked(self._run(dict(feeds)))
            with self._lock:
                return _copied(self._checked(self._run(_copied(feeds))))
        except (Exception, SystemExit) as error:  # Runtimes' errors share no narrower base.
            raise self._failure("run", error) from error

    def _checked(self, results: object) -> dict[str, Any]:
        if not isinstance(results, Mapping):
            kind = type(results).__name__
            raise BackendError(f"it returned {kind}, not a dict of arrays by output name")
        missing = [name for name in self._model.outputs if name not in results]
        if missing:
            raise BackendError(f"it returned no output {list_names(missing)}")
        return {name: _as_value(name, results[name]) for name in self._model.outputs}

    def _failure(self, action: str, error: Exception | SystemExit) -> BackendError:
        kind, text = BackendError, "it tried to exit"
        if isinstance(error, BackendError):
            kind, text = type(error), str(error)
        elif isinstance(error, Exception):
            kind = UnsupportedError if self._backend.lacks(error) else BackendError
            text = self._backend.explain(error)
        return kind(f"{self._spec} cannot {action} the graph: {one_line(text)}")


def _as_value(name: str, value: object) -> Any:
    if isinstance(value, list):
        return [_as_value(name, item) for item in value]
    if value is None or isinstance(value, dict):  # an empty optional, or a map
        return value
    if not hasattr(value, "__array__"):
        raise BackendError(f"its output {name!r} is {type(value).__name__}, not an array")
    array = np.asarray(value)
    if array.dtype.kind in "OUST":
        if not all(isinstance(item, (str, bytes)) for item in array.flat):
            raise BackendError(f"its output {name!r} holds neither numbers nor strings")
        return array.astype(object)
    if array.dtype.kind not in "biufc" and name_of(array.dtype) not in NARROW_TYPES:
        raise BackendError(f"its output {name!r} is {array.dtype}, which is no type of ONNX")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy() if isinstance(value, np.ndarray) else copy.deepcopy(value)
        for name, value in values.items()
    }
