"""Segment reductions and their gradients on tensors that stay on their device.

Only reading the error flag back, and a size that depends on values, wait for the device.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from leantensor.arrays.views import as_numpy
from leantensor.dispatch.devices import kernels_for
from leantensor.kernels import segment_modes as modes
from leantensor.kernels.segment_modes import NO_PADDING, DeviceEntries
from leantensor.segment import request as requests
from leantensor.segment.checks import MODES
from leantensor.segment.request import CLOSED_OFFSETS, IDS, LOOKUP, MOST_SEGMENTS, ROWS, SegmentCall

Tensor = torch.Tensor


def reduce(data: Tensor, request: SegmentCall) -> Tensor:
    segments = _segment_count(request)
    out = data.new_empty((segments, *data.shape[1:]))
    # If the flag is read anyway, it can also tell whether the ids were sorted, as they mostly are.
    for must_sort in (
        (False, True) if request.check_indices and request.grouping == IDS else (True,)
    ):
        entries, _ = _in_segment_order(request, segments, must_sort)
        if request.grouping == LOOKUP:
            entries = entries._replace(padding=NO_PADDING)
        failed = _run(out, data, entries, MODES[request.mode])
        if not request.check_indices:
            return out
        if request.grouping == IDS:
            ids = request.bounds.long()
            failed |= ((ids < 0) | (ids >= segments)).any()
            failed |= False if must_sort else (ids[1:] < ids[:-1]).any()
        if out.numel() and not failed.item():
            return out
    _raise_for_bad_values(request, len(data), segments)
    return out


def table_gradient(
    grad: Tensor, data: Tensor | None, rows: int, request: SegmentCall, sparse: bool
) -> tuple[Tensor, Tensor]:
    """As `backward.table_gradient`."""
    entries, _ = _in_segment_order(request, len(grad), must_sort=True)
    each = _for_each_entry(entries, rows)
    by_row, order = each.rows.sort(stable=True)
    used = by_row.unique_consecutive() if sparse else torch.arange(rows, device=grad.device)
    used = used[used < rows] if sparse else used
    offsets = torch.searchsorted(by_row, torch.cat([used, used.new_full((1,), rows)]))
    transposed = DeviceEntries(each.segments[order], offsets, entries.size)
    out = grad.new_empty((len(used), *grad.shape[1:]))
    if request.mode in ("max", "min"):
        assert data is not None
        extremes, winners = (
            data.new_empty(grad.shape),
            grad.new_empty(grad.shape, dtype=torch.int64),
        )
        _run(extremes, data, entries, MODES[request.mode])
        _run(winners, data, entries, modes.FIRST_MATCH, extremes)
        _run(out, grad, transposed._replace(tags=order), modes.SUM_OF_WINS, winners)
        return used, out
    factors: Tensor | None = each.weights
    if request.mode != "sum" and len(grad):
        factors = each.weights * _inverse_divisors(entries, each, request.mode)[each.segments]
    elif request.weights is None:
        factors = None
    _run(
        out,
        grad,
        transposed._replace(weights=None if factors is None else factors[order]),
        modes.SUM,
    )
    return used, out


def weights_gradient(grad: Tensor, data: Tensor, request: SegmentCall) -> Tensor:
    """As `backward.weights_gradient`."""
    entries, order = _in_segment_order(request, len(grad), must_sort=True)
    each = _for_each_entry(entries, len(data))
    dots = grad.new_zeros(entries.size, dtype=torch.float64)
    if dots.numel() and grad.numel() and data.numel():
        for table, upstream in _as_tables(data, grad):
            kernels_for(grad, "segment").add_row_dots(
                dots, table, each.rows, upstream, each.segments
            )
        if request.mode != "sum":
            inverse = _inverse_divisors(entries, each, request.mode)
            of_result = (_sum_by_segment(entries, each.weights * dots) * inverse)[each.segments]
            inverse = inverse[each.segments]
            slope = 1 if request.mode == "mean" else each.weights * inverse
            dots = ((dots - of_result * slope) * inverse).where(each.rows < len(data), 0)
    dots = dots if order is None else torch.empty_like(dots).index_copy_(0, order, dots)
    return dots.to(request.weights.dtype).reshape(request.weights.shape)


def check_values(request: SegmentCall, rows: int, segments: int) -> None:
    """Check segment ids and indices that no forward pass has seen."""
    bounded = ((request.bounds, segments), (request.indices, rows))
    if any(x is not None and ((x.long() < 0) | (x.long() >= limit)).any() for x, limit in bounded):
        _raise_for_bad_values(request, rows, segments)


def _raise_for_bad_values(request: SegmentCall, rows: int, segments: int) -> None:
    """The host's checks word the error, on a copy of the ids alone."""
    indices, bounds = (None if x is None else as_numpy(x.cpu(), "ids") for x in request[:2])
    if request.grouping == IDS and bounds is not None:
        requests.check_segment_ids(bounds, segments)
    elif bounds is not None:
        requests.check_offsets(bounds, request.indices.numel())
    if indices is not None:
        requests.check_rows(indices, rows, request.grouping)


def _segment_count(request: SegmentCall) -> int:
    if request.grouping != IDS:
        return int(requests.bag_count(request))
    segments, ids = request.segments, request.bounds
    lowest, largest = (
        torch.stack(ids.long().aminmax()).tolist() if segments is None and len(ids) else (0, -1)
    )
    if lowest < 0 or max(largest + 1, segments or 0) > MOST_SEGMENTS:
        requests.check_segment_ids(as_numpy(ids.cpu(), "segment_ids"), segments)
    return int(largest + 1 if segments is None else segments)


def _flat(tensor: Tensor | None, is_ids: bool = True) -> Tensor | None:
    if tensor is None:
        return None
    return (
        (tensor.long() if is_ids and tensor.dtype != torch.int32 else tensor)
        .reshape(-1)
        .contiguous()
    )


def _in_segment_order(
    request: SegmentCall, segments: int, must_sort: bool
) -> tuple[DeviceEntries, Tensor | None]:
    """The entries, and if they were sorted, where each one came from."""
    indices, bounds, order = _flat(request.indices), _flat(request.bounds), None
    weights = _flat(request.weights, is_ids=False)
    listed = indices if indices is not None else bounds
    assert listed is not None
    count = len(listed)
    if bounds is None:
        length = request.indices.shape[1] if request.grouping == ROWS else 1
        offsets = torch.arange(segments + 1, device=listed.device) * length
    elif request.grouping == IDS:
        if must_sort:
            bounds, order = bounds.sort(stable=True)
            indices = order if indices is None else indices[order]
            weights = None if weights is None else weights[order]
        offsets = torch.searchsorted(bounds, torch.arange(segments + 1, device=listed.device))
    elif request.grouping == CLOSED_OFFSETS:
        offsets = bounds
    else:
        offsets = torch.nn.functional.pad(bounds.long(), (0, 1), value=count)
    return DeviceEntries(indices, offsets, count, weights, request.padding), order


class _EachEntry(NamedTuple):
    rows: Tensor  # one past the table's last for an entry that does not count
    segments: Tensor
    weights: Tensor  # float64, and 0 for an entry that does not count


def _for_each_entry(entries: DeviceEntries, table_rows: int) -> _EachEntry:
    positions, last = (
        torch.arange(entries.size, device=entries.offsets.device),
        len(entries.offsets) - 2,
    )
    segments = torch.searchsorted(entries.offsets.long(), positions, right=True) - 1
    rows = positions if entries.indices is None else entries.indices.long()
    counts = (
        (segments >= 0)
        & (segments <= last)
        & (rows >= 0)
        & (rows < table_rows)
        & (rows != entries.padding)
    )
    weights = (
        counts.double() if entries.weights is None else entries.weights.double().where(counts, 0)
    )
    return _EachEntry(rows.where(counts, table_rows), segments.clamp(0, max(last, 0)), weights)


def _sum_by_segment(entries: DeviceEntries, values: Tensor) -> Tensor:
    totals = values.new_empty(len(entries.offsets) - 1)
    _run(totals, values, DeviceEntries(None, entries.offsets, entries.size), modes.SUM)
    return totals


def _inverse_divisors(entries: DeviceEntries, each: _EachEntry, mode: str) -> Tensor:
    totals = _sum_by_segment(entries, each.weights if mode == "mean" else each.weights.square())
    return (1 / (totals if mode == "mean" else totals.sqrt())).where(totals != 0, 0)


def _run(
    out: Tensor, table: Tensor, entries: DeviceEntries, mode: int, matches: Tensor | None = None
) -> Tensor:
    """The error flag, still on the device."""
    failed = out.new_zeros(1, dtype=torch.int32)
    extra = () if matches is None else (matches,)
    for result, part, *matching in _as_tables(out, table, *extra) if out.numel() else ():
        kernels = kernels_for(out, "segment")
        kernels.reduce_segments(
            result, part, entries, mode, failed, *(x.contiguous() for x in matching)
        )
    return failed


def _as_tables(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """As `arrays.tables.as_tables`."""
    try:
        tables = tuple(x.view(len(x), tensors[0].shape[1:].numel()) for x in tensors)
    except RuntimeError:
        for position in range(tensors[0].shape[1]):
            yield from _as_tables(*(x[:, position] for x in tensors))
    else:
        yield tables
