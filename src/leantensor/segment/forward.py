"""Segment reductions of NumPy arrays. The kernel finds bad values; errors are worded after."""

import numpy as np

from leantensor.arrays.dtypes import Array, kind_of, native
from leantensor.arrays.layout import new_result
from leantensor.arrays.tables import as_tables
from leantensor.kernels.cpu.groups import group
from leantensor.kernels.cpu.scatter import MOST_TOTALS_AN_ID, scatter_sum
from leantensor.kernels.cpu.segment import reduce_segments
from leantensor.kernels.segment_modes import NO_PADDING
from leantensor.segment.checks import MODES
from leantensor.segment.request import (
    IDS,
    LOOKUP,
    MOST_SEGMENTS,
    SegmentCall,
    as_ids,
    bag_count,
    bag_offsets,
    check_offsets,
    check_rows,
    check_segment_ids,
)


def reduce(data: Array, request: SegmentCall) -> Array:
    indices = None if request.indices is None else as_ids(request.indices)
    weights = None if request.weights is None else np.ascontiguousarray(request.weights).reshape(-1)
    if request.grouping == IDS:
        out = _reduce_by_ids(data, indices, weights, request)
    else:
        offsets = bag_offsets(request)
        out = None
        if not (len(offsets) and offsets[0]):
            out = _launch(data, indices, offsets, weights, bag_count(request), request)
        if request.bounds is not None and (out is None or not out.size):
            check_offsets(request.bounds, request.indices.size)
    if request.indices is not None and (out is None or not out.size):
        check_rows(request.indices, len(data), request.grouping)
    if out is None:
        raise RuntimeError("the indices changed while they were being read")
    return out


def _reduce_by_ids(
    data: Array, indices: Array | None, weights: Array | None, request: SegmentCall
) -> Array | None:
    ids, segments = as_ids(request.bounds), request.segments
    is_narrow_sum = len(ids) and data.size == len(data) > 0 and request.mode == "sum"
    if is_narrow_sum and (out := _sum_numbers(data, indices, ids, weights, segments)) is not None:
        return out
    if len(ids) and data.size:
        # Take the ids to be sorted, as they mostly are: the kernel notices if they are not.
        guess = int(ids[-1]) + 1 if segments is None else segments
        if 0 <= ids[0] <= ids[-1] < guess <= MOST_SEGMENTS:
            out = _launch(data, indices, ids, weights, guess, request)
            if out is not None:
                return out
    segments = check_segment_ids(request.bounds, segments)
    distinct, starts, order = group(ids, segments)
    ordered = np.repeat(distinct, np.diff(starts, append=len(ids)))
    indices = order if indices is None else indices[order]
    return _launch(
        data, indices, ordered, None if weights is None else weights[order], segments, request
    )


def _sum_numbers(
    data: Array, indices: Array | None, ids: Array, weights: Array | None, segments: int | None
) -> Array | None:
    """Rows of one float need no sort. None leaves the call, and any error, to the general way."""
    segments = int(ids.max()) + 1 if segments is None else segments
    if kind_of(data.dtype) != "float" or not 0 < segments <= MOST_TOTALS_AN_ID * len(ids):
        return None
    out = np.empty(segments, native(data.dtype))
    if not scatter_sum(out, data.reshape(-1), indices, ids, weights):
        return None
    return out.reshape(segments, *data.shape[1:])


def _launch(
    data: Array,
    indices: Array | None,
    bounds: Array,
    weights: Array | None,
    segments: int,
    request: SegmentCall,
) -> Array | None:
    out = new_result((segments, *data.shape[1:]), data.dtype)
    padding = NO_PADDING if request.grouping == LOOKUP else request.padding
    mode, by_ids = MODES[request.mode], request.grouping == IDS
    for result, table in as_tables(out, data) if out.size else ():
        if not reduce_segments(result, table, indices, bounds, weights, mode, padding, by_ids):
            return None
    return out
