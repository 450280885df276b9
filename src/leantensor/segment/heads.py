"""Segment reductions whose weights have a column for each head, as attention's do.

Contiguous float sums on the CPU have kernels of their own. All else is done a head at a time.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import INT64, Array, kind_of, native
from leantensor.arrays.layout import new_result
from leantensor.dispatch.front_ends import standard_for
from leantensor.kernels.cpu import heads as kernels
from leantensor.kernels.cpu.groups import group
from leantensor.segment import backward, forward
from leantensor.segment.request import IDS, SegmentCall, as_ids, check_rows, check_segment_ids


def has_heads(request: SegmentCall) -> bool:
    return request.grouping == IDS and request.weights is not None and request.weights.ndim > 1


def by_head(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function(*arguments, request)` take weights with heads.

    It returns an array, or the rows that were used and an array.
    """

    def for_each_head(*arguments: Any) -> Any:
        *given, request = arguments
        if not has_heads(request):
            return function(*arguments)
        heads, results = request.weights.shape[1:], []
        for head in itertools.product(*map(range, heads)):
            own = (slice(None), *head)
            parts = (x[own] if hasattr(x, "ndim") and x.ndim else x for x in given)
            results.append(function(*parts, request._replace(weights=request.weights[own])))
        if isinstance(results[0], tuple):
            return results[0][0], _joined([values for _, values in results], heads)
        return _joined(results, heads)

    return for_each_head


def _joined(parts: list[Any], heads: tuple[int, ...]) -> Any:
    stacked, (count, *rest) = standard_for(parts[0]).module.stack(parts, 1), parts[0].shape
    return stacked.reshape((count, *heads, *rest))


def reduce(data: Array, request: SegmentCall) -> Array:
    if not _has_kernel(request, data):
        return np.asarray(by_head(forward.reduce)(data, request))
    segments = check_segment_ids(request.bounds, request.segments)
    rows = _checked_rows(request, len(data))
    return _add_up(data, rows, as_ids(request.bounds), segments, request.weights, data.dtype)


def table_gradient(grad: Array, data: Array | None, rows: int, request: SegmentCall) -> Array:
    """The dense one: the same sum, with the roles of indices and segment ids exchanged."""
    grad = _dense(grad, request)
    if not _has_kernel(request, grad):
        dense = by_head(
            lambda grad, data, rows, own: backward.table_gradient(grad, data, rows, own, False)[1]
        )
        return np.asarray(dense(grad, data, rows, request))
    check_segment_ids(request.bounds, len(grad))
    targets = np.arange(rows) if request.indices is None else _checked_rows(request, rows)
    dtype = (grad if data is None else data).dtype
    return _add_up(grad, as_ids(request.bounds), targets, rows, request.weights, dtype)


def weights_gradient(grad: Array, data: Array, request: SegmentCall) -> Array:
    grad, weights = _dense(grad, request), request.weights
    if not (_has_kernel(request, data) and grad.size):
        return np.asarray(by_head(backward.weights_gradient)(grad, data, request))
    check_segment_ids(request.bounds, len(grad))
    out, rows = np.empty(weights.shape, native(weights.dtype)), _checked_rows(request, len(data))
    table, upstream = _as_heads(data, weights), _as_heads(grad, weights)
    kernels.dot_rows(out, table, rows, upstream, as_ids(request.bounds))
    return out


def _dense(grad: Array, request: SegmentCall) -> Array:
    """`sum().backward()` sends a broadcast. A copy of it beats a pass for each head."""
    return np.ascontiguousarray(grad) if has_heads(request) else grad


def _has_kernel(request: SegmentCall, table: Array) -> bool:
    return bool(
        has_heads(request)
        and request.mode == "sum"
        and kind_of(table.dtype) == kind_of(request.weights.dtype) == "float"
        and table.flags.c_contiguous
        and table.size
        and request.weights.size
    )


def _checked_rows(request: SegmentCall, rows: int) -> Any:
    if request.indices is None:
        return None
    check_rows(request.indices, rows, IDS)
    return as_ids(request.indices)


def _as_heads(table: Array, weights: Array) -> Array:
    return table.reshape(len(table), math.prod(weights.shape[1:]), -1)


def _add_up(
    table: Array, rows: Array | None, ids: Array, count: int, weights: Array, dtype: Any
) -> Array:
    out, everyone = new_result((count, *table.shape[1:]), dtype), np.arange(count + 1)
    if (ids[1:] >= ids[:-1]).all():
        order, offsets = (
            None,
            ids.searchsorted(everyone.astype(ids.dtype if count < 2**31 else INT64)),
        )
    else:
        distinct, starts, order = group(ids, count)
        offsets = np.append(starts, len(ids))[distinct.searchsorted(everyone)]
    result, source = _as_heads(out, weights), _as_heads(table, weights)
    kernels.add_weighted(result, source, rows, np.ascontiguousarray(weights), order, offsets)
    return out
