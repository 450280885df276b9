"""Huge pages for big tables: a random row then costs one cache miss, not a page walk as well."""

import ctypes
import mmap
import sys

_HUGE_PAGE = 2 * 2**20


def prefer_huge_pages(address: int, size: int) -> None:
    """Advise the system, as NumPy does for its own arrays. It works on memory not yet touched."""
    if sys.platform == "linux" and size >= 2 * _HUGE_PAGE:
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
