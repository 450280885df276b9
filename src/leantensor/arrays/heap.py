"""Keep freed memory mapped for the next tensor: most of a run on new tensors is page faults.

Nothing here has an effect without glibc.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGEST_REUSED_BLOCKS = (128 * 2**20, 32 * 2**20)  # an older glibc allows only the second
_MOST_FREE_BYTES = 2**30  # at the top of the heap
_MOST_SPARE_BYTES = 256 * 2**20
_USUAL_SPARE_BYTES = 64 * 2**20  # enough for the nodes that the audit sends at once

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_trim = getattr(_libc, "malloc_trim", None)


def keep_freed_memory() -> None:
    """This lasts, so it is only for a process of our own."""
    if _libc and _trim:
        any(_libc.mallopt(_M_MMAP_THRESHOLD, size) for size in _LARGEST_REUSED_BLOCKS)
        _libc.mallopt(_M_TRIM_THRESHOLD, _MOST_FREE_BYTES)
        _libc.mallopt(_M_ARENA_MAX, 1)  # Another thread's heap would be unmapped when it is empty.


def give_back_freed_memory() -> None:
    if _trim:
        _trim(0)


class Heap:
    """The worker's. The audit needs the memory while the worker waits."""

    def __init__(self) -> None:
        self._trimmed_bytes = self._largest_run = 0
        keep_freed_memory()

    def give_back_excess(self, tensor_bytes: int) -> None:
        """Keep room for the largest run so far, since a model's layers are mostly alike."""
        self._largest_run = max(self._largest_run, tensor_bytes)
        spare = min(_USUAL_SPARE_BYTES + self._largest_run, _MOST_SPARE_BYTES)
        with suppress(OSError):
            if _trim and _own_bytes() > self._trimmed_bytes + spare:
                give_back_freed_memory()
                self._trimmed_bytes = _own_bytes()


def _own_bytes() -> int:
    with open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
    return (resident - shared) * mmap.PAGESIZE
