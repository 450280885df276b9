"""What a backend provides, and the handling that all backends share."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol

from leantensor.graph.errors import (
    BackendError,
    LimitError,
    MissingBackendError,
    UnsupportedError,
    list_names,
    one_line,
)
from leantensor.graph.pieces import require_inputs
from leantensor.graph.serializing import with_outputs
from leantensor.graph.structure import Graph, TensorSpec, Value

Purpose = Literal["serving", "once", "racing"]


class Program(Protocol):
    """A graph as one runtime has compiled it."""

    @property
    def input_names(self) -> Collection[str]:
        """What can be fed. A runtime may have dropped unused inputs or frozen optional ones."""

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """All outputs of the graph, sharing no memory with feeds, weights or other runs."""


class Backend(ABC):
    """A runtime with its options. Get one from `resolve_backend`."""

    # The keys of a spec, each with its values: a choice, any positive `int`, or any `str`.
    option_values: ClassVar[Mapping[str, tuple[str, ...] | type[int] | type[str]]] = {}
    # Whether it hands each tensor to the current `Scope`. If not, a dump needs them as outputs.
    records_itself: ClassVar[bool] = False

    def __init__(self, name: str, options: Mapping[str, str]) -> None:
        self.name = name
        self.options = options
        self.ignored: dict[str, str] = {}  # options that compiling overrode, with the value used

    @property
    def spec(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name

    @property
    @abstractmethod
    def version(self) -> str: ...

    def prepare(
        self, graph: Graph, outputs: Sequence[str] | None = None, *, purpose: Purpose = "serving"
    ) -> "Session":
        """Compile `graph` to compute `outputs`, which may name any of its tensors.

        A session for "once" keeps no arena and no spinning threads. One for "racing" is set up so
        that a race between its threads shows often.
        """
        return Session(self, graph, graph.select_outputs(outputs), purpose)

    @abstractmethod
    def compile(self, graph: Graph, purpose: Purpose) -> Program: ...

    def narrow(self, graph: Graph, outputs: Sequence[str]) -> Graph:
        """The graph to compile. Any edit can change a runtime's fusions, so avoid one."""
        return graph if set(outputs) <= set(graph.output_names) else with_outputs(graph, outputs)

    def exposable(self, wanted: Sequence[TensorSpec], boundary: Sequence[TensorSpec]) -> list[str]:
        """Those of `wanted` that can be made outputs, beside the inputs and outputs `boundary`."""
        return [spec.name for spec in wanted if spec.is_numeric_tensor]

    def explain(self, error: Exception) -> str:
        """The part of a runtime's error that a user can act on."""
        return one_line(error)

    def lacks(self, error: Exception) -> bool:
        """Whether an error says that the runtime lacks a feature, not that something is wrong."""
        return isinstance(error, NotImplementedError)

    def advice(self, format_name: str) -> str | None:
        """How to stop the runtime from computing in this narrower format."""
        return None

    @property
    def kernels(self) -> Hashable:
        chosen = {k: v for k, v in self.options.items() if k not in ("optimize", "threads")}
        return self.name, frozenset(chosen.items())


class Session:
    """A prepared graph. Several threads may run it at once."""

    def __init__(
        self, backend: Backend, graph: Graph, outputs: tuple[str, ...], purpose: Purpose
    ) -> None:
        self._backend = backend
        self._graph = backend.narrow(graph, outputs)
        self._outputs = outputs
        self._purpose = purpose
        self._program = self._compile(self._graph)
        self._optional = frozenset(spec.name for spec in self._graph.optional_inputs)
        self._programs_by_overrides: dict[frozenset[str], Program] = {}

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """The requested outputs, in order. Feeds that the graph has no input for are ignored."""
        missing = [spec.name for spec in self._graph.inputs if spec.name not in feeds]
        if missing:
            raise ValueError(f"missing input {list_names(missing)}")
        program = self._program_for(feeds)
        accepted = program.input_names
        try:
            results = program.run({name: feeds[name] for name in feeds if name in accepted})
            return {name: results[name] for name in self._outputs}
        except (BackendError, LimitError):
            raise
        except Exception as error:  # Runtimes' exception types share no narrower base.
            raise self._failure("run", error) from error

    def _program_for(self, feeds: Mapping[str, Value]) -> Program:
        overrides = self._optional.intersection(feeds)
        if not overrides or all(name in self._program.input_names for name in overrides):
            return self._program
        # The runtime has frozen these defaults, and would silently ignore the caller's values.
        if overrides not in self._programs_by_overrides:
            variant = require_inputs(self._graph, overrides)
            self._programs_by_overrides[overrides] = self._compile(variant)
        return self._programs_by_overrides[overrides]

    def _compile(self, graph: Graph) -> Program:
        try:
            return self._backend.compile(graph, self._purpose)
        except (BackendError, LimitError):
            raise
        except Exception as error:
            raise self._failure("load", error) from error

    def _failure(self, action: str, error: Exception) -> BackendError:
        kind = UnsupportedError if self._backend.lacks(error) else BackendError
        return kind(
            f"{self._backend.spec} cannot {action} the graph: {self._backend.explain(error)}"
        )


def import_runtime(package: str) -> Any:
    """Import an optional runtime, with its telemetry off unless the user has said otherwise."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    try:
        return importlib.import_module(package)
    except ImportError as error:
        problem = "is not installed" if error.name == package else f"is broken ({one_line(error)})"
        raise MissingBackendError(
            f"{package} {problem}; install it with: pip install 'leantensor[{package}]'"
        ) from error
