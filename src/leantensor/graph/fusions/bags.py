"""The segment kernel under ONNX's rules for indices."""

from typing import TypeGuard

import ml_dtypes
import numpy as np

from leantensor.arrays.dtypes import INT32, INT64, Array
from leantensor.arrays.tables import as_tables
from leantensor.kernels.cpu.segment import reduce_segments
from leantensor.kernels.segment_modes import MAX, MEAN, SUM
from leantensor.program.values import Value
from leantensor.segment.request import as_ids

MODES = {"ReduceSum": SUM, "ReduceMean": MEAN, "ReduceMax": MAX}

_WIDE_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_FLOATS = (*_WIDE_FLOATS, np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


def is_integers(value: Value, rank: int | None = None) -> TypeGuard[Array]:
    return (
        isinstance(value, np.ndarray)
        and value.dtype in (INT64, INT32)
        and rank in (None, value.ndim)
    )


def is_true(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1 and value.item() is True


def is_table(value: Value) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype in _FLOATS and value.ndim > 0


def reduce_bags(
    table: Array, indices: Array, bounds: Array, mode: int, weights: Array | None = None
) -> Array | None:
    """Row `i` reduces the rows at `indices[bounds[i]:bounds[i + 1]]`, or is 0 if there are none.

    None if an index is out of range, the bounds decrease or leave the indices, or the kernel
    would not give what separate nodes give.
    """
    if not table.size or len(bounds) < 2:
        return None
    if weights is not None:
        # A Mul node rounds each product, which shows in a narrow type; the kernel does not.
        if mode != SUM or table.dtype not in _WIDE_FLOATS or weights.dtype != table.dtype:
            return None
        weights = np.ascontiguousarray(weights)
    indices, bounds = as_ids(indices), as_ids(bounds)
    out = np.empty((len(bounds) - 1, *table.shape[1:]), table.dtype)

    def launch(rows: Array) -> bool:
        return all(
            reduce_segments(result, part, rows, bounds, weights, mode)
            for result, part in as_tables(out, table)
        )

    # The kernel rejects negative indices, so only a graph that has some pays for wrapping them.
    if not launch(indices) and not launch(indices + (indices < 0) * len(table)):
        return None
    # Products that overflow in opposite directions make a NaN only if each one is rounded.
    return None if weights is not None and np.isinf(out).any() else out
