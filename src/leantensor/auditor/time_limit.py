"""Stop waiting for work at a deadline, even in the middle of one long call."""

import contextvars
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any, Self, TypeVar

Result = TypeVar("Result")

_UNWINDING_SECONDS = 1.0
_THREAD = "leantensor audit"
_ABANDONED = contextvars.ContextVar[tuple[threading.Event, ...]]("abandoned", default=())


class _Abandoned(BaseException):
    pass


def end_if_abandoned() -> None:
    """Work calls this often, and unwinds from here once nobody waits for it."""
    if any(x.is_set() for x in _ABANDONED.get()):
        raise _Abandoned


def has_deadline() -> bool:
    """Whether the work that calls this may be abandoned."""
    return bool(_ABANDONED.get())


def is_work_left_running() -> bool:
    """Whether abandoned work is still inside one long call."""
    return any(x.name == _THREAD for x in threading.enumerate())


@contextmanager
def closing_generators() -> Iterator[None]:
    """An exception's frames would keep them open, and their helpers at work, until a collection."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


class Helpers:
    """Threads for work that mostly waits. None of them outlives the block."""

    def __init__(self, count: int, cancel: Callable[[], None]) -> None:
        self._pool, self._cancel = futures.ThreadPoolExecutor(count), cancel
        self._abandoned, self._running = threading.Event(), set[futures.Future[Any]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._abandoned.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        while busy := [x for x in list(self._running) if not x.done()]:
            if kind:  # Otherwise only work that turned out not to be needed is left.
                self._cancel()
            futures.wait(busy, _UNWINDING_SECONDS)

    def start(self, work: Callable[..., Result], *arguments: Any) -> futures.Future[Result]:
        context = contextvars.copy_context()
        context.run(_ABANDONED.set, (*_ABANDONED.get(), self._abandoned))
        self._running.add(future := self._pool.submit(context.run, work, *arguments))
        future.add_done_callback(self._running.discard)
        return future

    @staticmethod
    def wait(future: futures.Future[Result]) -> Result:
        while not (future.done() or futures.wait([future], _UNWINDING_SECONDS / 10).done):
            end_if_abandoned()
        return future.result()


def finishes_by(
    deadline: float | None, work: Callable[[], None], cancel: Callable[[], None]
) -> bool:
    """Run `work` until `time.monotonic()` passes the deadline, or until Ctrl-C, which is raised.

    With a deadline it runs on a thread, since nothing can interrupt a call into native code.
    `cancel` ends whatever that thread may be waiting for.
    """
    if deadline is None:
        work()
        return True
    ended, abandoned, failures = threading.Event(), threading.Event(), list[BaseException]()

    def run() -> None:
        _ABANDONED.set((abandoned,))
        try:
            work()
        except BaseException as error:
            failures.append(error)
        ended.set()

    def keep_cancelling() -> None:
        cancel()
        while not ended.wait(_UNWINDING_SECONDS):  # it may have begun another call
            cancel()

    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[run], name=_THREAD, daemon=True).start()
    try:
        ended.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
    finally:
        if not ended.is_set():
            abandoned.set()
            threading.Thread(target=keep_cancelling, daemon=True).start()
            ended.wait(_UNWINDING_SECONDS)
    if failures and not abandoned.is_set():
        raise failures.pop()
    return not abandoned.is_set()
