"""Pair the entries that two sparse arrays both store, without expanding a broadcast."""

import numpy as np

from leantensor.kernels.cpu.key_sets import intersect
from leantensor.sparse.stored import Shape, Stored, check_entry_count, have_same_keys, to_keys


def join(a: Stored, b: Stored, shape: Shape) -> tuple[Stored, Stored]:
    """Both, broadcast to `shape`, with only the keys that they have in common."""
    if not (a.rank == b.rank and a.keeps_rows_in(shape) and b.keeps_rows_in(shape)):
        a, b = a.with_leading_axes(len(shape)), b.with_leading_axes(len(shape))
        if a.shape != b.shape:
            return _join_on_shared_axes(a, b, shape)
    a, b = a.broadcast_to(shape), b.broadcast_to(shape)
    if have_same_keys(a, b):
        return a, b
    in_a, in_b = intersect(a.keys, b.keys)
    common = Stored(a.keys[in_a], a.values[in_a], shape, a.rank)
    return common, common.holding(b.values[in_b])


def _join_on_shared_axes(a: Stored, b: Stored, shape: Shape) -> tuple[Stored, Stored]:
    shared = [axis for axis in range(len(shape)) if a.shape[axis] == b.shape[axis]]
    a_at, b_at = a.coordinates(), b.coordinates()
    a_keys, b_keys = (to_keys(at[shared], [shape[axis] for axis in shared]) for at in (a_at, b_at))
    order = np.argsort(b_keys)
    starts, stops = (np.searchsorted(b_keys[order], a_keys, side) for side in ("left", "right"))
    counts = stops - starts
    check_entry_count(int(counts.sum()), shape)
    in_a = np.repeat(np.arange(len(a_keys)), counts)
    in_b = order[np.arange(len(in_a)) + np.repeat(stops - np.cumsum(counts), counts)]
    keys = to_keys(a_at[:, in_a] | b_at[:, in_b], shape)  # on each axis they agree, or one is 0
    by_key = np.argsort(keys)
    common = Stored(keys[by_key], a.values[in_a[by_key]], shape, len(shape))
    return common, common.holding(b.values[in_b[by_key]])
