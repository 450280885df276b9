"""The audit's only door to a backend."""

from collections.abc import Mapping, Sequence
from typing import Self

from leantensor.graph.backends import Backend
from leantensor.graph.errors import BackendError
from leantensor.graph.structure import Graph, Value


class BackendCrashError(BackendError):
    """The backend killed its process, or hung."""


class Runner:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def with_options(self, **options: str) -> "Runner":
        return Runner(type(self.backend)(self.backend.name, {**self.backend.options, **options}))

    def run(
        self, graph: Graph, feeds: Mapping[str, Value], outputs: Sequence[str] | None = None
    ) -> dict[str, Value]:
        """Compile and run a graph once. Raises BackendError if the backend cannot."""
        return self.backend.prepare(graph, outputs, throwaway=True).run(feeds)
