"""Which rows go into which segment, as the caller gave it, and the checks on those values."""

from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT32, INT64, Array, DType
from leantensor.kernels.segment_modes import NO_PADDING

_MOST_WIDENED = 4096  # so few int32 ids are not worth kernels of their own
MOST_SEGMENTS = 2**40  # more is a garbage id, not a result that would fit in memory

# What `SegmentCall.bounds` holds.
IDS = "ids"  # each entry's segment
OFFSETS = "offsets"  # each segment's first entry
CLOSED_OFFSETS = "closed offsets"  # the same, then the end of the last
ROWS = "rows"  # nothing: each row of the 2-D indices is a segment
LOOKUP = "lookup"  # nothing: each entry is a segment, and padding only loses its gradient


class SegmentCall(NamedTuple):
    """Its arrays are all ndarrays or all tensors. The fields are the torch operators' arguments."""

    indices: Any  # None: entry i is row i
    bounds: Any
    weights: Any
    segments: int | None  # with IDS only, and None if the largest id decides
    grouping: str
    mode: str
    padding: int = NO_PADDING
    check_indices: bool = True


class Kind(NamedTuple):
    """What the calls that share a plan have in common."""

    values: DType
    ids: DType | None
    starts: DType
    factors: DType | None
    row: tuple[int, ...]
    grouping: str
    mode: str


def as_ids(ids: Array) -> Array:
    """Flat, contiguous int32 or int64. A uint64 too large for that turns negative, so still bad."""
    is_narrow = ids.dtype == INT32 and ids.size > _MOST_WIDENED
    return np.ascontiguousarray(ids, INT32 if is_narrow else INT64).reshape(-1)


def bag_count(request: SegmentCall) -> Any:
    """The number of segments, for any grouping but IDS."""
    if request.bounds is None:
        return request.indices.shape[0]
    return request.bounds.shape[0] - int(request.grouping == CLOSED_OFFSETS)


def bag_offsets(request: SegmentCall) -> Array:
    if request.bounds is not None:
        return as_ids(request.bounds)
    length = request.indices.shape[1] if request.grouping == ROWS else 1
    return np.asarray(np.arange(bag_count(request), dtype=INT64) * length)


def check_segment_ids(ids: Array, num_segments: int | None) -> int:
    """The number of segments, once every id is known to lie below it."""
    limit = MOST_SEGMENTS if num_segments is None else num_segments
    if limit > MOST_SEGMENTS:
        raise ValueError(f"num_segments is {limit}; it must be at most {MOST_SEGMENTS}")
    # Without its sign a negative id is huge, so one pass finds both kinds of bad one.
    unsigned = (flat := as_ids(ids)).view(f"u{flat.itemsize}")
    largest = int(unsigned.max()) if len(ids) else -1
    if largest >= min(limit, 2 ** (8 * unsigned.itemsize - 1)):
        position = int(np.argmax((ids < 0) | (ids >= limit)))
        allowed = f"in [0, {limit})" + ("" if num_segments is None else ", below num_segments")
        raise ValueError(f"segment_ids[{position}] is {ids[position]}; it must be {allowed}")
    return largest + 1 if num_segments is None else num_segments


def check_offsets(offsets: Array, count: int) -> None:
    if len(offsets) and offsets[0] != 0:
        raise ValueError(f"offsets[0] is {offsets[0]}; it must be 0")
    bad = offsets > count
    bad[1:] |= offsets[1:] < offsets[:-1]
    if bad.any():
        position = int(bad.argmax())
        raise ValueError(
            f"offsets[{position}] is {offsets[position]}; it must lie between the offset before "
            f"it ({offsets[position - 1]}) and the length of input ({count})"
        )


def check_rows(indices: Array, rows: int, grouping: str) -> None:
    if indices.size and (indices.min() < 0 or indices.max() >= rows):
        position = np.unravel_index(np.argmax((indices < 0) | (indices >= rows)), indices.shape)
        raise IndexError(
            f"{'indices' if grouping == IDS else 'input'}[{', '.join(map(str, position))}] is "
            f"{indices[position]}; it must be in [0, {rows}), the rows of the table"
        )
