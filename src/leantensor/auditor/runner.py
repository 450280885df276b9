"""The audit's only door to a backend."""

from collections.abc import Mapping, Sequence

from leantensor.graph.backends import Backend
from leantensor.graph.structure import Graph, Value


class Runner:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def run(
        self, graph: Graph, feeds: Mapping[str, Value], outputs: Sequence[str] | None = None
    ) -> dict[str, Value]:
        """Compile and run a graph once. Raises BackendError if the backend cannot."""
        return self.backend.prepare(graph, outputs, throwaway=True).run(feeds)
