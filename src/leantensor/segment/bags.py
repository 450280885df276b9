"""Segment reductions with PyTorch's arguments, whose segments are given by offsets."""

from typing import Any

from leantensor.arrays.checks import as_integer
from leantensor.dispatch.front_ends import as_array, as_kind_of
from leantensor.kernels.segment_modes import NO_PADDING
from leantensor.segment.checks import check_data, check_ids, check_weights
from leantensor.segment.plans import follow_plan, plan_and_reduce
from leantensor.segment.request import CLOSED_OFFSETS, LOOKUP, OFFSETS, ROWS, SegmentCall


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
    """Reduce bags of rows of `weight`, without gathering them first. Empty bags give 0.

    Args:
        input: Row ids: 2-D with one bag a row, or 1-D with `offsets`.
        weight: The table. The result has its kind (ndarray or tensor, with autograd) and dtype.
        offsets: Where each bag starts, from 0 and never decreasing.
        mode: "sum", "mean", "sqrt_n", "max" or "min", as in `sparse_segment_<mode>`.
        per_sample_weights: A factor for each id, for the first three modes.
        padding_idx: An id that is left out of its bag, the bag's count and the gradient.
        include_last_offset: Whether `offsets` also holds the end of the last bag.
        sparse: Whether a tensor's gradient is row-sparse and coalesced, not dense.
        check_indices: False only spares a GPU from reporting a bad index. None is ever read.

    Raises:
        IndexError: If an id is not a row of `weight`.
        ValueError: If offsets or shapes are wrong.
    """
    grouping = ROWS if offsets is None else CLOSED_OFFSETS if include_last_offset else OFFSETS
    call = (weight, input, offsets, per_sample_weights, None, grouping, mode, padding_idx, sparse)
    if (result := follow_plan(*call)) is not None:
        return result
    table = as_array(weight, "weight", input, offsets, per_sample_weights)
    check_data("weight", table, mode)
    ids = as_kind_of(table, input, "input")
    check_ids("input", ids, (1, 2))
    if (ids.ndim == 2) != (offsets is None):
        raise ValueError(f"input is {ids.ndim}-D; offsets go with 1-D input, and only with that")
    if offsets is not None:
        offsets = as_kind_of(table, offsets, "offsets")
        check_ids("offsets", offsets)
        if include_last_offset and offsets.shape[0] == 0:
            raise ValueError("offsets is empty; with include_last_offset it needs at least one")
    factors = per_sample_weights
    if factors is not None:
        factors = as_kind_of(table, factors, "per_sample_weights")
        check_weights("per_sample_weights", factors, tuple(ids.shape), table, mode)
    padding = _padding_row(padding_idx, table.shape[0])
    request = SegmentCall(ids, offsets, factors, None, grouping, mode, padding, bool(check_indices))
    return plan_and_reduce(call, table, request)


def look_up(
    input: Any, table: Any, padding_idx: int | None, sparse: bool, check_indices: bool = True
) -> Any:
    """`table[input]` for a tensor, with the gradient of bags of one."""
    call = (table, input, None, None, None, LOOKUP, "sum", padding_idx, sparse)
    if (result := follow_plan(*call)) is not None:
        return result
    table = as_array(table, "weight")
    check_data("weight", table, "sum")
    ids = as_kind_of(table, input, "input")
    check_ids("input", ids, (ids.ndim,))
    padding = _padding_row(padding_idx, table.shape[0])
    request = SegmentCall(ids.reshape(-1), None, None, None, LOOKUP, "sum", padding, check_indices)
    return plan_and_reduce(call, table, request).reshape(*ids.shape, *table.shape[1:])


def _padding_row(padding_idx: int | None, rows: int) -> int:
    if padding_idx is None:
        return NO_PADDING
    row = as_integer("padding_idx", padding_idx)
    if not -rows <= row < rows:
        raise ValueError(f"padding_idx is {row}; it must be in [{-rows}, {rows})")
    return row + rows if row < 0 else row
