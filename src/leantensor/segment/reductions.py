"""Segment reductions that take a segment id for each entry."""

from typing import Any

from leantensor.segment.checks import as_integer, check_data, check_ids, check_weights
from leantensor.segment.forward import like, reduce_planned, view
from leantensor.segment.plan import check_indices as raise_for_indices
from leantensor.segment.plan import plans_for_segments
from leantensor.segment.shortcut import reduce_at_once


def sparse_segment_sum(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    sparse: bool = False,
    check_indices: bool = True,
) -> Any:
    """Add each row `data[indices[i]]` to row `segment_ids[i]` of the result."""
    if weights is None:
        result = reduce_at_once(data, indices, segment_ids, "sum", True, num_segments)
        if result is not None:
            return result
    table, rows = view(data, "data"), view(indices, "indices")
    ids, factors = view(segment_ids, "segment_ids"), view(weights, "weights")
    check_data("data", table, "sum")
    check_ids("indices", rows)
    check_ids("segment_ids", ids)
    if len(rows) != len(ids):
        raise ValueError(
            f"indices has {len(rows)} entries and segment_ids {len(ids)}; they must match"
        )
    if factors is not None:
        check_weights("weights", factors, ids.shape, table, "sum")
    if num_segments is not None and as_integer("num_segments", num_segments) < 0:
        raise ValueError(f"num_segments is {num_segments}; it must be 0 or more")
    for plan in plans_for_segments(rows, ids, num_segments, factors):
        if (result := reduce_planned(table, plan, "sum")) is not None:
            return like(data, result)
    raise_for_indices("indices", rows, len(table))
    raise RuntimeError("indices changed while they were being read")
