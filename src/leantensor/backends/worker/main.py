"""The worker process itself.

It may run in the user's own environment, so it and all that it imports need only NumPy and
Python 3.8.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import tempfile
from contextlib import suppress
from typing import Any

from leantensor.arrays.heap import Heap
from leantensor.backends.host import Loaded, start
from leantensor.backends.model import Model
from leantensor.backends.protocol import Backend
from leantensor.backends.repeats import distinct_results
from leantensor.backends.targets import load_target
from leantensor.backends.worker.channel import GREETING, Channel
from leantensor.program.errors import (
    BackendCrashError,
    BackendError,
    MissingBackendError,
    UnsupportedError,
    one_line,
)

# What the audit raises again in its own process. The most specific come first.
ERRORS = (UnsupportedError, BackendCrashError, MissingBackendError, BackendError, MemoryError)
OUT_OF_MEMORY = 77
_PR_SET_DUMPABLE = 4
_NO_ERROR_DIALOGS = 0x8003


def main(target: str, folder: str) -> None:
    tempfile.tempdir = folder  # which the audit removes, however we end
    _crash_quietly()
    channel = _take_over_pipes(os.path.join(folder, "ring"))
    service = _Service(target)
    try:
        while True:
            channel.send(service.answer(channel.receive()))
            service.tidy()
    except MemoryError:  # In mid-message no answer is possible.
        os._exit(OUT_OF_MEMORY)
    except (EOFError, BrokenPipeError):
        os._exit(0)


class _Service:
    def __init__(self, target: str) -> None:
        self._target = target
        self._backend: Backend | None = None
        self._spec = ""
        self._loaded: Loaded | None = None
        self._keeps = False
        self._heap, self._tensor_bytes = Heap(), 0

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._start(request) if request["do"] == "start" else self._run(request)
        except Exception as error:
            kind = next((x for x in ERRORS if isinstance(error, x)), BackendError)
            return {"error": ERRORS.index(kind), "message": one_line(error)}

    def tidy(self) -> None:
        if not self._keeps:
            self._loaded = None
        self._heap.give_back_excess(self._tensor_bytes)

    def _start(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._backend is None or self._spec != request["spec"]:
            self._spec, self._loaded, self._backend = request["spec"], None, None
            self._backend = start(load_target(self._target), request["options"], request["name"])
        backend = self._backend
        return {"version": str(backend.version), "kernels": repr(backend.kernels())}

    def _run(self, request: dict[str, Any]) -> dict[str, Any]:
        backend = self._backend
        assert backend is not None
        if request["model"] is not None:
            model = Model(**request["model"])
            self._loaded, self._keeps = None, model.purpose == "serving"
            backend._placed.clear()  # of a model that failed to run
            self._loaded = Loaded(backend, self._spec, model)
        loaded = self._loaded
        assert loaded is not None
        results = distinct_results(
            lambda: loaded.run(request["feeds"]), request["watched"], request["seconds"]
        )
        tensors = (*request["feeds"].values(), *results[0].values())
        self._tensor_bytes = sum(getattr(x, "nbytes", 0) for x in tensors)
        answer = {
            "results": results,
            "notes": list(map(one_line, backend.notes)),
            "fallen_back": sorted(backend.fallen_back),
            "placed": list(backend._placed),
        }
        for told in (backend.notes, backend.fallen_back, backend._placed):
            told.clear()
        if sys.platform == "win32" and not self._keeps:
            self._loaded = None  # before the answer, after which its files may be removed
        return answer


def _take_over_pipes(ring: str) -> Channel:
    """From here on, nothing that a runtime prints or reads can reach the audit."""
    reading, writing = os.fdopen(os.dup(0), "rb", 0), os.fdopen(os.dup(1), "wb", 0)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in (0, 1, 2):
        os.dup2(nowhere, number)
    writing.write(GREETING)
    return Channel(reading, writing, ring)


def _crash_quietly() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(_NO_ERROR_DIALOGS)
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(AttributeError):  # A core dump that is piped to a program ignores the limit.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
