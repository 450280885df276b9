"""Stop waiting for work at a deadline, even in the middle of one long call."""

import contextvars
import ctypes
import threading
import time
from collections.abc import Callable

_UNWINDING_SECONDS = 0.5


class _Stop(BaseException):
    pass


def finishes_by(
    deadline: float | None, work: Callable[[], None], cancel: Callable[[], None]
) -> bool:
    """Run `work` until `time.monotonic()` passes the deadline, or until Ctrl-C, which is raised.

    With a deadline it runs on a thread, since nothing can interrupt a call into native code.
    That thread is told to unwind as soon as it runs Python again, and `cancel` hastens that.
    """
    if deadline is None:
        work()
        return True
    ended, failures = threading.Event(), list[BaseException]()

    def run() -> None:
        try:
            work()
        except BaseException as error:
            failures.append(error)
        finally:
            ended.set()

    def stop() -> None:
        while not ended.is_set():  # once is not enough: a destructor or a callback may swallow it
            target = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(target, ctypes.py_object(_Stop))
            cancel()
            ended.wait(2 * _UNWINDING_SECONDS)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
    thread.start()
    try:
        ended.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
    finally:
        if not (has_ended := ended.is_set()):
            threading.Thread(target=stop, daemon=True).start()
            ended.wait(_UNWINDING_SECONDS)
    if has_ended and failures:
        raise failures.pop()
    return has_ended
