"""Segment reductions in standard operations. They gather the rows, and check no values."""

import math
from typing import Any, NamedTuple

from leantensor.arrays.checks import FLOATS
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.standard import Standard, trailing
from leantensor.kernels.segment_modes import NO_PADDING
from leantensor.segment.request import CLOSED_OFFSETS, IDS, LOOKUP, ROWS, SegmentCall, bag_count


class SegmentEntries(NamedTuple):
    """Flat arrays. An entry that does not count goes to a spare segment after the last."""

    rows: Any  # None: entry i is row i
    segments: Any
    weights: Any
    count: Any  # of segments, without the spare one


def reduce(xp: Standard, data: Any, sparse: bool, request: SegmentCall) -> Any:
    if request.grouping == LOOKUP:
        return xp.take(data, xp.cast(request.indices, "int64"), sparse, request.padding)
    if request.grouping == ROWS and request.mode not in ("max", "min"):
        return _reduce_even_bags(xp, data, sparse, request)
    entries = list_entries(xp, request, request.segments)
    values = _gathered(xp, data, entries, sparse)
    if request.mode in ("max", "min"):
        return xp.cast_like(_chosen(xp, values, xp.constant(values), entries, request.mode), data)
    if entries.weights is not None:
        if request.padding != NO_PADDING or request.grouping == CLOSED_OFFSETS:
            values = xp.where(_counts(entries, values), values, 0)  # for the weights' gradient
        values = values * trailing(xp.cast_like(entries.weights, values), values.ndim)
    totals = _add_up(xp, values, entries)
    if request.mode != "sum":
        divisors = _divisors(xp, entries, request.mode, totals)
        totals = xp.divide(totals, trailing(divisors, totals.ndim))
    return xp.cast_like(totals, data)


def at_extremes(xp: Standard, table: Any, data: Any, request: SegmentCall) -> Any:
    """For each segment and column, what `table` holds where `data` has its extreme."""
    entries = list_entries(xp, request, request.segments)
    values, ranked = (_gathered(xp, x, entries) for x in (table, data))
    return xp.cast_like(_chosen(xp, values, ranked, entries, request.mode), table)


def table_gradient(xp: Standard, grad: Any, data: Any, rows: Any, request: SegmentCall) -> Any:
    entries = list_entries(xp, request, grad.shape[0])
    positions, wide = xp.arange(entries.segments.shape[0], grad), xp.widened(grad)
    listed = positions if entries.rows is None else entries.rows
    if request.mode in ("max", "min"):
        winners = _winners(xp, xp.widened(xp.take(data, listed)), entries, request.mode)
        won = _for_each_entry(xp, winners, entries) == trailing(positions, grad.ndim)
        shares = xp.where(won, _for_each_entry(xp, wide, entries), 0)
    else:
        if request.mode != "sum":
            wide = xp.divide(wide, trailing(_divisors(xp, entries, request.mode, wide), grad.ndim))
        shares = _for_each_entry(xp, wide, entries)
        if entries.weights is not None:
            shares = shares * trailing(xp.cast_like(entries.weights, wide), grad.ndim)
    return xp.cast_like(xp.scatter("sum", shares, listed, rows, 0), grad if data is None else data)


def weights_gradient(xp: Standard, grad: Any, data: Any, request: SegmentCall) -> Any:
    entries = list_entries(xp, request, grad.shape[0])
    values = xp.widened(data if entries.rows is None else xp.take(data, entries.rows))
    products = xp.where(_counts(entries, values), values, 0) * _for_each_entry(xp, grad, entries)
    dots = xp.sum(products, range(entries.weights.ndim, products.ndim))
    dots = dots.reshape(entries.weights.shape)
    if request.mode != "sum":  # the quotient rule
        weights, divisors = (
            xp.cast_like(entries.weights, dots),
            _divisors(xp, entries, request.mode, dots),
        )
        of_result = xp.divide(_add_up(xp, weights * dots, entries), divisors)
        of_result, divisors = (_for_each_entry(xp, x, entries) for x in (of_result, divisors))
        slope = 1 if request.mode == "mean" else xp.divide(weights, divisors)
        dots = xp.divide(dots - of_result * slope, divisors)
    return xp.cast_like(dots, request.weights).reshape(request.weights.shape)


def list_entries(xp: Standard, request: SegmentCall, count: Any) -> SegmentEntries:
    """`count` is the number of segments; for segment ids, None lets the largest decide."""
    rows = None if request.indices is None else xp.cast(request.indices, "int64").reshape(-1)
    if request.grouping == IDS:
        segments = xp.cast(request.bounds, "int64")
        if count is None:
            count = xp.size_from(
                xp.max(xp.concatenate([segments + 1, xp.full((1,), 0, segments)]), [0])
            )
    else:
        count = bag_count(request)
        if request.bounds is None:
            bags = trailing(xp.arange(count, rows), request.indices.ndim)
            segments = xp.broadcast_to(bags, request.indices.shape).reshape(-1)
        else:
            segments = segments_from_offsets(xp, request.bounds, request.indices.shape[0])
    weights = request.weights  # with segment ids, it may have a column for each head
    if weights is not None and request.grouping == ROWS:
        weights = weights.reshape(-1)
    if request.padding != NO_PADDING:
        segments = xp.where(rows == request.padding, count, segments)
    if request.grouping == CLOSED_OFFSETS:
        rows = xp.where(segments == count, 0, rows)
    if weights is not None and (
        request.padding != NO_PADDING or request.grouping == CLOSED_OFFSETS
    ):
        weights = xp.where(segments == count, 0, weights)
    return SegmentEntries(rows, segments, weights, count)


def segments_from_offsets(xp: Standard, offsets: Any, size: Any) -> Any:
    """For each of `size` positions, how many offsets after the first are at or before it."""
    starts = xp.cast(offsets, "int64")[1:]
    marks = xp.scatter("sum", xp.full(starts.shape, 1, starts), starts, size + 1, 0)
    return xp.cumsum(marks)[:-1]


def _reduce_even_bags(xp: Standard, data: Any, sparse: bool, request: SegmentCall) -> Any:
    ids = xp.cast(request.indices, "int64")
    values = _summable(xp, xp.take(data, ids, sparse))
    weights = None if request.weights is None else xp.cast_like(request.weights, values)
    factors = xp.full(ids.shape, 1, values) if weights is None else weights
    if request.padding != NO_PADDING:
        is_padding = ids == request.padding
        values = xp.where(trailing(is_padding, values.ndim), 0, values)
        factors = xp.where(is_padding, 0, factors)
    totals = xp.sum(values if weights is None else values * trailing(factors, values.ndim), [1])
    if request.mode != "sum":
        sums = xp.sum(factors if request.mode == "mean" else factors * factors, [1])
        totals = xp.divide(totals, trailing(divisor_of(xp, sums, request.mode), totals.ndim))
    return xp.cast_like(xp.squeeze(totals, [1]), data)


def _gathered(xp: Standard, data: Any, entries: SegmentEntries, sparse: bool = False) -> Any:
    return _summable(xp, data if entries.rows is None else xp.take(data, entries.rows, sparse))


def _chosen(xp: Standard, values: Any, ranked: Any, entries: SegmentEntries, mode: str) -> Any:
    nothing = xp.full((1, *values.shape[1:]), 0, values)
    return xp.take_along(xp.concatenate([values, nothing]), _winners(xp, ranked, entries, mode))


def _summable(xp: Standard, values: Any) -> Any:
    return xp.widened(values) if dtype_name(values) in FLOATS else xp.cast(values, "int64")


def _counts(entries: SegmentEntries, values: Any) -> Any:
    return trailing(entries.segments != entries.count, values.ndim)


def _add_up(xp: Standard, values: Any, entries: SegmentEntries) -> Any:
    return xp.scatter("sum", values, entries.segments, entries.count + 1, 0)[:-1]


def _for_each_entry(xp: Standard, per_segment: Any, entries: SegmentEntries) -> Any:
    spare = xp.full((1, *per_segment.shape[1:]), 0, per_segment)
    return xp.take(xp.concatenate([per_segment, spare]), entries.segments)


def _divisors(xp: Standard, entries: SegmentEntries, mode: str, model: Any) -> Any:
    if entries.weights is None:
        ones = xp.full(entries.segments.shape, 1, entries.segments)
        return divisor_of(xp, xp.cast_like(_add_up(xp, ones, entries), model), mode)
    weights = xp.cast_like(entries.weights, model)
    return divisor_of(
        xp, _add_up(xp, weights if mode == "mean" else weights * weights, entries), mode
    )


def divisor_of(xp: Standard, sums: Any, mode: str) -> Any:
    if mode == "mean":
        return sums
    return xp.where(sums == 0, 0, xp.sqrt(xp.where(sums == 0, 1, sums)))  # a finite slope at 0


def _winners(xp: Standard, values: Any, entries: SegmentEntries, mode: str) -> Any:
    """The first entry that is NaN or else the extreme; for an empty segment, one past the last."""
    size, is_float = values.shape[0], dtype_name(values) in FLOATS
    lowest, highest = (-math.inf, math.inf) if is_float else xp.integer_limits(values)
    start, rows = lowest if mode == "max" else highest, entries.count + 1
    extremes = xp.scatter(mode, values, entries.segments, rows, start)
    positions = trailing(xp.arange(size, values), values.ndim)
    # Ranks: each NaN's position, then each extreme's, then those of all others alike.
    ranks = xp.where(values == xp.take(extremes, entries.segments), positions + size, 2 * size)
    if is_float:
        ranks = xp.where(xp.isnan(values), positions, ranks)
    no_rank = xp.integer_limits(ranks)[1] // 2 + 1
    best = xp.scatter("min", ranks, entries.segments, rows, no_rank)[:-1]
    return xp.where(best < size, best, xp.where(best == no_rank, size, best - size))
