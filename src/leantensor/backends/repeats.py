"""Run a model again and again, to catch a race."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from leantensor.graph.wire import bytes_of

_MOST_RUNS, _MOST_KEPT = 300, 8
_MOST_SLOWDOWN = 6


def distinct_results(
    run: Callable[[], dict[str, Any]], watched: Collection[str], seconds: float
) -> list[dict[str, Any]]:
    """The first result, then those whose `watched` outputs differ from all before them."""
    start, worked = time.perf_counter(), time.process_time()
    kept = [run()]
    for runs in range(1, _MOST_RUNS if watched else 0):
        # Time in which other programs had the cores hardly counts, or a busy machine would hide it.
        waited = time.perf_counter() - start
        spent = min(waited, max(time.process_time() - worked, waited / _MOST_SLOWDOWN))
        if spent * (runs + 1) / runs >= seconds or len(kept) == _MOST_KEPT:
            break
        result = run()
        if not any(all(_same_bytes(result[x], old[x]) for x in watched) for old in kept):
            kept.append(result)
    return kept


def _same_bytes(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same_bytes, a, b))
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return repr(a) == repr(b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return np.array_equal(a, b) if a.dtype.hasobject else np.array_equal(bytes_of(a), bytes_of(b))
