"""How each family of operations acts on sparse operands. `function` is NumPy's own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.sparse.base import SparseArray
from leantensor.sparse.joins import join
from leantensor.sparse.slices import IndexedSlices
from leantensor.sparse.stored import Stored, align
from leantensor.sparse.tensor import SparseTensor

Function = Callable[..., Any]


def zero_preserving(function: Function, x: SparseArray, **options: Any) -> SparseArray:
    return x._from_stored(x._stored.holding(function(x._stored.values, **options)))


def densifying(function: Function, x: SparseArray) -> Any:
    return _on_dense(function, x)


def union(function: Function, x: Any, y: Any) -> Any:
    if not (isinstance(x, SparseArray) and isinstance(y, SparseArray)):
        return _on_dense(function, x, y)
    shape = _common_shape(x, y)
    a, b = align(x._stored.broadcast_to(shape), y._stored.broadcast_to(shape))
    spare = a.values if a.keys is not x._stored.keys and a.values.flags.owndata else None
    return _wrap(a.holding(_reusing(spare, function, a.values, b.values)), x, y)


def intersection(function: Function, x: Any, y: Any) -> SparseArray:
    shape = _common_shape(x, y)
    if isinstance(x, SparseArray) and isinstance(y, SparseArray):
        a, b = join(x._stored, y._stored, shape)
        return _wrap(a.holding(function(a.values, b.values)), x, y)
    if isinstance(x, SparseArray):
        return _at_entries(function, x._stored.broadcast_to(shape), y, x)
    return _at_entries(lambda b, a: function(a, b), y._stored.broadcast_to(shape), x, y)


def division(function: Function, x: Any, y: Any) -> Any:
    if isinstance(y, SparseArray):
        return _on_dense(function, x, y)
    shape = _common_shape(x, y)
    dividend = x._stored.broadcast_to(shape)
    if (gained := _where_zero_is_lost(function, dividend, y)) is not None:
        dividend = align(dividend, gained)[0]
    return _at_entries(function, dividend, y, x)


def _where_zero_is_lost(function: Function, dividend: Stored, divisor: Any) -> Stored | None:
    """The entries at which 0 divided by the divisor is not simply 0."""
    if isinstance(divisor, np.ndarray):  # a broadcast view is looked at once
        divisor = divisor[(*(slice(None if step else 1) for step in divisor.strides), ...)]
    with np.errstate(all="ignore"):
        lost = np.asarray(
            (function(np.zeros((), dividend.values.dtype), divisor) != 0) | (divisor == 0)
        )
    if not lost.any():
        return None
    shape, rank = dividend.shape, dividend.rank
    lost = lost.reshape((1,) * (len(shape) - lost.ndim) + lost.shape)
    lost = np.asarray(lost.any(axis=tuple(range(rank, len(shape)))))
    keys = np.flatnonzero(lost)
    marks = Stored(keys, np.zeros(len(keys), np.bool_), lost.shape, rank).broadcast_to(shape[:rank])
    return Stored(marks.keys, np.broadcast_to(False, (len(marks.keys), *shape[rank:])), shape, rank)


def _at_entries(function: Function, stored: Stored, dense: Any, like: SparseArray) -> SparseArray:
    # A Python number stays one, so that it takes the array's dtype as it would in NumPy.
    other = stored.pick(dense) if isinstance(dense, np.ndarray) else dense
    return _wrap(stored.holding(function(stored.values, other)), like)


def _on_dense(function: Function, *operands: Any) -> Any:
    dense = [x.to_dense() if isinstance(x, SparseArray) else x for x in operands]
    spare = next(new for new, old in zip(dense, operands, strict=True) if new is not old)
    return _reusing(spare, function, *dense)


def _reusing(spare: Array | None, function: Function, *operands: Any) -> Any:
    """`function(*operands)`, written over the temporary `spare` if the result fits it."""
    if spare is not None and spare.ndim and spare.shape == _common_shape(*operands):
        samples = (np.empty(0, x.dtype) if isinstance(x, np.ndarray) else x for x in operands)
        if function(*samples).dtype == spare.dtype:
            return function(*operands, out=spare)
    return function(*operands)


def _common_shape(*operands: Any) -> tuple[int, ...]:
    """As `np.broadcast_shapes`, which refuses shapes that could not be allocated."""
    shapes = [getattr(x, "shape", ()) for x in operands]
    ndim = max(map(len, shapes))
    axes = [
        set(sizes) - {1}
        for sizes in zip(*((1,) * (ndim - len(x)) + x for x in shapes), strict=True)
    ]
    if any(len(sizes) > 1 for sizes in axes):
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
    return tuple(min(sizes, default=1) for sizes in axes)


def _wrap(stored: Stored, *like: SparseArray) -> SparseArray:
    if all(isinstance(x, IndexedSlices) for x in like):
        return IndexedSlices._from_stored(stored.by_row())
    return SparseTensor._from_stored(stored.by_element())
