"""The commonest calls, with as little Python as possible.

Between two calls the caches go cold, and the general path then costs 0.2 ms: more than the whole
of a small call in torch. This path only accepts or declines; errors come from that one.
"""

import ctypes
import sys
from functools import cache, lru_cache
from typing import Any

import numpy as np

from leantensor.arrays.checks import FLOATS
from leantensor.arrays.dtypes import INT32, INT64, Array, DType, named_dtype
from leantensor.arrays.tensors import plain_address
from leantensor.arrays.views import address_of, as_numpy
from leantensor.dispatch.tracing import may_bypass_torch
from leantensor.kernels.cpu.scatter import MOST_TOTALS_AN_ID, prepare_scatter
from leantensor.kernels.cpu.segment import prepare_reduction, reduce_giants
from leantensor.kernels.segment_modes import MAX, MIN, NO_PADDING
from leantensor.segment.checks import MODES
from leantensor.segment.request import CLOSED_OFFSETS, IDS, LOOKUP, MOST_SEGMENTS, ROWS


def reduce_at_once(
    table: Any, indices: Any, bounds: Any, weights: Any, segments: Any,
    grouping: str, mode: str, padding: Any = None, sparse: bool = False,
) -> Any:  # fmt: skip
    """The result for valid, contiguous CPU arrays of floats; otherwise None."""
    if type(table) is np.ndarray:
        address, torch, wants_gradient = _array_address, None, False
    elif (torch := sys.modules.get("torch")) and may_bypass_torch(torch):
        address = plain_address
    else:
        return None
    table_at = address(table)
    indices_at = 0 if indices is None and grouping == IDS else address(indices) or None
    bounds_at = 0 if grouping in (ROWS, LOOKUP) else address(bounds) or None
    weights_at = 0 if weights is None else address(weights) or None
    if not table_at or indices_at is None or bounds_at is None or weights_at is None:
        return None
    shape, listed = table.shape, bounds.shape if indices is None else indices.shape
    if torch and (wants_gradient := torch.is_grad_enabled()):
        wants_gradient = table.requires_grad
        if weights_at and weights.requires_grad:
            return None
    prepared = _prepare(
        table.dtype, indices.dtype if indices_at else None, bounds.dtype if bounds_at else None,
        weights.dtype if weights_at else None, shape[1:] if shape else None,
        mode, padding is not None and grouping != LOOKUP, grouping == IDS,
    )  # fmt: skip
    if prepared is None or (weights_at and weights.shape != listed):
        return None
    (launch, row_bytes, item_bytes, bound_type, dtypes), rows = prepared, shape[0]
    if padding is None:
        padding = NO_PADDING
    elif type(padding) is not int or not 0 <= padding < rows:
        return None

    if not bounds_at:
        if grouping == ROWS and len(listed) != 2:
            return None
        segments, length = listed if grouping == ROWS else (indices.numel(), 1)
        offsets = _even_offsets(segments, length)
        count, bounds_at, bound_count = segments * length, address_of(offsets), segments
    else:
        if len(listed) != 1 or bounds.ndim != 1:
            return None
        offsets, count, bound_count = None, listed[0], bounds.shape[0]
        if grouping != IDS:
            if bound_type.from_address(bounds_at).value:
                return None
            segments = bound_count - (grouping == CLOSED_OFFSETS)
        elif bound_count != count or not (indices_at or count == rows):
            return None
        elif segments is None or len(shape) > 1:
            # They are mostly sorted. If three of them do not show otherwise, the kernel will.
            ids = ctypes.cast(bounds_at, ctypes.POINTER(bound_type))
            if not ids[0] <= ids[count // 2] <= ids[count - 1]:
                return None
            segments = ids[count - 1] + 1 if segments is None else segments
    if type(segments) is not int or not 0 < segments <= MOST_SEGMENTS:
        return None
    if len(shape) == 1 and segments > MOST_TOTALS_AN_ID * count:
        return None

    result = (*listed, *shape[1:]) if grouping == LOOKUP else (segments, *shape[1:])
    if torch:
        out = table.new_empty(result)
        out_at = out.data_ptr()
    else:
        out_at = address_of(out := np.empty(result, table.dtype))
    if len(shape) == 1:
        words = (out_at, table_at, indices_at, bounds_at, weights_at, segments, rows, count)
        giants: Any = [] if launch(*words, item_bytes) else None
    else:
        giants = launch(
            out_at, table_at, indices_at, bounds_at, weights_at,
            segments, rows, count, bound_count, row_bytes, row_bytes, item_bytes, padding,
        )  # fmt: skip
    if giants is None or (
        giants and not _finish(giants, out, table, indices, weights, mode, padding)
    ):
        return None
    if not wants_gradient:
        return out
    settings = (segments, grouping, mode, padding)
    return _attaching()(table, indices, bounds, weights, (out, settings, sparse, dtypes, offsets))


def _array_address(value: Any) -> int:
    is_plain = type(value) is np.ndarray and value.flags.c_contiguous and value.size
    return address_of(value) if is_plain else 0


def _finish(
    giants: Any, out: Any, table: Any, indices: Any, weights: Any, mode: str, padding: int
) -> bool:
    ids, factors = (
        None if x is None else as_numpy(x, "ids").reshape(-1) for x in (indices, weights)
    )
    result, source = as_numpy(out, "the result"), as_numpy(table, "the table")
    return reduce_giants(giants, result, source, ids, factors, MODES[mode], padding)


@cache
def _attaching() -> Any:
    from leantensor.segment.shortcut_gradient import attach_gradient  # it imports torch

    return attach_gradient


@lru_cache(maxsize=8)
def _even_offsets(bags: int, length: int) -> Array:
    return np.asarray(np.arange(bags, dtype=INT64) * length)


@lru_cache(maxsize=256)
def _prepare(
    table: Any, indices: Any, bounds: Any, weights: Any, row: tuple[int, ...] | None,
    mode: str, padded: bool, by_ids: bool,
) -> tuple[Any, int, int, Any, tuple[DType | None, ...]] | None:  # fmt: skip
    names = [
        str(x).removeprefix("torch.")
        for x in (table, indices, INT64 if bounds is None else bounds, weights)
    ]
    if not (
        mode in MODES
        and names[0] in FLOATS
        and {*names[1:3]} <= {"int32", "int64", "None"}
        and (weights is None or (names[3] in FLOATS and MODES[mode] not in (MAX, MIN)))
        and row is not None
    ):
        return None
    values, starts = named_dtype(names[0]), named_dtype(names[2])
    ids, factors = (None if name == "None" else named_dtype(name) for name in names[1::2])
    launch: Any
    if not row and by_ids and mode == "sum":
        launch, width = prepare_scatter(values, values, ids, starts, factors), 1
    elif len(row) == 1 and not (row[0] == 1 and by_ids):  # one column is scattered too
        width = row[0]
        launch = prepare_reduction(
            values, values, ids, starts, factors, width, False, MODES[mode], padded, by_ids
        )
    else:
        return None
    bound_type = ctypes.c_int32 if starts == INT32 else ctypes.c_int64
    dtypes = (values, ids, starts, factors)
    return launch, width * values.itemsize, values.itemsize, bound_type, dtypes
