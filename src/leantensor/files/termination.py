"""Finish in good order when the process is told to end."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class TerminationError(KeyboardInterrupt):
    """It is handled wherever Ctrl-C is."""


@contextmanager
def interrupted_by_termination() -> Iterator[list[int]]:
    """SIGTERM or SIGHUP raises TerminationError. Gives the list of those received.

    A signal that the program handles or ignores is left alone. Python sees a signal only once
    native code returns.
    """
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second one must not cut the cleaning short.
            raise TerminationError(f"it was ended by {signal.Signals(number).name}")

    is_main = threading.current_thread() is threading.main_thread()
    caught = [x for x in _SIGNALS if is_main and _is_unhandled(x)]
    try:
        for number in caught:
            signal.signal(number, unwind)
        yield received
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Let `finally` blocks remove half-written files, and then end the process by the signal."""
    received: list[int] = []
    try:
        with interrupted_by_termination() as received:
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


def _is_unhandled(number: int) -> bool:
    """`signal.getsignal` does not know of a handler that `faulthandler` or a library has set."""
    ask = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return signal.getsignal(number) == signal.SIG_DFL and not ask(number)
