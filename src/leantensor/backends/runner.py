"""The audit's only door to a backend."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from leantensor.backends.deadline import Deadline
from leantensor.backends.engine import Engine, Session
from leantensor.backends.first_trial import require_right_wiring, require_working
from leantensor.backends.hosted import Choice, LocalEngine
from leantensor.backends.node_providers import FALLBACK
from leantensor.backends.registry import registered_names
from leantensor.backends.remote import RemoteEngine
from leantensor.backends.resolution import resolve_backend
from leantensor.backends.runtimes.function import backend_of
from leantensor.backends.specs import format_spec
from leantensor.backends.stage import suit_piece
from leantensor.backends.worker.process import BackendHangError
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendCrashError, BackendError, list_names
from leantensor.program.values import Value

__all__ = ["BackendCrashError", "BackendFunction", "Runner"]

BackendFunction: TypeAlias = Callable[[Path, dict[str, Any]], Mapping[str, Any]]


class Runner:
    """Runs a registered backend in a worker process; a function, or our executor, in this one.

    Entering it raises MissingBackendError or BackendError if the backend cannot be used at all.
    """

    def __init__(self, backend: str | BackendFunction) -> None:
        self._function = backend if callable(backend) else None
        self._engine = _engine_for(backend)
        self._remote = self._engine if isinstance(self._engine, RemoteEngine) else None
        self.name, self.spec = self._engine.name, self._engine.spec
        self.deadline = Deadline()
        self._has_worked = self._has_been_tried = False
        self._served: tuple[Graph, Session] | None = None
        self._turn = threading.RLock()  # A crash is put down to the one graph that was running.

    def __enter__(self) -> Self:
        if self._remote:
            self._remote.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._remote:
            self._remote.close()

    @property
    def version(self) -> str:
        return self._engine.version

    @property
    def kernels(self) -> Hashable:
        """Equal for two runners that run a single node with the very same code."""
        return self._engine.kernels if self._function is None else id(self._function)

    @property
    def is_costly(self) -> bool:
        """Whether each run is so slow that as few as possible should be made."""
        return self._remote is not None and self._remote.choice.backend.is_costly

    @property
    def width(self) -> int:
        """How many graphs it can run at once, while this process goes on with other work."""
        return int(self._remote is not None and not self.is_costly)

    @property
    def providers(self) -> dict[str, str]:
        """Where each node has run, if a device was chosen and the backend tells."""
        return self._remote.providers.by_node() if self._remote else {}

    @property
    def fallen_back(self) -> list[str]:
        """The nodes that have run on the CPU in place of the chosen device."""
        return sorted(name for name, provider in self.providers.items() if provider == FALLBACK)

    def cancel(self) -> None:
        """End the worker, so that a run on another thread waits no longer."""
        if self._remote:
            self._remote.discard_worker()

    def rest(self) -> None:
        """Lend the worker to another runner, unless it holds a graph."""
        if self._served is None:
            self._hand_back()

    def notes(self) -> list[str]:
        """What a reader must know about the runs so far."""
        if self._remote is None:
            return []
        notes = list(self._remote.notes)
        if nodes := self.fallen_back:
            count = f"{len(nodes)} node{'s' * (len(nodes) > 1)}"
            notes.append(
                f"{count} fell back to the CPU, and did not test the device: {list_names(nodes)}."
            )
        if self.is_costly:
            calls = self._remote.runs
            notes.append(f"The {self.name} was called {calls} time{'s' * (calls != 1)}.")
        return notes

    def advice(self, format_name: str) -> str | None:
        """How to stop the backend from computing in a format, such as "tensorfloat32"."""
        return self._remote.choice.backend.advice(format_name) if self._remote else None

    def levels(self) -> Iterator[tuple[str, "Runner"]]:
        """The optimisation levels in rising order. Each runner ends when the next is asked for."""
        if self._remote is None:
            return
        choice = self._remote.choice
        levels = choice.backend.option_values.get("optimize")
        for level in levels if isinstance(levels, tuple) else ():
            self._hand_back()  # for the other runner to take, and to give back
            with self._like(format_spec(self.name, {**choice.options, "optimize": level})) as other:
                other.deadline, other._has_worked = self.deadline, self._has_worked
                yield level, other

    def run(
        self, graph: Graph, feeds: Mapping[str, Value], outputs: Sequence[str] | None = None
    ) -> dict[str, Value]:
        """Compile and run a graph once. Raises BackendError if the backend cannot."""
        session = self._engine.prepare(self._suited(graph, feeds), outputs, purpose="once")
        return self._guarded(graph, lambda: [session.run(feeds)])[0]

    def serve(self, graph: Graph, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """As `run`, but the graph stays loaded for as long as it is the one that is asked for."""
        if self._served is None or self._served[0] is not graph:
            self._served = graph, self._engine.prepare(graph)
        session = self._served[1]
        return self._guarded(graph, lambda: [session.run(feeds)])[0]

    def run_repeatedly(
        self, graph: Graph, feeds: Mapping[str, Value], watched: Collection[str], seconds: float
    ) -> list[dict[str, Value]]:
        """Compile once, and run for as long as that fits in `seconds`, but at least once.

        Returns the first result, and up to 7 more whose `watched` outputs differ in their bytes.
        Unless the spec fixes the threads, a runtime may use more than usual, to provoke a race.
        """
        if self.is_costly or not seconds:
            return [self.run(graph, feeds)]
        session = self._engine.prepare(self._suited(graph, feeds), purpose="racing")
        return self._guarded(graph, lambda: session.run_repeatedly(feeds, watched, seconds))

    def _hand_back(self) -> None:
        with self._turn:  # Another thread may be waiting for that worker's answer.
            if self._remote:
                self._remote.close()

    def _like(self, spec: str) -> "Runner":
        return Runner(spec)

    def _suited(self, graph: Graph, feeds: Mapping[str, Value]) -> Graph:
        return suit_piece(graph, feeds, self._remote.choice.backend) if self._remote else graph

    def _guarded(
        self, graph: Graph, run: Callable[[], list[dict[str, Value]]]
    ) -> list[dict[str, Value]]:
        if self._remote is None:
            return run()
        with self._turn:
            return self._in_worker(self._remote, graph, run)

    def _in_worker(
        self, remote: RemoteEngine, graph: Graph, run: Callable[[], list[dict[str, Value]]]
    ) -> list[dict[str, Value]]:
        remote.deadline = self.deadline
        if self.is_costly and not self._has_been_tried:
            self._has_been_tried = True
            require_right_wiring(self._engine)
        was_fresh = remote.is_fresh
        try:
            results = run()
        except BackendHangError:
            self.deadline.has_passed = True
            raise
        except BackendCrashError:
            if was_fresh or self.is_costly or len(graph.nodes) > 1:
                raise
            # An earlier graph may have damaged the heap, so only a fresh process convicts a node.
            remote.discard_worker()
            return self._in_worker(remote, graph, run)
        except BackendError as error:
            if type(error) is BackendError and not self._has_worked:
                require_working(self._engine)
                self._has_worked = True
            raise
        self._has_worked = True
        return results


def _engine_for(backend: str | BackendFunction) -> Engine:
    if not callable(backend):
        return resolve_backend(backend, isolated=True)
    name = getattr(backend, "__name__", type(backend).__name__)
    # A report must not pass a function off as the backend of that name.
    return LocalEngine(
        Choice(f"{name}()" if name in registered_names() else name, backend_of(backend))
    )
