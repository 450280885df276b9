"""A backend in a worker process."""

import itertools
import math
import threading
import weakref
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from leantensor.backends.deadline import Deadline
from leantensor.backends.engine import Executable
from leantensor.backends.hosted import Choice, HostedEngine
from leantensor.backends.model import Purpose
from leantensor.backends.node_providers import NodeProviders
from leantensor.backends.stage import stage
from leantensor.backends.worker.environments import environment_of, find_python
from leantensor.backends.worker.pool import hire, release
from leantensor.backends.worker.process import Worker
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendCrashError, MissingBackendError
from leantensor.program.values import Value, count_bytes

_START_SECONDS = 120.0
_numbers = itertools.count()


class RemoteEngine(HostedEngine):
    def __init__(self, choice: Choice) -> None:
        super().__init__(choice)
        self.deadline: Deadline | None = None
        self.notes: dict[str, None] = {}
        self.providers = NodeProviders()
        self.runs = 0
        self._python = find_python(choice.python)
        self._lock = threading.RLock()
        self._hired: list[Worker] = []  # none or one
        self._about: dict[str, str] = {}
        weakref.finalize(self, _release_all, self._hired).atexit = False

    @property
    def version(self) -> str:
        return self._description["version"]

    @property
    def kernels(self) -> Hashable:
        about = self._description
        return self.choice.target, environment_of(self._python), about["kernels"]

    @property
    def is_fresh(self) -> bool:
        """Whether the worker has run no graph, which might have damaged it."""
        return self.start().models == 0

    def compile(self, graph: Graph, purpose: Purpose) -> Executable:
        return _RemoteProgram(self, graph, purpose)

    def start(self) -> Worker:
        """Raises MissingBackendError or BackendError if the backend cannot be used at all."""
        with self._lock:
            if self._hired and self._hired[0].is_alive:
                return self._hired[0]
            self.close()
            assert self.choice.target
            self._hired.append(
                hire(self._python, self.choice.target, self.name, self.choice.own_options)
            )
            request = {"name": self.name, "spec": self.spec, "options": self.choice.own_options}
            try:
                self._about = self._hired[0].ask({"do": "start", **request}, _START_SECONDS)
            except BaseException as error:
                self.close()
                if isinstance(error, BackendCrashError):  # which would be held against a node
                    raise ChildProcessError(f"as it starts, {error}") from None
                if isinstance(error, MissingBackendError) and self._python:
                    problem = str(error).partition("; install it")[0]
                    raise MissingBackendError(f"for python={self._python}, {problem}") from None
                raise
            return self._hired[0]

    def close(self) -> None:
        """Hand the worker back. Another is taken if the engine is used again."""
        _release_all(self._hired)

    def discard_worker(self) -> None:
        while self._hired:
            self._hired.pop().stop()

    def run_model(
        self, number: int, model: Mapping[str, Any], request: Mapping[str, Any], seconds: float
    ) -> dict[str, Any]:
        """The worker holds one model at a time, and keeps it only for serving."""
        with self._lock:
            worker = self.start()
            given = None if worker.kept == number else model
            worker.kept, worker.models = None, worker.models + 1
            self.runs += 1
            answer = worker.ask({"do": "run", "model": given, **request}, seconds)
            worker.kept = number if model["purpose"] == "serving" else None
        self.notes.update(dict.fromkeys(answer["notes"]))
        return dict(answer)

    @property
    def _description(self) -> dict[str, str]:
        if not self._about:
            self.start()
        return self._about


class _RemoteProgram(Executable):
    def __init__(self, engine: RemoteEngine, graph: Graph, purpose: Purpose) -> None:
        self._engine = engine
        self._graph = graph
        self._number = next(_numbers)
        self._model = vars(stage(graph, engine.choice.backend, purpose, as_copy=False))

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        return self.run_repeatedly(feeds, (), 0.0)[0]

    def run_repeatedly(
        self, feeds: Mapping[str, Value], watched: Collection[str], seconds: float
    ) -> list[dict[str, Value]]:
        deadline = self._engine.deadline
        size = count_bytes([*feeds.values(), *self._graph.weights.values()])
        allowed = deadline.seconds(self._graph, size) + seconds if deadline else math.inf
        request = {"feeds": feeds, "watched": list(watched), "seconds": seconds}
        answer = self._engine.run_model(self._number, self._model, request, allowed)
        self._engine.providers.add(self._graph.nodes, answer["placed"], answer["fallen_back"])
        return list(answer["results"])


def _release_all(workers: list[Worker]) -> None:
    while workers:
        release(workers.pop())
