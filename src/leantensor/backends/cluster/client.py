"""An audit's connection to a Dask cluster. Workers share no disk with it, and may die."""

import importlib
import os
import threading
import time
import uuid
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from leantensor.backends.cluster import home
from leantensor.backends.cluster.parcels import Shelf, pack, weight_references
from leantensor.files.onnx_models import files_of_model
from leantensor.graph.structure import Graph
from leantensor.program.errors import list_names, one_line
from leantensor.program.plain_text import count_of

_CHUNK_BYTES = 2**25
_PATIENCE_SECONDS = 30.0  # for the scheduler, or for a first worker
_POLL_SECONDS = 0.5
_MOST_TRIES = 64


class Cluster:
    """Any thread may `call`. Trouble with it is a ChildProcessError, which blames no node."""

    def __init__(self, scheduler: object, spec: str) -> None:
        try:
            self._dask = importlib.import_module("distributed")
        except ModuleNotFoundError:
            raise ImportError('scheduler needs Dask: pip install "leantensor[cluster]"') from None
        if not isinstance(scheduler, str | self._dask.Client):
            raise TypeError(f"scheduler is {scheduler!r:.80}; it must be an address or a Client")
        self._scheduler, self._spec, self._name = scheduler, spec, uuid.uuid4().hex
        self._shelf, self._is_cancelled = Shelf(), False
        self._sent: set[tuple[str, int]] = set()
        self._lock = threading.Lock()
        self._kinds: dict[str, str] = {}  # by address
        self._worked: set[str] = set()
        self._chosen: list[str] = []

    def __enter__(self) -> Self:
        # A piece carries its inputs, so that it can be run again when its worker dies.
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            self._client: Any = self._scheduler
            if isinstance(self._scheduler, str):
                options = {"timeout": _PATIENCE_SECONDS / 3, "set_as_default": False}
                self._client = self._dask.Client(self._scheduler, **options)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"scheduler is {self._scheduler!r}, where none answers: {one_line(error)}"
            ) from None
        try:
            self._choose_workers()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(Exception):  # Its workers may be gone.
            self._client.run(home.leave, self._name, on_error="ignore")
        if self._client is not self._scheduler:
            self._client.close()

    def share(self, graph: Graph) -> None:
        """Each worker gets it once, when it first needs it."""
        if all(x is not graph for x in self._shelf.graphs.values()):
            self._shelf.add(len(self._shelf.graphs), graph)

    def cancel(self) -> None:
        self._is_cancelled = True

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """`function` gets the worker's `Home` first."""
        parcel, numbers = self._shelf.pack((function, *arguments)), list(self._shelf.graphs)
        for _ in range(_MOST_TRIES):
            chosen = self._chosen
            reply = self._reply(self._begin(numbers, parcel, chosen), chosen)
            if reply and not reply.lacks:
                self._kinds[reply.address] = reply.kind
                self._worked.add(reply.address)
                return self._opened(reply)
            with self._lock, suppress(OSError, KeyError):  # If it dies, another will ask.
                if reply:
                    self._send(reply)
                elif chosen is self._chosen:
                    self._choose_workers()
        raise ChildProcessError("the cluster's workers do not take the model; is their disk full?")

    def notes(self) -> list[str]:
        groups = defaultdict[tuple[str, bool], list[str]](list)
        for address, kind in sorted(self._kinds.items()):
            groups[kind, kind in {self._kinds[x] for x in self._worked}].append(address)
        texts = (
            f"{count_of(len(x), 'worker')} with {kind} "
            f"{'did the work' if has_worked else 'stayed out'} ({list_names(x)})"
            for (kind, has_worked), x in groups.items()
        )
        return [f"The workers are not alike: {'; '.join(texts)}."] * (len(groups) > 1)

    def _choose_workers(self) -> None:
        """Those of the commonest kind. Others get a turn only when all of these are gone."""
        replies, parcel = list[home.Reply](), pack((id,), {})
        while not replies:
            threads = self._workers()
            begun = {x: self._begin([], parcel, [x]) for x in sorted(threads)}
            replies += filter(None, (self._reply(x, [address]) for address, x in begun.items()))
        if not any(x.kind for x in replies):
            self._opened(replies[0])
        self._kinds |= {x.address: x.kind or "no working runtime" for x in replies}
        ((kind, _),) = Counter(x.kind for x in replies if x.kind).most_common(1)
        self._chosen = [x.address for x in replies if x.kind == kind]
        self.width = sum(threads[x] for x in self._chosen)

    def _begin(self, numbers: list[int], parcel: bytes, workers: list[str]) -> Any:
        given = self._name, self._spec, numbers, parcel
        return self._client.submit(home.perform, *given, pure=False, workers=workers)

    def _reply(self, future: Any, workers: list[str]) -> home.Reply | None:
        """None if all that may do it are gone."""
        while True:
            try:
                return home.Reply(*future.result(_POLL_SECONDS))
            except TimeoutError:
                if self._workers().keys().isdisjoint(workers):
                    future.cancel()
                    return None
            except Exception as error:  # Dask's own, such as for a task that outlived 3 workers
                raise ChildProcessError(f"the cluster failed: {one_line(error)}") from error

    def _opened(self, reply: home.Reply) -> Any:
        if isinstance(result := self._shelf.unpack(reply.parcel), Exception):
            raise result
        return result

    def _workers(self) -> dict[str, int]:
        """With their threads. It waits for one."""
        end = time.monotonic() + _PATIENCE_SECONDS
        while not self._is_cancelled:
            if found := self._client.nthreads():
                return dict(found)
            if time.monotonic() > end:
                raise ChildProcessError(
                    f"the cluster has had no worker for {_PATIENCE_SECONDS:g} s; "
                    "start one with: dask worker ADDRESS"
                )
            time.sleep(_POLL_SECONDS)
        raise ChildProcessError("the audit was cancelled")

    def _send(self, to: home.Reply) -> None:
        run = partial(self._client.run, workers=[to.address])
        for number in (x for x in to.lacks if (to.home, x) not in self._sent):
            graph, name = self._shelf.graphs[number], None
            for path in files_of_model(graph.path) if graph.path else ():
                assert graph.path
                place = Path(str(number), os.path.relpath(path, graph.path.parent)).as_posix()
                for offset, data in _chunks(path):
                    run(home.store, self._name, place, offset, data)
                name = f"{number}/{graph.path.name}"
            parcel = pack(graph, weight_references(number, graph) if name else {})
            run(home.shelve, self._name, number, name, parcel)
            self._sent.add((to.home, number))


def _chunks(path: Path) -> Iterator[tuple[int, bytes]]:
    with open(path, "rb") as file:
        for offset in range(0, max(path.stat().st_size, 1), _CHUNK_BYTES):
            yield offset, file.read(_CHUNK_BYTES)
