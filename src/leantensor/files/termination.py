"""Let `finally` blocks remove half-written files when the process is told to end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Terminated(BaseException):
    pass


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """SIGTERM or SIGHUP leaves the block as an exception would, and then ends the process.

    A signal that the program handles or ignores is left alone. Keep the block short: Python sees
    a signal only once native code returns.
    """
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second one must not cut the cleaning short.
            raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    caught = [x for x in _SIGNALS if is_main and signal.getsignal(x) == signal.SIG_DFL]
    try:
        for number in caught:
            signal.signal(number, unwind)
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
