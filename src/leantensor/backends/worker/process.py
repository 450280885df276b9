"""Start, use and end one worker process."""

import math
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from leantensor.backends.exits import describe_exit
from leantensor.backends.worker.channel import GREETING, Channel, create_ring
from leantensor.backends.worker.environments import command_for, variables_for
from leantensor.backends.worker.leash import Leash
from leantensor.backends.worker.main import ERRORS, OUT_OF_MEMORY
from leantensor.program.errors import BackendCrashError, one_line

_EXIT_SECONDS = 5.0
_MOST_STRAY_BYTES = 2**16  # that an environment may print before the worker takes over


class BackendHangError(BackendCrashError):
    """The backend gave no answer in time."""


class Worker:
    def __init__(self, python: str | None, target: str, name: str) -> None:
        self.key = (python, target)
        self.surroundings: object = None  # what it was started with, for whoever would reuse it
        self.models = 0  # how many it has been given
        self.kept: int | None = None  # the number of the one that it still holds
        self._name = name
        self._is_ready = self._is_overdue = self._is_stopped = self._owes_answer = False
        self._folder = Path(tempfile.mkdtemp(prefix="leantensor-"))
        try:
            create_ring(str(self._folder / "ring"))
            with (self._folder / "log").open("wb") as log:
                self._process = subprocess.Popen(
                    command_for(python, target, str(self._folder)),
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=variables_for(python),
                    start_new_session=True,  # or Ctrl-C would look like a crash
                )
        except OSError as error:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise self._no_start(error.strerror or str(error)) from error
        self._leash = Leash(self._process.pid, str(self._folder))
        assert self._process.stdout
        assert self._process.stdin
        self._channel = Channel(
            self._process.stdout, self._process.stdin, str(self._folder / "ring")
        )

    @property
    def is_alive(self) -> bool:
        return not self._is_stopped and self._process.poll() is None

    def ask(self, request: object, seconds: float) -> Any:
        """The worker's answer. Raises the backend's own error, or one for the worker's end."""
        try:
            answer = self._exchange(request, seconds)
        except BaseException:
            self.stop()
            raise
        if "error" in answer:
            raise ERRORS[answer["error"]](answer["message"])
        return answer

    def tell(self, request: object) -> None:
        """Begin a short request, and do not wait. Its answer is dropped before the next one."""
        if not self._owes_answer:
            self._owes_answer = True
            with suppress(OSError):  # the next request finds out why
                self._channel.send(request)

    def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self._kill()
        self._process.wait()
        self._channel.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._leash.close()

    def leave_to_parent(self) -> None:
        """In a forked child, whose copies of the pipes would keep the worker alive."""
        if not self._is_stopped:
            self._is_stopped = True
            self._channel.close()
            self._leash.leave_to_parent()

    def _exchange(self, request: object, seconds: float) -> Any:
        try:
            with self._killed_after(seconds):
                self._wait_until_ready()
                if self._owes_answer:
                    self._owes_answer = False
                    self._channel.receive()
                self._channel.send(request)
                return self._channel.receive()
        except (EOFError, OSError):
            raise self._cause_of_death(seconds) from None

    @contextmanager
    def _killed_after(self, seconds: float) -> Iterator[None]:
        """Windows has no timeout on a pipe, but a worker's end also ends the wait for it."""

        def expire() -> None:
            self._is_overdue = True
            self._kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        if not math.isinf(seconds):
            timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _kill(self) -> None:
        self._leash.kill()
        self._process.kill()

    def _wait_until_ready(self) -> None:
        assert self._process.stdout
        printed = bytearray()
        while not self._is_ready:
            more = self._process.stdout.read(1)  # an answer may follow the greeting
            printed += more
            self._is_ready = printed.endswith(GREETING)
            if not more or len(printed) > _MOST_STRAY_BYTES:
                raise EOFError

    def _cause_of_death(self, seconds: float) -> Exception:
        if not self._is_ready:  # no BackendError, which would be held against a node
            lines = (self._folder / "log").read_text(errors="replace").strip().splitlines()
            return self._no_start(lines[-1] if lines else "it does not answer as Python would")
        if self._is_overdue:
            return BackendHangError(
                f"{self._name} hangs: no result after {seconds:.3g} s "
                "(if it is only slow, raise LEANTENSOR_HANG_SECONDS)"
            )
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return BackendCrashError(f"{self._name} crashes the process (no answer)")
        cause = describe_exit(status)
        # A runtime does not send itself these: the system or a person did.
        if cause == "SIGKILL" or status == OUT_OF_MEMORY:
            return MemoryError(f"{self._name} was killed, probably for memory")
        if cause in ("SIGTERM", "SIGHUP", "SIGINT"):
            return ChildProcessError(f"{self._name} was stopped by {cause}")
        return BackendCrashError(f"{self._name} crashes the process ({cause})")

    def _no_start(self, problem: str) -> ChildProcessError:
        where = f" with python={self.key[0]}" if self.key[0] else ""
        return ChildProcessError(
            f"could not start a process for {self._name}{where}: {one_line(problem)}"
        )
