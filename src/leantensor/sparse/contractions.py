"""The families that sum over an axis: reductions and the matrix product."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from leantensor.arrays.axes import normalize_axis_tuple
from leantensor.arrays.dtypes import FLOAT64, Array, kind_of
from leantensor.arrays.tables import as_tables
from leantensor.kernels.cpu.segment import reduce_segments
from leantensor.kernels.segment_modes import SUM
from leantensor.sparse.base import SparseArray
from leantensor.sparse.protocols import refuse
from leantensor.sparse.slices import IndexedSlices
from leantensor.sparse.stored import Stored, to_keys
from leantensor.sparse.sums import is_summable
from leantensor.sparse.tensor import SparseTensor

_CHUNK_ELEMENTS = 2**16


def reduction(function: Callable[..., Any], x: SparseArray, axis: Any, keepdims: bool) -> Any:
    stored = x._stored
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim, "axis")
    kept = tuple(1 if number in axes else size for number, size in enumerate(x.shape))
    shape = kept if keepdims else tuple(x.shape[n] for n in range(x.ndim) if n not in axes)
    count = math.prod(x.shape[number] for number in axes)
    if isinstance(x, IndexedSlices) and 0 not in axes:
        rows = Stored(stored.keys, function(stored.values, axes, keepdims=keepdims), shape, 1)
        if function is np.mean and not count:  # every row's mean is NaN, stored or not
            rows = Stored(np.arange(shape[0]), np.full(shape, np.nan, rows.values.dtype), shape, 1)
        return x._from_stored(rows) if len(shape) > 1 else rows.to_dense()

    dtype = function(np.zeros(1, x.dtype)).dtype
    wide = dtype if kind_of(dtype) == "integer" else np.result_type(dtype, FLOAT64)
    if isinstance(x, IndexedSlices) or len(axes) == x.ndim:
        within = axes if isinstance(x, IndexedSlices) else 0
        total = stored.values.sum(within, wide, keepdims=True)
        totals = Stored(np.zeros(1, np.int64), total, kept, stored.rank)
    else:
        is_kept = np.array([number not in axes for number in range(x.ndim)])
        coordinates = stored.coordinates() * is_kept[:, None]
        totals = Stored.summing(
            to_keys(coordinates, kept), stored.values.astype(wide), kept, x.ndim
        )
    if function is np.sum:
        result = totals.holding(totals.values.astype(dtype)).to_dense()
    elif count:
        result = totals.holding((totals.values / float(count)).astype(dtype)).to_dense()
    else:
        result = np.full(shape, np.nan, dtype)
    return result.reshape(shape)[()]


def product(function: Callable[..., Any], x: Any, y: Any) -> Array:
    left = isinstance(x, SparseArray)
    matrix, dense = (x, y) if left else (y, x)
    if not isinstance(matrix, SparseTensor) or matrix.ndim != 2 or isinstance(dense, SparseArray):
        refuse("@ between anything but a 2-D SparseTensor and a dense array")
    dense = np.asarray(dense)
    inner = -min(2, dense.ndim) if left else -1
    if not dense.ndim or dense.shape[inner] != matrix.shape[left]:
        raise ValueError(
            f"shapes {np.shape(x)} and {np.shape(y)} do not match on the axis that @ sums over"
        )
    dtype = function(np.zeros(0, matrix.dtype), np.zeros(0, dense.dtype)).dtype
    matrix = (
        matrix.coalesce()
        if left
        else SparseTensor(matrix.indices[:, ::-1], matrix.values, matrix.shape[::-1]).coalesce()
    )
    rows, columns = map(np.ascontiguousarray, matrix._coordinates)
    table = np.moveaxis(dense, inner, 0).astype(dtype, copy=False)
    weights = np.ascontiguousarray(matrix._values, dtype)
    out = np.zeros((matrix.shape[0], *table.shape[1:]), dtype)
    if is_summable(dtype):
        for result, part in as_tables(out, table) if out.size else ():
            if not reduce_segments(result, part, columns, rows, weights, SUM, by_ids=True):
                raise RuntimeError("the SparseTensor's indices were changed after it was made")
    else:
        step = max(1, _CHUNK_ELEMENTS // max(1, math.prod(table.shape[1:])))
        for chunk in (slice(start, start + step) for start in range(0, len(rows), step)):
            np.add.at(out, rows[chunk], (table[columns[chunk]].T * weights[chunk]).T)
    return np.moveaxis(out, 0, inner)
