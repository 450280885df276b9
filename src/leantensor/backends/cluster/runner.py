"""A runner whose graphs run on the workers of a cluster."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

from leantensor.backends.cluster.client import Cluster
from leantensor.backends.deadline import Deadline
from leantensor.backends.node_providers import FALLBACK
from leantensor.backends.runner import BackendFunction, Runner
from leantensor.backends.worker.process import BackendHangError
from leantensor.graph.structure import Graph
from leantensor.program.values import Value


class ClusterRunner(Runner):
    def __init__(self, spec: str, cluster: Cluster) -> None:
        super().__init__(spec)
        self.cluster = cluster
        self._providers: dict[str, str] = {}

    @classmethod
    def at(cls, scheduler: object, backend: str | BackendFunction, stack: ExitStack) -> Self:
        if callable(backend):
            raise ValueError("scheduler needs a backend that workers know by name, and no function")
        return cls(backend, stack.enter_context(Cluster(scheduler, backend)))

    def __enter__(self) -> Self:
        self._version, self._kernels = self.cluster.call(_describe, self.spec)
        return self

    @property
    def version(self) -> str:
        return str(self._version)

    @property
    def kernels(self) -> Hashable:
        return self._kernels  # type: ignore[no-any-return]

    @property
    def width(self) -> int:
        return self.cluster.width

    @property
    def providers(self) -> dict[str, str]:
        return dict(self._providers)

    def cancel(self) -> None:
        self.cluster.cancel()

    def notes(self) -> list[str]:
        return [*super().notes(), *self.cluster.notes()]

    def run(
        self, graph: Graph, feeds: Mapping[str, Value], outputs: Sequence[str] | None = None
    ) -> dict[str, Value]:
        return dict(self._far("run", graph, dict(feeds), outputs))

    def serve(self, graph: Graph, feeds: Mapping[str, Value]) -> dict[str, Value]:
        self.cluster.share(graph)
        return dict(self._far("serve", graph, dict(feeds)))

    def run_repeatedly(
        self, graph: Graph, feeds: Mapping[str, Value], watched: Collection[str], seconds: float
    ) -> list[dict[str, Value]]:
        return list(self._far("run_repeatedly", graph, dict(feeds), list(watched), seconds))

    def _like(self, spec: str) -> Runner:
        return ClusterRunner(spec, self.cluster)

    def _far(self, method: str, graph: Graph, *arguments: object) -> Any:
        given = self.spec, self.deadline.of(graph), method, graph, *arguments
        try:
            result, notes, providers = self.cluster.call(_run, *given)
        except BackendHangError:
            self.deadline.has_passed = True
            raise
        if self._remote:
            self._remote.notes.update(notes)
            self._remote.runs += 1
        self._providers |= {
            n: x for n, x in providers.items() if self._providers.get(n) != FALLBACK
        }
        return result


def _describe(home: Any, spec: str) -> tuple[str, Hashable]:
    with home.runner(spec) as runner:
        return runner.version, runner.kernels


def _run(home: Any, spec: str, deadline: Deadline, method: str, *arguments: object) -> Any:
    with home.runner(spec) as runner:
        runner.deadline = deadline
        result = getattr(runner, method)(*arguments)
        return result, runner._remote.notes if runner._remote else {}, runner.providers
