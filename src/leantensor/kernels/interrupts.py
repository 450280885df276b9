"""Finish a piece of work before Ctrl-C, or any other signal's Python handler, can raise."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each answer in an enum, slowly
import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
_Action = ctypes.c_char * 256  # room for any system's `struct sigaction`
_sigaction = None if sys.platform == "win32" else ctypes.PyDLL(None).sigaction


def uninterrupted(work: Callable[[], object]) -> None:
    """Run `work` wholly or not at all. Signals that arrive meanwhile are handled right after."""
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        work()
        return
    handlers = {x: handler for x in _SIGNALS if callable(handler := _signal.getsignal(x))}
    actions = {x: _action_of(x) for x in handlers}
    arrived: dict[int, Any] = {}
    is_holding = True

    def hold(number: int, frame: Any) -> None:
        if is_holding:
            arrived[number] = frame
        else:  # another signal's exception cut the restoring short
            _swap(number, handlers[number], actions[number])
            handlers[number](number, frame)

    try:
        for number in handlers:
            _swap(number, hold, actions[number])
        work()
    finally:
        is_holding = False
        for number, handler in handlers.items():
            _swap(number, handler, actions[number])
        for number, frame in arrived.items():
            handlers[number](number, frame)


def _action_of(number: int) -> Any:
    action = _Action()
    if _sigaction:
        _sigaction(number, None, action)
    return action


def _swap(number: int, handler: Callable[..., Any], action: Any) -> None:
    """Change what Python calls, and not what the system calls: that may be `faulthandler`'s."""
    try:
        _signal.signal(number, handler)
    finally:
        if _sigaction:
            _sigaction(number, action, None)
