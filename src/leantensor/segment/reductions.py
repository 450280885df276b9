"""Segment reductions that take a segment id for each entry."""

from typing import Any

from leantensor.arrays.checks import as_integer
from leantensor.dispatch.front_ends import as_array, as_kind_of
from leantensor.segment.checks import check_data, check_ids, check_weights
from leantensor.segment.plans import follow_plan, plan_and_reduce
from leantensor.segment.request import IDS, SegmentCall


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
    """Add each row `data[indices[i]]` to row `segment_ids[i]` of the result, without gathering.

    The result has `data`'s kind (ndarray, or tensor with autograd) and dtype. An empty segment
    gives 0.

    Args:
        data: Rows of any rank, of floats or integers.
        indices: The row of each entry.
        segment_ids: The segment of each entry, in any order; sorted is faster.
        num_segments: By default, one more than the largest id.
        weights: A factor for each entry; for data of (rows, heads, ...), also (entries, heads).
        sparse: Whether a tensor's gradient is row-sparse and coalesced, not dense.
        check_indices: False only spares a GPU from reporting a bad index. None is ever read.

    Raises:
        IndexError: If an index is not a row of `data`.
        ValueError: If a segment id is negative or too large, or lengths do not match.
    """
    return _gather(data, indices, segment_ids, num_segments, weights, "sum", sparse, check_indices)


def sparse_segment_mean(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    sparse: bool = False,
    check_indices: bool = True,
) -> Any:
    """The mean of each segment's rows; see `sparse_segment_sum`.

    With `weights` it is Σ w·row ÷ Σ w. A segment that is empty, or whose Σ w is 0, gives 0.
    """
    return _gather(data, indices, segment_ids, num_segments, weights, "mean", sparse, check_indices)


def sparse_segment_sqrt_n(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    sparse: bool = False,
    check_indices: bool = True,
) -> Any:
    """The sum ÷ √count of each segment's rows; see `sparse_segment_sum`.

    With `weights` it is Σ w·row ÷ √Σ w². A segment whose divisor is 0 gives 0.
    """
    return _gather(
        data, indices, segment_ids, num_segments, weights, "sqrt_n", sparse, check_indices
    )


def sparse_segment_max(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    sparse: bool = False,
    check_indices: bool = True,
) -> Any:
    """The maximum of each segment's rows; see `sparse_segment_sum`.

    Empty segments give 0, and NaN wins. Among ties, the first entry gets the gradient.
    """
    return _gather(data, indices, segment_ids, num_segments, weights, "max", sparse, check_indices)


def sparse_segment_min(
    data: Any,
    indices: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    sparse: bool = False,
    check_indices: bool = True,
) -> Any:
    """The minimum of each segment's rows; see `sparse_segment_sum`.

    Empty segments give 0, and NaN wins. Among ties, the first entry gets the gradient.
    """
    return _gather(data, indices, segment_ids, num_segments, weights, "min", sparse, check_indices)


def segment_sum(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    check_indices: bool = True,
) -> Any:
    """`sparse_segment_sum` of all rows: `data[i]` belongs to segment `segment_ids[i]`."""
    return _reduce(data, None, segment_ids, num_segments, weights, "sum", False, check_indices)


def segment_mean(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    check_indices: bool = True,
) -> Any:
    """`sparse_segment_mean` of all rows: `data[i]` belongs to segment `segment_ids[i]`."""
    return _reduce(data, None, segment_ids, num_segments, weights, "mean", False, check_indices)


def segment_sqrt_n(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    check_indices: bool = True,
) -> Any:
    """`sparse_segment_sqrt_n` of all rows: `data[i]` belongs to segment `segment_ids[i]`."""
    return _reduce(data, None, segment_ids, num_segments, weights, "sqrt_n", False, check_indices)


def segment_max(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    check_indices: bool = True,
) -> Any:
    """`sparse_segment_max` of all rows: `data[i]` belongs to segment `segment_ids[i]`."""
    return _reduce(data, None, segment_ids, num_segments, weights, "max", False, check_indices)


def segment_min(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    *,
    weights: Any = None,
    check_indices: bool = True,
) -> Any:
    """`sparse_segment_min` of all rows: `data[i]` belongs to segment `segment_ids[i]`."""
    return _reduce(data, None, segment_ids, num_segments, weights, "min", False, check_indices)


def _gather(
    data: Any, indices: Any, segment_ids: Any, num_segments: int | None,
    weights: Any, mode: str, sparse: bool, check_indices: bool,
) -> Any:  # fmt: skip
    if indices is None:
        raise TypeError(f"indices is None; to reduce all rows in order, use segment_{mode}")
    return _reduce(data, indices, segment_ids, num_segments, weights, mode, sparse, check_indices)


def _reduce(
    data: Any, indices: Any, segment_ids: Any, num_segments: int | None,
    weights: Any, mode: str, sparse: bool, check_indices: bool,
) -> Any:  # fmt: skip
    call = (data, indices, segment_ids, weights, num_segments, IDS, mode, None, sparse)
    if (result := follow_plan(*call)) is not None:
        return result
    table, request = by_ids(data, indices, segment_ids, num_segments, weights, mode, check_indices)
    return plan_and_reduce(call, table, request)


def by_ids(
    data: Any, indices: Any, segment_ids: Any, num_segments: int | None,
    weights: Any, mode: str, check_indices: bool = True,
) -> tuple[Any, SegmentCall]:  # fmt: skip
    """The table and the request, with shapes and dtypes checked."""
    data = as_array(data, "data", indices, segment_ids, weights)
    check_data("data", data, mode)
    ids = as_kind_of(data, segment_ids, "segment_ids")
    check_ids("segment_ids", ids)
    if indices is not None:
        indices = as_kind_of(data, indices, "indices")
        check_ids("indices", indices)
    name, count = ("data", data.shape[0]) if indices is None else ("indices", indices.shape[0])
    if count != ids.shape[0]:
        raise ValueError(
            f"{name} has {count} entries and segment_ids {ids.shape[0]}; they must match"
        )
    if weights is not None:
        weights = as_kind_of(data, weights, "weights")
        check_weights("weights", weights, tuple(ids.shape), data, mode, heads=True)
    if num_segments is not None:
        num_segments = as_integer("num_segments", num_segments)
        if num_segments < 0:
            raise ValueError(f"num_segments is {num_segments}; it must be 0 or more")
    return data, SegmentCall(
        indices, ids, weights, num_segments, IDS, mode, check_indices=bool(check_indices)
    )
