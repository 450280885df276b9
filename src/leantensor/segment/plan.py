"""Which rows go into which segment, in the form that the kernels take."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT32, INT64, Array
from leantensor.kernels.cpu.grouping import group
from leantensor.kernels.cpu.segment import NO_PADDING

MOST_SEGMENTS = 2**40  # more is a garbage id, not a result that would fit in memory


class Plan(NamedTuple):
    """Entries in the order of their segments."""

    segments: int
    bounds: Array  # each segment's first entry or, `by_ids`, each entry's segment
    indices: Array | None  # None: entry i is row i
    weights: Array | None
    padding: int = NO_PADDING
    by_ids: bool = False
    order: Array | None = None  # each entry's position in the caller's arrays, if it moved


def as_ids(ids: Array) -> Array:
    """Flat, contiguous int32 or int64. A uint64 too large for that turns negative, so still bad."""
    return np.ascontiguousarray(ids, ids.dtype if ids.dtype == INT32 else INT64).reshape(-1)


def plans_for_segments(
    indices: Array | None, segment_ids: Array, num_segments: int | None, weights: Array | None
) -> Iterator[Plan]:
    """A plan that takes the ids to be sorted; then, should the kernel refuse it, one that sorts."""
    ids = as_ids(segment_ids)
    indices = None if indices is None else as_ids(indices)
    weights = None if weights is None else np.ascontiguousarray(weights)
    segments = num_segments if num_segments is not None else int(ids[-1]) + 1 if len(ids) else 0
    if 0 <= segments <= MOST_SEGMENTS and (not len(ids) or 0 <= ids[0] <= ids[-1] < segments):
        yield Plan(segments, ids, indices, weights, by_ids=True)
    segments = _check_segment_ids(segment_ids, num_segments)
    distinct, starts, order = group(ids, segments)
    ordered = np.repeat(distinct, np.diff(starts, append=len(ids)))
    indices = order if indices is None else indices[order]
    weights = None if weights is None else weights[order]
    yield Plan(segments, ordered, indices, weights, by_ids=True, order=order)


def _check_segment_ids(ids: Array, num_segments: int | None) -> int:
    """The number of segments, once every id is known to lie below it."""
    limit = MOST_SEGMENTS if num_segments is None else num_segments
    if limit > MOST_SEGMENTS:
        raise ValueError(f"num_segments is {limit}; it must be at most {MOST_SEGMENTS}")
    largest = int(ids.max(initial=0))
    if int(ids.min(initial=0)) < 0 or largest >= limit:
        position = int(np.argmax((ids < 0) | (ids >= limit)))
        allowed = f"in [0, {limit})" + ("" if num_segments is None else ", below num_segments")
        raise ValueError(f"segment_ids[{position}] is {ids[position]}; it must be {allowed}")
    return largest + 1 if num_segments is None else num_segments


def plan_bags(
    indices: Array,
    offsets: Array | None,
    weights: Array | None,
    include_last_offset: bool,
    padding: int,
) -> Plan:
    if offsets is None:
        bags, length = indices.shape
        starts = np.arange(bags, dtype=INT64) * length
    else:
        bags, starts = len(offsets) - include_last_offset, as_ids(offsets)
        # The kernel checks the rest as it goes.
        if len(starts) and (starts[0] != 0 or not bags):
            check_offsets(offsets, indices.size)
    weights = None if weights is None else np.ascontiguousarray(weights).reshape(-1)
    return Plan(bags, starts, as_ids(indices), weights, padding=padding)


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


def check_indices(name: str, indices: Array, rows: int) -> None:
    bad = (indices < 0) | (indices >= rows)
    if bad.any():
        position = np.unravel_index(bad.argmax(), indices.shape)
        raise IndexError(
            f"{name}[{', '.join(map(str, position))}] is {indices[position]}; "
            f"it must be in [0, {rows}), the rows of the table"
        )
