"""Whatever runs a `Graph`: our own executor, or a backend in this process or in a worker."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import ClassVar

from leantensor.backends.model import Purpose
from leantensor.backends.repeats import distinct_results
from leantensor.graph.pieces import require_inputs
from leantensor.graph.protos import with_outputs
from leantensor.graph.structure import Graph
from leantensor.program.errors import list_names
from leantensor.program.values import TensorSpec, Value


class Executable(ABC):
    """A graph as one engine has compiled it."""

    @abstractmethod
    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """All outputs of the graph, sharing no memory with feeds, weights or other runs."""

    def run_repeatedly(
        self, feeds: Mapping[str, Value], watched: Collection[str], seconds: float
    ) -> list[dict[str, Value]]:
        return distinct_results(lambda: self.run(feeds), watched, seconds)


class Engine(ABC):
    """Get one from `resolve_backend`."""

    # Whether it hands each tensor to the current `Scope`. If not, a dump needs them as outputs.
    records_itself: ClassVar[bool] = False
    name: str
    spec: str

    @property
    @abstractmethod
    def version(self) -> str: ...

    @property
    @abstractmethod
    def kernels(self) -> Hashable:
        """Equal for two engines that run a single node with the very same code."""

    @abstractmethod
    def compile(self, graph: Graph, purpose: Purpose) -> Executable: ...

    def prepare(
        self, graph: Graph, outputs: Sequence[str] | None = None, *, purpose: Purpose = "serving"
    ) -> "Session":
        """A session that computes `outputs`, which may name any of the graph's tensors."""
        return Session(self, graph, graph.select_outputs(outputs), purpose)

    def narrow(self, graph: Graph, outputs: Sequence[str]) -> Graph:
        """The graph to compile. Any edit can change a runtime's fusions, so avoid one."""
        return graph if set(outputs) <= set(graph.output_names) else with_outputs(graph, outputs)

    def exposable(self, wanted: Sequence[TensorSpec], boundary: Sequence[TensorSpec]) -> list[str]:
        """Those of `wanted` that can be made outputs, beside the inputs and outputs `boundary`."""
        return [spec.name for spec in wanted if spec.is_numeric_tensor]


class Session:
    """A graph that is compiled when it is first run. Several threads may run it at once."""

    def __init__(
        self, engine: Engine, graph: Graph, outputs: tuple[str, ...], purpose: Purpose
    ) -> None:
        self._engine = engine
        self._graph = engine.narrow(graph, outputs)
        self._outputs = outputs
        self._purpose = purpose
        self._required = [spec.name for spec in self._graph.inputs]
        self._optional = frozenset(spec.name for spec in self._graph.optional_inputs)
        self._programs_by_overrides: dict[frozenset[str], Executable] = {}
        self._lock = threading.Lock()

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """The requested outputs, in order. Feeds that the graph has no input for are ignored."""
        program, taken = self._program_for(feeds)
        return self._select(program.run(taken))

    def run_repeatedly(
        self, feeds: Mapping[str, Value], watched: Collection[str], seconds: float
    ) -> list[dict[str, Value]]:
        """The first result, then those whose `watched` outputs differ from all before them."""
        program, taken = self._program_for(feeds)
        return [self._select(each) for each in program.run_repeatedly(taken, watched, seconds)]

    def _select(self, results: Mapping[str, Value]) -> dict[str, Value]:
        return {name: results[name] for name in self._outputs}

    def _program_for(self, feeds: Mapping[str, Value]) -> tuple[Executable, dict[str, Value]]:
        if missing := [name for name in self._required if name not in feeds]:
            raise ValueError(f"missing input {list_names(missing)}")
        overrides = self._optional.intersection(feeds)
        with self._lock:
            if overrides not in self._programs_by_overrides:
                # A runtime may freeze a default, and would silently ignore the caller's value.
                graph = require_inputs(self._graph, overrides) if overrides else self._graph
                self._programs_by_overrides[overrides] = self._engine.compile(graph, self._purpose)
        taken = {name: feeds[name] for name in (*self._required, *overrides)}
        return self._programs_by_overrides[overrides], taken
