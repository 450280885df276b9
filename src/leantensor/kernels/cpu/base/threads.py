"""Runs a compiled worker on several threads; safe from several callers and after a fork.

Beside PyTorch we borrow its OpenMP team: those threads spin after each of its operations, and
threads of our own would fight them for the cores. Anywhere else a plain pool serves, which
unlike GNU OpenMP can be rebuilt in a forked child.
"""

import _thread
import contextlib
import ctypes
import operator
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from leantensor.kernels.cpu.base.jobs import EntryPoints

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_OMP_PAUSE_HARD = 2
_MOST_THREADS = 1024

_chosen_count: int | None = None
# No locks and nothing written in Python: an interrupt cannot leave these half changed.
_invitations: SimpleQueue[tuple[Callable[[Any], None], Any]] = SimpleQueue()
_helpers: list[int] = []
_forked = False
_borrowed: Any = None


def set_num_threads(count: int) -> None:
    """Set how many threads leantensor's CPU kernels use, for the whole process.

    Results do not depend on it. The default is PyTorch's setting if torch is imported, else
    `OMP_NUM_THREADS`, else the number of cores that this process may use.
    """
    global _chosen_count
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise TypeError(f"count must be an integer, got {count!r}")
    if not 1 <= count <= _MOST_THREADS:
        raise ValueError(f"count must be between 1 and {_MOST_THREADS}, got {count}")
    _chosen_count = operator.index(count)


def get_num_threads() -> int:
    """How many threads leantensor's CPU kernels use on large inputs."""
    return _chosen_count or _torch_threads() or _default_count()


def _torch_threads() -> int:
    count = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return int(count()) if count else 0


@cache
def _default_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return min(int(asked), _MOST_THREADS)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def borrow_team() -> tuple[int, int] | None:
    """The address of `GOMP_parallel` and a number of threads, if torch's team is to serve.

    It is always the full team: GNU OpenMP ends the threads that a smaller one leaves out.
    """
    count = _torch_threads()
    if count <= 1 or _chosen_count == 1 or _forked or not (openmp := _loaded_openmp()):
        return None
    global _borrowed
    _borrowed = openmp
    return openmp.parallel_at, _chosen_count or count


def run(entries: EntryPoints, job: Any, tasks: int) -> str:
    """Have threads run the tasks of a job, and wait for them. Returns which way it was done."""
    if tasks > 1 and (team := borrow_team()):
        _borrowed.GOMP_parallel(entries.work, job, team[1], 0)
        return "openmp"
    if tasks == 1 or (count := get_num_threads()) == 1:
        entries.work(job)
        return "serial"
    wanted = min(count, tasks) - 1
    if len(_helpers) < wanted:
        # The system has no more threads, or Python is shutting down: the caller does the rest.
        with contextlib.suppress(RuntimeError):
            while len(_helpers) < wanted:
                _helpers.append(_thread.start_new_thread(_help, (_invitations,)))
    for _ in _helpers[:wanted]:
        _invitations.put((entries.assist, job))
    entries.lead(job)
    return "pool"


def _help(invitations: SimpleQueue[tuple[Callable[[Any], None], Any]]) -> None:
    while True:
        assist, job = invitations.get()
        assist(job)


@cache
def _loaded_openmp() -> Any:
    """The OpenMP runtime that torch brought, if this process can safely use it."""
    if sys.platform != "linux":
        return None
    try:
        # A fork before this module was imported leaves no other trace.
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if flags & _FORKED_WITHOUT_EXEC:
            return None
        library: Any = ctypes.CDLL(sys.modules["torch"]._C.__file__, mode=os.RTLD_NOLOAD)
        library.GOMP_parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
        library.GOMP_parallel.restype = None
        library.parallel_at = ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None
    return library


def _before_fork() -> None:
    # A team that we started would hang the child's first parallel torch operation.
    if not _forked and hasattr(_borrowed, "omp_pause_resource_all"):
        _borrowed.omp_pause_resource_all(_OMP_PAUSE_HARD)


def _after_fork() -> None:
    global _forked, _invitations, _helpers
    _forked, _invitations, _helpers = True, SimpleQueue(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
