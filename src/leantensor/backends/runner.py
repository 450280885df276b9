"""The audit's only door to a backend."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Self

from leantensor.backends.deadline import Deadline
from leantensor.backends.function import BackendFunction, FunctionBackend
from leantensor.backends.onnx_runtime import OnnxRuntimeBackend
from leantensor.backends.open_vino import OpenVinoBackend
from leantensor.backends.repeating import run_distinct
from leantensor.backends.resolving import resolve_backend
from leantensor.backends.worker import BackendHangError, Worker, hire, release
from leantensor.graph.errors import BackendCrashError
from leantensor.graph.structure import Graph, Value

__all__ = ["BackendCrashError", "BackendFunction", "Runner", "count_bytes"]

# Not their subclasses, which a worker could not build from a spec.
_NATIVE = (OnnxRuntimeBackend, OpenVinoBackend)


class Runner:
    """Runs native runtimes in a worker process, and all other backends in this one."""

    def __init__(self, backend: str | BackendFunction) -> None:
        self._backend = FunctionBackend(backend) if callable(backend) else resolve_backend(backend)
        self.name, self.spec = self._backend.name, self._backend.spec
        self.version = self._backend.version
        self.kernels = self._backend.kernels
        """Equal for two runners that run a single node with the very same code."""
        self.deadline = Deadline()
        self._is_isolated = type(self._backend) in _NATIVE and os.name == "posix"
        self._worker: Worker | None = None

    def __enter__(self) -> Self:
        if self._is_isolated:
            self._live_worker()
        return self

    def __exit__(self, *_: object) -> None:
        self._release_worker()

    def notes(self) -> list[str]:
        """What a reader must know about the runs so far."""
        return [
            f"{option}={self._backend.options[option]} was not tested: "
            f"on this device {self.name} uses {used}."
            for option, used in self._backend.ignored.items()
        ]

    def advice(self, format_name: str) -> str | None:
        """How to stop the backend from computing in a format, such as "tensorfloat32"."""
        return self._backend.advice(format_name)

    def levels(self) -> Iterator[tuple[str, "Runner"]]:
        """The optimisation levels in rising order. Each runner ends when the next is asked for."""
        levels = self._backend.option_values.get("optimize")
        for level in levels if isinstance(levels, tuple) else ():
            self._release_worker()  # for the other runner to take, and to give back
            options = {**self._backend.options, "optimize": level}
            with Runner(type(self._backend)(self.name, options).spec) as other:
                other.deadline = self.deadline
                yield level, other

    def run(
        self, graph: Graph, feeds: Mapping[str, Value], outputs: Sequence[str] | None = None
    ) -> dict[str, Value]:
        """Compile and run a graph once. Raises BackendError if the backend cannot."""
        return self._run(graph, feeds, outputs, (), 0.0)[0]

    def run_repeatedly(
        self, graph: Graph, feeds: Mapping[str, Value], watched: Collection[str], seconds: float
    ) -> list[dict[str, Value]]:
        """Compile once, and run for as long as that fits in `seconds`, but at least once.

        Returns the first result, and up to 7 more whose `watched` outputs differ in their bytes.
        Unless the spec fixes the threads, a runtime may use more than usual, to provoke a race.
        """
        return self._run(graph, feeds, None, tuple(watched), seconds)

    def _run(
        self,
        graph: Graph,
        feeds: Mapping[str, Value],
        outputs: Sequence[str] | None,
        watched: tuple[str, ...],
        seconds: float,
    ) -> list[dict[str, Value]]:
        if not self._is_isolated:
            return run_distinct(self._backend, graph, feeds, outputs, watched, seconds)
        was_used = self._live_worker().answers > 0
        try:
            return self._run_in_worker(graph, feeds, outputs, watched, seconds)
        except BackendHangError:
            self.deadline.has_passed = True
            raise
        except BackendCrashError:
            if not was_used or len(graph.nodes) > 1:
                raise
        # An earlier graph may have damaged the heap, so only a fresh process convicts a node.
        return self._run(graph, feeds, outputs, watched, seconds)

    def _run_in_worker(
        self,
        graph: Graph,
        feeds: Mapping[str, Value],
        outputs: Sequence[str] | None,
        watched: tuple[str, ...],
        seconds: float,
    ) -> list[dict[str, Value]]:
        names = (spec.name for spec in graph.inputs + graph.optional_inputs)
        feeds = {name: feeds[name] for name in names if name in feeds}
        size = count_bytes([*feeds.values(), *graph.weights.values()])
        source = graph if graph.path is None else graph.path.absolute()
        request = (self._backend.spec, source, feeds, outputs, watched, seconds)
        outcome, ignored = self._live_worker().ask(
            request, self.deadline.seconds(graph, size) + seconds
        )
        self._backend.ignored.update(ignored)
        if isinstance(outcome, Exception):
            raise outcome
        return list(outcome)

    def _live_worker(self) -> Worker:
        if self._worker is None or not self._worker.is_alive:
            self._release_worker()
            self._worker = hire(self._backend.name)
        return self._worker

    def _release_worker(self) -> None:
        if self._worker:
            release(self._worker)
        self._worker = None


def count_bytes(value: Value) -> int:
    if isinstance(value, list):
        return sum(map(count_bytes, value))
    return int(getattr(value, "nbytes", 0))
