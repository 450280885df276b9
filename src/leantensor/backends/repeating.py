"""Run a graph again and again, to catch a race."""

import time
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from leantensor.backends.interface import Backend
from leantensor.graph.structure import Graph, Value

_MOST_RUNS, _MOST_KEPT = 300, 8


def run_distinct(
    backend: Backend,
    graph: Graph,
    feeds: Mapping[str, Value],
    outputs: Sequence[str] | None,
    watched: Collection[str],
    seconds: float,
) -> list[dict[str, Value]]:
    """The first result, then those whose `watched` outputs differ from all before them."""
    session = backend.prepare(graph, outputs, purpose="racing" if seconds else "once")
    start = time.perf_counter()
    kept = [session.run(feeds)]
    for runs in range(1, _MOST_RUNS if watched else 0):
        if (time.perf_counter() - start) * (runs + 1) / runs > seconds or len(kept) == _MOST_KEPT:
            break
        result = session.run(feeds)
        if not any(all(_same_bytes(result[x], old[x]) for x in watched) for old in kept):
            kept.append(result)
    return kept


def _same_bytes(a: Value, b: Value) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same_bytes, a, b))
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return repr(a) == repr(b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return bool(a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes())
