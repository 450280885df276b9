"""`embedding_bag`: segment reductions whose segments are given by offsets, as in PyTorch."""

from typing import Any

from leantensor.kernels.cpu.segment import NO_PADDING
from leantensor.segment.checks import as_integer, check_data, check_ids, check_weights
from leantensor.segment.forward import like, reduce_planned, view
from leantensor.segment.plan import check_indices as raise_for_indices
from leantensor.segment.plan import check_offsets, plan_bags
from leantensor.segment.shortcut import reduce_at_once


def embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    per_sample_weights: Any = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    sparse: bool = False,
    check_indices: bool = True,
) -> Any:
    """Reduce bags of rows of `weight`, without gathering them first."""
    if per_sample_weights is None and padding_idx is None:
        result = reduce_at_once(weight, input, offsets, mode, False, None, include_last_offset)
        if result is not None:
            return result
    ids, table = view(input, "input"), view(weight, "weight")
    starts, factors = view(offsets, "offsets"), view(per_sample_weights, "per_sample_weights")
    check_data("weight", table, mode)
    check_ids("input", ids, (1, 2))
    if (ids.ndim == 2) != (starts is None):
        raise ValueError(f"input is {ids.ndim}-D; offsets go with 1-D input, and only with that")
    if starts is not None:
        check_ids("offsets", starts)
        if include_last_offset and not len(starts):
            raise ValueError("offsets is empty; with include_last_offset it needs at least one")
    if factors is not None:
        check_weights("per_sample_weights", factors, ids.shape, table, mode)
    padding = NO_PADDING
    if padding_idx is not None:
        if not -len(table) <= as_integer("padding_idx", padding_idx) < len(table):
            raise ValueError(
                f"padding_idx is {padding_idx}; it must be in [{-len(table)}, {len(table)})"
            )
        padding = padding_idx % len(table)
    result = reduce_planned(
        table, plan_bags(ids, starts, factors, include_last_offset, padding), mode
    )
    if result is None:
        if starts is not None:
            check_offsets(starts, ids.size)
        raise_for_indices("input", ids, len(table))
        raise RuntimeError("input changed while it was being read")
    return like(weight, result)
