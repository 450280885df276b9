"""A Python function as a backend."""

import tempfile
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from leantensor.backends.interface import Backend, Program, Purpose
from leantensor.graph.errors import list_names, one_line
from leantensor.graph.serializing import to_bytes
from leantensor.graph.structure import Graph, Value, copy_value

BackendFunction: TypeAlias = Callable[[Path, dict[str, Any]], Mapping[str, Any]]


class FunctionBackend(Backend):
    def __init__(self, function: BackendFunction) -> None:
        super().__init__(getattr(function, "__name__", type(function).__name__), {})
        self._function = function

    @property
    def version(self) -> str:
        return ""

    @property
    def kernels(self) -> Hashable:
        return id(self._function)

    def compile(self, graph: Graph, purpose: Purpose) -> Program:
        return _FunctionProgram(self._function, graph)

    def explain(self, error: Exception) -> str:
        if isinstance(error, _BadResultError) or not str(error):
            return one_line(error)
        return one_line(f"{type(error).__name__}: {error}")


class _BadResultError(Exception):
    pass


class _FunctionProgram:
    def __init__(self, function: BackendFunction, graph: Graph) -> None:
        self.input_names = {spec.name for spec in graph.inputs + graph.optional_inputs}
        self._function = function
        self._graph = graph

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        with tempfile.TemporaryDirectory(prefix="leantensor-") as folder:
            path = Path(folder, "model.onnx")
            path.write_bytes(to_bytes(self._graph))
            results = self._function(path, {name: copy_value(x) for name, x in feeds.items()})
        if not isinstance(results, Mapping):
            kind = type(results).__name__
            raise _BadResultError(f"it returned {kind}, not a dict of arrays by output name")
        names = self._graph.output_names
        if missing := [name for name in names if name not in results]:
            raise _BadResultError(f"it returned no output {list_names(missing)}")
        return {name: _as_value(name, results[name]) for name in names}


def _as_value(name: str, value: object) -> Value:
    """A copy, since the function may use its buffers again."""
    if isinstance(value, list):
        return [_as_value(name, item) for item in value]
    if value is None or isinstance(value, dict):  # an empty optional, or a map
        return value
    if not hasattr(value, "__array__"):
        raise _BadResultError(f"its output {name!r} is {type(value).__name__}, not an array")
    return np.asarray(value).copy()
