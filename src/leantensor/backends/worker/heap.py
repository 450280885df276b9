"""Keep the worker's memory mapped between runs: most of a run on new tensors is page faults."""

from __future__ import annotations

import ctypes
import mmap
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BLOCK = 32 * 2**20  # glibc allows no more
_MOST_SPARE_BYTES = 64 * 2**20  # enough for the nodes that the audit sends at once


class Heap:
    """Does nothing without glibc."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._trim = getattr(libc, "malloc_trim", None)
        self._trimmed_bytes = 0
        if libc and self._trim:
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MOST_SPARE_BYTES)

    def give_back_excess(self) -> None:
        """The audit needs the memory while we wait."""
        with suppress(OSError):
            if self._trim and _own_bytes() > self._trimmed_bytes + _MOST_SPARE_BYTES:
                self._trim(0)
                self._trimmed_bytes = _own_bytes()


def _own_bytes() -> int:
    with open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * mmap.PAGESIZE
