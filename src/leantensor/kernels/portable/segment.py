"""Segment reductions by `index_add_` and `scatter_reduce_`."""

from collections.abc import Iterator

import torch

from leantensor.kernels import segment_modes as modes
from leantensor.kernels.segment_modes import DeviceEntries

Tensor = torch.Tensor
CHUNK_ELEMENTS = 2**20
_EXTREMES = {modes.MAX: "amax", modes.MIN: "amin", modes.FIRST_MATCH: "amin"}


def _chunks(count: int, width: int) -> Iterator[slice]:
    step = max(1, CHUNK_ELEMENTS // width)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def reduce_segments(
    out: Tensor,
    table: Tensor,
    entries: DeviceEntries,
    mode: int,
    failed: Tensor,
    matches: Tensor | None = None,
) -> None:
    """Fill the 2-D `out`. A bad index is skipped, and like a bad offset sets `failed[0]`."""
    (segments, width), offsets = out.shape, entries.offsets.long()
    if table.dtype == torch.uint64 and mode in _EXTREMES:
        raise TypeError("data has dtype uint64, whose extremes need Triton on this device")
    failed |= (offsets.diff() < 0).any() | (offsets[0] != 0) | (offsets[-1] > entries.size)
    start: float = 0
    work = torch.promote_types(out.dtype, torch.float32) if out.is_floating_point() else torch.int64
    if mode in _EXTREMES:
        start = torch.inf if out.is_floating_point() else torch.iinfo(work).max
        start = -start - 1 if mode == modes.MAX else start
    totals = out.fill_(start) if out.dtype == work else torch.full_like(out, start, dtype=work)
    divisors = out.new_zeros(segments, dtype=torch.float64)
    for chunk in _chunks(entries.size, width):
        position = torch.arange(chunk.start, chunk.stop, device=out.device)
        segment = (torch.searchsorted(offsets, position, right=True) - 1).clamp(0, segments - 1)
        row = position if entries.indices is None else entries.indices[chunk].long()
        live, outside = position < offsets[-1], (row < 0) | (row >= len(table))
        failed |= (live & outside).any()
        if not len(table):
            continue
        live, row = live & ~outside & (row != entries.padding), row.clamp(0, len(table) - 1)
        values, keep, weight = table[row], live[:, None], live.double()
        if matches is not None and mode == modes.FIRST_MATCH:
            values, keep = position[:, None], keep & ((values == matches[segment]) | values.isnan())
        elif matches is not None:
            keep = keep & (matches[row] == entries.tags[chunk, None])
        values = values.to(work)
        if entries.weights is not None:
            weight = entries.weights[chunk].double().where(live, 0)
            values = values * entries.weights[chunk, None].to(work)
        values = torch.where(keep, values, start)
        divisors.index_add_(0, segment, weight * weight if mode == modes.SQRT_N else weight)
        if mode in _EXTREMES:
            totals.scatter_reduce_(0, segment[:, None].expand_as(values), values, _EXTREMES[mode])
        else:
            totals.index_add_(0, segment, values)
    if mode in (modes.MEAN, modes.SQRT_N):
        totals /= (divisors if mode == modes.MEAN else divisors.sqrt()).to(work)[:, None]
    if mode in (modes.MEAN, modes.SQRT_N, modes.MAX, modes.MIN):
        totals.masked_fill_(divisors[:, None] == 0, 0)
    out.copy_(totals)


def add_row_dots(dots: Tensor, table: Tensor, rows: Tensor, grad: Tensor, segments: Tensor) -> None:
    """`dots[i] += table[rows[i]] · grad[segments[i]]`, skipping rows at or past the table's end."""
    work = torch.promote_types(table.dtype, torch.float32)
    for chunk in _chunks(len(dots), table.shape[1]):
        values = table[rows[chunk].clamp(max=len(table) - 1)].to(work)
        dots[chunk] += (values * grad[segments[chunk]]).sum(1).where(rows[chunk] < len(table), 0)
