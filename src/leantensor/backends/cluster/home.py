"""What a Dask worker keeps for one audit: its models' files, and its running backends."""

import platform
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from llvmlite import binding

from leantensor.backends.cluster.parcels import Shelf, unpack
from leantensor.backends.runner import Runner
from leantensor.graph.loader import load_graph

_homes: dict[tuple[str, str], "Home"] = {}  # Several workers may share a process.
_lock = threading.Lock()


class Reply(NamedTuple):
    address: str
    kind: str = ""  # its runtime and its processor
    parcel: bytes = b""
    lacks: Sequence[int] = ()  # the graphs without which it could not begin
    home: str = ""  # A worker that restarts may keep its address.


class Home:
    def __init__(self, folder: str) -> None:
        self.stack, self.shelf = ExitStack(), Shelf()
        temporary = tempfile.TemporaryDirectory(prefix="leantensor-", dir=folder)
        self.folder = Path(self.stack.enter_context(temporary))
        self._idle = defaultdict[Hashable, list[Any]](list)
        self._kinds: dict[str, str] = {}

    @contextmanager
    def lent(self, key: Hashable, start: Callable[[ExitStack], Any]) -> Iterator[Any]:
        """One that no other task is using. It is kept for the next."""
        try:
            item = self._idle[key].pop()
        except IndexError:
            item = start(self.stack)
        try:
            yield item
        finally:
            self._idle[key].append(item)

    def runner(self, spec: str) -> Any:
        return self.lent(spec, lambda stack: stack.enter_context(Runner(spec)))

    def kind(self, spec: str) -> str:
        if spec not in self._kinds:
            with self.runner(spec) as runner:
                processor = f"{platform.machine()} {binding.get_host_cpu_name()}"
                software = f"{runner.name} {runner.version} and leantensor {version('leantensor')}"
                self._kinds[spec] = f"{software} on {processor}"
        return self._kinds[spec]


def perform(audit: str, spec: str, numbers: Sequence[int], parcel: bytes) -> Reply:
    from distributed import get_worker

    worker = get_worker()
    home = _home_of(audit, worker)
    if lacks := [x for x in numbers if x not in home.shelf.graphs]:
        return Reply(worker.address, lacks=lacks, home=home.folder.name)
    kind = ""
    try:
        kind, (function, *arguments) = home.kind(spec), home.shelf.unpack(parcel)
        result = function(home, *arguments)
    except Exception as error:  # It is the audit's to judge, and no failure of the task.
        result = error.with_traceback(None)
    return Reply(worker.address, kind, home.shelf.pack(result))


def store(audit: str, name: str, offset: int, data: bytes, dask_worker: Any) -> None:
    path = _home_of(audit, dask_worker).folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "r+b" if offset else "wb") as file:
        file.seek(offset)
        file.write(data)


def shelve(audit: str, number: int, name: str | None, parcel: bytes, dask_worker: Any) -> None:
    """The parcel is the graph, without the weights that the file of that name holds."""
    home = _home_of(audit, dask_worker)
    loaded: Any = name and load_graph(home.folder / name)
    graph = unpack(parcel, lambda _: loaded)
    if loaded:
        graph = replace(graph, path=loaded.path, external_data=loaded.external_data)
    home.shelf.add(number, graph)


def leave(audit: str, dask_worker: Any) -> None:
    if home := _homes.pop((audit, dask_worker.address), None):
        home.stack.close()


def _home_of(audit: str, worker: Any) -> Home:
    with _lock:
        if (key := (audit, worker.address)) not in _homes:
            _homes[key] = Home(worker.local_directory)
        return _homes[key]
