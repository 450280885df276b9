"""One idle worker for each runtime and environment is kept for the next audit."""

import atexit
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from leantensor.backends.registry import BUILT_IN, is_installed, target_of
from leantensor.backends.worker.environments import variables_for
from leantensor.backends.worker.process import Worker

_idle: dict[tuple[str | None, str], Worker] = {}
_all: weakref.WeakSet[Worker] = weakref.WeakSet()


def hire(python: str | None, target: str, name: str, options: Mapping[str, str]) -> Worker:
    # A setting or a library may stay with the process, as flushing denormals does.
    lasting = {key: x for key, x in options.items() if key not in ("optimize", "threads")}
    wanted = (lasting, variables_for(python), os.getcwd())
    worker = _idle.pop((python, target), None)
    if worker and worker.is_alive and worker.surroundings == wanted:
        return worker
    if worker:
        worker.stop()
    worker = Worker(python, target, name)
    worker.surroundings = wanted
    _all.add(worker)
    return worker


@contextmanager
def starting_early(name: str) -> Iterator[None]:
    """Have a runtime load, with its default options, while we import and check other things."""
    worker = None
    with suppress(ValueError, ChildProcessError):  # the audit words these when it gets there
        if name not in BUILT_IN and is_installed(name):
            worker = hire(None, target_of(name), name, {})
            worker.tell({"do": "start", "name": name, "spec": name, "options": {}})
    try:
        yield
    except BaseException:
        if worker:
            worker.stop()
        raise
    if worker:
        release(worker)


def release(worker: Worker) -> None:
    is_spare = worker.is_alive and worker.kept is None
    if not is_spare or _idle.setdefault(worker.key, worker) is not worker:
        worker.stop()


@atexit.register
def _stop_all() -> None:
    for worker in list(_all):
        worker.stop()


def _leave_all_to_parent() -> None:
    for worker in list(_all):
        worker.leave_to_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_all_to_parent)
