"""Stop a run from another thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class RunCancelled(BaseException):
    """Not an `Exception`, so that it is never taken for the failure of a node."""


class Cancellation:
    """The request to stop one run."""

    def __init__(self) -> None:
        self._is_requested = False
        self._interrupt: Callable[[], object] | None = None

    def request(self) -> None:
        self._is_requested = True
        if interrupt := self._interrupt:
            interrupt()

    def check(self) -> None:
        if self._is_requested:
            raise RunCancelled

    @contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Pass a request on to a runtime, which cannot call `check` itself."""
        self._interrupt = interrupt
        try:
            self.check()
            yield
        finally:
            self._interrupt = None


# A context variable reaches the bodies of control flow through operators that know nothing of it.
CANCELLATION: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)
