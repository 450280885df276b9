"""Gradients of segment reductions, on NumPy arrays.

Sorted by row, the entries make the table's gradient another segment sum: of the upstream gradient's
rows. So it needs no atomics, and accumulates as widely as the forward pass.
"""

from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, INT32, INT64, Array, accumulator_of, native
from leantensor.arrays.layout import new_result
from leantensor.arrays.tables import as_tables
from leantensor.kernels.cpu import segment_gradients
from leantensor.kernels.cpu.bags import number_entries
from leantensor.kernels.cpu.groups import group
from leantensor.kernels.cpu.segment import reduce_segments
from leantensor.kernels.segment_modes import NO_PADDING, SUM
from leantensor.segment.request import (
    IDS,
    SegmentCall,
    as_ids,
    bag_count,
    bag_offsets,
    check_offsets,
    check_rows,
    check_segment_ids,
)


class _GradientEntries(NamedTuple):
    """The checked entries that count: no padding, and none past the last offset."""

    rows: Array
    segments: Array
    weights: Array | None
    kept: Array | slice  # their positions among all entries


def table_gradient(
    grad: Array, data: Array | None, rows: int, request: SegmentCall, sparse: bool
) -> tuple[Array, Array]:
    """The rows that were used, in order, and the gradient: of those if `sparse`, else of all.

    Only max and min need `data`; if given, it sets the dtype.
    """
    entries = _entries(request, rows, len(grad))
    if request.mode in ("max", "min"):
        assert data is not None
        return _extreme_gradient(grad, data, entries, request.mode == "max", sparse)
    factors = _factors(entries, len(grad), request.mode)
    if factors is None:
        used, bounds, segments = group(entries.rows, rows, entries.segments, len(grad))
    else:
        used, bounds, order = group(entries.rows, rows)
        segments, factors = (
            entries.segments[order],
            factors.astype(accumulator_of(grad.dtype))[order],
        )
    if not sparse:  # by row id, so that the kernel also writes the zeros, on all threads
        bounds = np.repeat(used, np.diff(bounds, append=len(segments)))
    out = new_result(
        (len(used) if sparse else rows, *grad.shape[1:]),
        native((grad if data is None else data).dtype),
    )
    for result, upstream in as_tables(out, _with_adjacent_columns(grad)) if out.size else ():
        if not reduce_segments(result, upstream, segments, bounds, factors, SUM, by_ids=not sparse):
            raise RuntimeError("the indices changed while they were being read")
    return used, out


def weights_gradient(grad: Array, data: Array, request: SegmentCall) -> Array:
    entries = _entries(request, len(data), len(grad))
    segments, weights, count = entries.segments, entries.weights, len(grad)
    assert weights is not None
    dots = np.zeros(len(segments))
    for table, upstream in as_tables(data, _with_adjacent_columns(grad)):
        segment_gradients.add_row_dots(dots, table, entries.rows, upstream, segments)
    with np.errstate(all="ignore"):
        if request.mode != "sum":
            # The quotient rule. The result's own dot with `grad` is the weighted sum of the rows'.
            inverse = _inverse_divisors(entries, count, request.mode)
            of_result = (np.bincount(segments, weights * dots, count) * inverse)[segments]
            inverse = inverse[segments]
            dots = (
                dots - of_result * (1 if request.mode == "mean" else weights * inverse)
            ) * inverse
        out = np.zeros(request.weights.size, native(request.weights.dtype))
        out[entries.kept] = dots
    return out.reshape(request.weights.shape)


def _entries(request: SegmentCall, table_rows: int, segment_count: int) -> _GradientEntries:
    rows = np.arange(table_rows) if request.indices is None else as_ids(request.indices)
    if request.grouping == IDS:
        check_segment_ids(request.bounds, segment_count)
        check_rows(rows, table_rows, IDS)
        segments = as_ids(request.bounds)
    else:
        offsets = bag_offsets(request)
        if (numbers := number_entries(rows, table_rows, offsets, bag_count(request))) is None:
            check_offsets(offsets, len(rows))
            check_rows(request.indices, table_rows, request.grouping)
            raise RuntimeError("the indices changed while they were being read")
        segments, rows = numbers, rows[: len(numbers)]
    kept: Array | slice = slice(len(segments))
    if request.padding != NO_PADDING:
        kept = np.flatnonzero(rows != request.padding)
    weights = None if request.weights is None else request.weights.reshape(-1)[kept].astype(FLOAT64)
    return _GradientEntries(rows[kept], segments[kept], weights, kept)


def _inverse_divisors(entries: _GradientEntries, count: int, mode: str) -> Array:
    weights = entries.weights
    if mode == "sqrt_n" and weights is not None:
        weights = weights * weights
    totals = np.bincount(entries.segments, weights, count).astype(FLOAT64)
    divisors = totals if mode == "mean" else np.sqrt(totals)
    return np.asarray(np.divide(1, divisors, out=np.zeros(count), where=divisors != 0))


def _factors(entries: _GradientEntries, count: int, mode: str) -> Array | None:
    """What each entry's row was multiplied by; None for 1."""
    if mode == "sum":
        return entries.weights
    with np.errstate(all="ignore"):
        inverse: Array = _inverse_divisors(entries, count, mode)[entries.segments]
        return inverse if entries.weights is None else inverse * entries.weights


def _with_adjacent_columns(grad: Array) -> Array:
    """`sum().backward()` sends one number spread over all axes. One real row reads far faster."""
    if grad.size and not any(grad.strides):
        return np.broadcast_to(grad[:1].copy(), grad.shape)
    return grad


def _extreme_gradient(
    grad: Array, data: Array, entries: _GradientEntries, largest: bool, sparse: bool
) -> tuple[Array, Array]:
    winners = np.empty(grad.shape, INT32 if len(entries.rows) < 2**31 else INT64)
    by_segment, by_row = group(entries.segments, len(grad)), group(entries.rows, len(data))
    out = np.zeros((len(by_row.ids) if sparse else len(data), *data.shape[1:]), native(data.dtype))
    for result, upstream, winner, table in as_tables(out, grad, winners, data):
        segment_gradients.find_extremes(winner, table, entries.rows, *by_segment, largest)
        segment_gradients.route_to_extremes(
            result, None if sparse else by_row.ids, upstream, winner, entries.segments, *by_row[1:]
        )
    return by_row.ids, out
