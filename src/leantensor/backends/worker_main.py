"""The worker process: it runs graphs on a runtime, so that a crash takes nothing else along."""

import ctypes
import fcntl
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

from leantensor.backends import resolve_backend
from leantensor.backends.channel import receive, send
from leantensor.backends.repeating import run_distinct
from leantensor.graph.errors import BackendError, ModelError, UnsupportedError, one_line
from leantensor.graph.loading import load_graph

_PR_SET_DUMPABLE = 4
_LIBC = ctypes.CDLL(None)


def main(runtime: str, channel: int, lifeline: int) -> None:
    _die_with_parent(lifeline)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # a core dump that is piped to a program ignores the limit
        _LIBC.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    connection = socket.socket(fileno=channel)
    try:
        resolve_backend(runtime)
    except Exception as error:
        send(connection, one_line(error))
        return
    send(connection, None)
    with suppress(EOFError):
        while True:
            _serve(connection)
            if hasattr(_LIBC, "malloc_trim"):  # the audit needs the memory while we wait
                _LIBC.malloc_trim(0)


def _serve(connection: socket.socket) -> None:
    ignored: dict[str, str] = {}
    outcome: object
    try:
        spec, source, feeds, outputs, watched, seconds = receive(connection)
    except MemoryError:  # in mid-message no answer is possible, so end as the system would end us
        signal.raise_signal(signal.SIGKILL)
    try:
        backend = resolve_backend(spec)
        ignored = backend.ignored
        graph = load_graph(source) if isinstance(source, Path) else source
        outcome = run_distinct(backend, graph, feeds, outputs, watched, seconds)
    except Exception as error:  # a runtime's own exception types may not survive pickling
        kinds = (UnsupportedError, BackendError, MemoryError, ModelError, ValueError, OSError)
        outcome = next((x for x in kinds if isinstance(error, x)), RuntimeError)(one_line(error))
    send(connection, (outcome, ignored))


def _die_with_parent(lifeline: int) -> None:
    """The parent never writes to this pipe, which closes however the parent ends."""
    # On Linux SIGIO then kills us, even while a hung runtime holds the interpreter's lock.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
