"""Unite and intersect two arrays of increasing int64 keys."""

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, load
from leantensor.kernels.cpu.base.vectors import lane_bits, lowest_bit

_LANES = 8


def intersect(a: Array, b: Array) -> tuple[Array, Array]:
    """Where the keys that both have stand in `a`, and in `b`."""
    a_cuts, b_cuts, common = _plan(a, b)
    in_a, in_b = np.empty((2, common[-1]), INT64)
    _match(len(common) - 1, a, b, a_cuts, b_cuts, common, in_a, in_b)
    return in_a, in_b


def unite(a: Array, a_values: Array, b: Array, b_values: Array) -> tuple[Array, Array, Array]:
    """All keys, and each side's values there, or 0. Values are flat, and 1 to 8 bytes wide."""
    a_cuts, b_cuts, common = _plan(a, b)
    starts = a_cuts + b_cuts - common
    keys = np.empty(starts[-1], INT64)
    x, y = np.empty(len(keys), a_values.dtype), np.empty(len(keys), b_values.dtype)
    values = (np.ascontiguousarray(a_values), np.ascontiguousarray(b_values), x, y)
    bits = (array.view(f"i{array.itemsize}") for array in values)
    _unite(len(starts) - 1, a, b, a_cuts, b_cuts, starts, keys, *bits)
    return keys, x, y


def _plan(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """Cut both at the same keys, and count the common keys before each cut."""
    longer = a if len(a) > len(b) else b
    tasks = count_tasks(a.nbytes + b.nbytes, 64)
    pivots = longer[np.arange(1, tasks) * len(longer) // tasks]
    # Sorted, so that even keys which their owner changed behind our back give cuts in order.
    a_cuts, b_cuts = (
        np.sort([0, *np.searchsorted(x, pivots), len(x)]).astype(INT64) for x in (a, b)
    )
    common = np.zeros(tasks + 1, INT64)
    _match(tasks, a, b, a_cuts, b_cuts, common, None, None)
    return a_cuts, b_cuts, np.cumsum(common)


@kernel
def _match(
    task: int, a: Pointer, b: Pointer, a_cuts: Pointer, b_cuts: Pointer, common: Pointer,
    in_a: Pointer | None, in_b: Pointer | None,
) -> None:  # fmt: skip
    """Count a task's common keys, or with `in_a` and `in_b` list them."""
    i, i_end, j, j_end = a_cuts[task], a_cuts[task + 1], b_cuts[task], b_cuts[task + 1]
    found = 0 if in_a is None else common[task]
    while i < i_end and j < j_end:
        # Every key of one block against every key of the other; then the lower block moves on.
        step, hits = 1, np.int64(a[i] == b[j])
        if i + _LANES <= i_end and j + _LANES <= j_end:
            block = load(a + i, _LANES)
            equal = block == b[j]
            for offset in range(1, _LANES):
                equal |= block == b[j + offset]
            step, hits = _LANES, lane_bits(equal)
        while hits:
            if in_a is not None and in_b is not None:
                position, other = i + lowest_bit(hits), j
                while b[other] != a[position]:
                    other += 1
                in_a[found], in_b[found] = position, other
            found += 1
            hits &= hits - 1
        a_last, b_last = a[i + step - 1], b[j + step - 1]
        i += step * (a_last <= b_last)
        j += step * (b_last <= a_last)
    if in_a is None:
        common[task + 1] = found


@kernel
def _unite(
    task: int, a: Pointer, b: Pointer, a_cuts: Pointer, b_cuts: Pointer, starts: Pointer,
    keys: Pointer, a_values: Pointer, b_values: Pointer, x: Pointer, y: Pointer,
) -> None:  # fmt: skip
    i, i_end, j, j_end = a_cuts[task], a_cuts[task + 1], b_cuts[task], b_cuts[task + 1]
    out, end = starts[task], starts[task + 1]
    while i < i_end and j < j_end and out < end:
        # No branch: which side is next cannot be predicted.
        a_key, b_key = a[i], b[j]
        from_a, from_b = np.int64(a_key <= b_key), np.int64(b_key <= a_key)
        keys[out], x[out], y[out] = min(a_key, b_key), a_values[i] & -from_a, b_values[j] & -from_b
        i, j, out = i + from_a, j + from_b, out + 1
    for rest in range(min(i_end - i, end - out)):
        keys[out + rest], x[out + rest], y[out + rest] = a[i + rest], a_values[i + rest], 0
    for rest in range(min(j_end - j, end - out)):
        keys[out + rest], x[out + rest], y[out + rest] = b[j + rest], 0, b_values[j + rest]
