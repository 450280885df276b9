"""Start, use and end a worker process. One for each runtime is kept for the next audit."""

import atexit
import math
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from leantensor.backends.channel import receive, send
from leantensor.graph.errors import BackendCrashError

_START_SECONDS = 300.0
_EXIT_SECONDS = 5.0


class BackendHangError(BackendCrashError):
    """The backend gave no answer in time."""


class Worker:
    def __init__(self, runtime: str) -> None:
        """Returns at once, so that the worker's imports overlap with the caller's work."""
        self.runtime = runtime
        self.surroundings = _surroundings()
        self.answers = 0
        self._is_ready = False
        self._connection, theirs = socket.socketpair()
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb", buffering=0)
        shared = (theirs.fileno(), watched)
        module = f"{__package__}.worker_main"
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, runtime, *map(str, shared)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=shared,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # or Ctrl-C would look like a crash
            )
        finally:
            theirs.close()
            os.close(watched)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: object, seconds: float) -> Any:
        """The worker's answer. After any exception the worker is gone."""
        try:
            self._wait_until_ready()
            return self._exchange(request, seconds)
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self.disconnect()

    def disconnect(self) -> None:
        self._connection.close()
        self._lifeline.close()

    def _wait_until_ready(self) -> None:
        if self._is_ready:
            return
        self._connection.settimeout(_START_SECONDS)
        try:
            problem = receive(self._connection)
        except (EOFError, OSError):
            problem = self._cause_of_death()
        if problem:  # no BackendError, which would be held against a node
            raise ChildProcessError(f"could not start a process for {self.runtime}: {problem}")
        self._is_ready = True

    def _exchange(self, request: object, seconds: float) -> Any:
        self._connection.settimeout(None if math.isinf(seconds) else seconds)
        try:
            send(self._connection, request)
            answer = receive(self._connection)
        except TimeoutError:
            raise BackendHangError(
                f"{self.runtime} hangs: no result after {seconds:.3g} s "
                "(if it is only slow, raise LEANTENSOR_HANG_SECONDS)"
            ) from None
        except (EOFError, ConnectionError):
            cause = self._cause_of_death()
            # A runtime does not send itself these: the system or a person did.
            if cause == "SIGKILL":
                raise MemoryError(f"{self.runtime} was killed, probably for memory") from None
            if cause in ("SIGTERM", "SIGHUP", "SIGINT"):
                raise ChildProcessError(f"{self.runtime} was stopped by {cause}") from None
            raise BackendCrashError(f"{self.runtime} crashes the process ({cause})") from None
        self.answers += 1
        return answer

    def _cause_of_death(self) -> str:
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "no answer"
        with suppress(ValueError):
            return signal.Signals(-status).name
        return f"exit status {status}"


_idle: dict[str, Worker] = {}


def hire(runtime: str) -> Worker:
    worker = _idle.pop(runtime, None)
    if worker and worker.is_alive and worker.surroundings == _surroundings():
        return worker
    if worker:
        worker.stop()
    return Worker(runtime)


def release(worker: Worker) -> None:
    if not worker.is_alive or _idle.setdefault(worker.runtime, worker) is not worker:
        worker.stop()


def _surroundings() -> object:
    """What a worker inherits. pytest changes one variable for every test."""
    variables = {name: x for name, x in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    return variables, list(sys.path)


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.popitem()[1].stop()


def _leave_idle_to_parent() -> None:
    while _idle:
        _idle.popitem()[1].disconnect()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_idle_to_parent)
