"""How a process ended."""

from __future__ import annotations

import signal

_FIRST_WINDOWS_FAULT = 0xC0000000


def is_crash(status: int) -> bool:
    return status < 0 or status >= _FIRST_WINDOWS_FAULT


def describe_exit(status: int) -> str:
    if status >= _FIRST_WINDOWS_FAULT:
        return f"exception {status:#X}"
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"exit status {status}"
