"""The audit's only door to a backend."""

import os
from collections.abc import Mapping, Sequence
from typing import Self

from leantensor.auditor.deadline import Deadline
from leantensor.auditor.worker import BackendCrashError, BackendHangError, Worker, hire, release
from leantensor.graph.backends import Backend
from leantensor.graph.backends.onnx_runtime import OnnxRuntimeBackend
from leantensor.graph.backends.open_vino import OpenVinoBackend
from leantensor.graph.structure import Graph, Value

__all__ = ["BackendCrashError", "Runner", "count_bytes"]

# Not their subclasses, which a worker could not build from a spec.
_NATIVE = (OnnxRuntimeBackend, OpenVinoBackend)


class Runner:
    """Runs native runtimes in a worker process, and all other backends in this one."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.deadline = Deadline()
        self._is_isolated = type(backend) in _NATIVE and os.name == "posix"
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        if self._is_isolated:
            self._live_worker()
        return self

    def __exit__(self, *_: object) -> None:
        self._release_worker()

    def with_options(self, **options: str) -> "Runner":
        self._release_worker()  # for the other runner to take, and to give back
        other = Runner(type(self.backend)(self.backend.name, {**self.backend.options, **options}))
        other.deadline = self.deadline
        return other

    def run(
        self, graph: Graph, feeds: Mapping[str, Value], outputs: Sequence[str] | None = None
    ) -> dict[str, Value]:
        """Compile and run a graph once. Raises BackendError if the backend cannot."""
        if not self._is_isolated:
            return self.backend.prepare(graph, outputs, throwaway=True).run(feeds)
        was_used = self._live_worker().answers > 0
        try:
            return self._run_in_worker(graph, feeds, outputs)
        except BackendHangError:
            self.deadline.has_passed = True
            raise
        except BackendCrashError:
            if not was_used or len(graph.nodes) > 1:
                raise
        # An earlier graph may have damaged the heap, so only a fresh process convicts a node.
        return self.run(graph, feeds, outputs)

    def _run_in_worker(
        self, graph: Graph, feeds: Mapping[str, Value], outputs: Sequence[str] | None
    ) -> dict[str, Value]:
        names = (spec.name for spec in graph.inputs + graph.optional_inputs)
        feeds = {name: feeds[name] for name in names if name in feeds}
        size = count_bytes([*feeds.values(), *graph.weights.values()])
        source = graph if graph.path is None else graph.path.absolute()
        request = (self.backend.spec, source, feeds, outputs)
        outcome, ignored = self._live_worker().ask(request, self.deadline.seconds(graph, size))
        self.backend.ignored.update(ignored)
        if isinstance(outcome, Exception):
            raise outcome
        return dict(outcome)

    def _live_worker(self) -> Worker:
        if self._worker is None or not self._worker.is_alive:
            self._release_worker()
            self._worker = hire(self.backend.name)
        return self._worker

    def _release_worker(self) -> None:
        if self._worker:
            release(self._worker)
        self._worker = None


def count_bytes(value: Value) -> int:
    if isinstance(value, list):
        return sum(map(count_bytes, value))
    return int(getattr(value, "nbytes", 0))
