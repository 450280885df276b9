"""Finish a piece of work before Ctrl-C, or any other signal's Python handler, can raise."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each answer in an enum, slowly
import threading
from collections.abc import Callable
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())


def uninterrupted(work: Callable[[], object]) -> None:
    """Run `work` wholly or not at all. Signals that arrive meanwhile are handled right after."""
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        work()
        return
    handlers = {x: handler for x in _SIGNALS if callable(handler := _signal.getsignal(x))}
    arrived: dict[int, Any] = {}
    is_holding = True

    def hold(number: int, frame: Any) -> None:
        if is_holding:
            arrived[number] = frame
        else:  # another signal's exception cut the restoring short
            _signal.signal(number, handlers[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, hold)
        work()
    finally:
        is_holding = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)
