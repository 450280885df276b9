"""The launch of a plan: allocate the result, and hand the arrays to one kernel as they are."""

import math
import sys
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.arrays.pages import prefer_huge_pages
from leantensor.arrays.tensors import internals
from leantensor.arrays.views import address_of, as_numpy
from leantensor.kernels.cpu import direct
from leantensor.kernels.cpu.addresses import NDARRAY_READER, tensor_reader
from leantensor.kernels.cpu.bags import KEPT, transposed_size
from leantensor.kernels.cpu.base.launch import Prepared, events
from leantensor.kernels.cpu.base.threads import borrow_team
from leantensor.kernels.cpu.direct import (
    COPIES,
    DONE,
    MOST_SMALL,
    READY,
    REDUCES,
    SCATTERS,
    SPARE,
    STATE,
)
from leantensor.kernels.cpu.row_copy import prepare_copy
from leantensor.kernels.cpu.scatter import MOST_TOTALS_AN_ID, prepare_scatter
from leantensor.kernels.cpu.segment import prepare_reduction, reduce_giants, reported_giants
from leantensor.segment.checks import MODES
from leantensor.segment.request import (
    CLOSED_OFFSETS,
    IDS,
    LOOKUP,
    MOST_SEGMENTS,
    ROWS,
    Kind,
)

# Takes the table, the indices, the bounds, the weights, the segments, the padding and `sparse`.
Plan: TypeAlias = Callable[[Any, Any, Any, Any, Any, int, Any], Any]

# Sorting so few ids on the way forward costs less than keeping them and checking them again.
_MOST_SORTED_EARLY = 4096
_KEPT = SPARE + KEPT


def _prepare(kind: Kind, is_padded: bool) -> tuple[int, Prepared]:
    values, ids, starts, factors, row, grouping, mode = kind
    if grouping == LOOKUP:
        return COPIES, prepare_copy(ids, row[0] * values.itemsize)
    if not row:
        return SCATTERS, prepare_scatter(values, values, ids, starts, factors)
    options = (row[0], False, MODES[mode], is_padded, grouping == IDS)
    return REDUCES, prepare_reduction(values, values, ids, starts, factors, *options)


def make_plan(kind: Kind, example: Any, is_padded: bool, has_gradient: bool) -> Plan:
    action, (variant, launch) = _prepare(kind, is_padded)
    row, dtype, grouping = kind.row, example.dtype, kind.grouping
    steps, by_ids, is_closed = (*row, 1), grouping == IDS, grouping == CLOSED_OFFSETS
    if isinstance(example, np.ndarray):
        reader, size, allocate = NDARRAY_READER, attrgetter("size"), _new_ndarray
    else:
        torch, allocate = sys.modules["torch"], internals().allocate
        reader, size = tensor_reader(), torch.Tensor.numel  # type: ignore[assignment]
    gradient: Any = None
    if has_gradient:
        from leantensor.segment.planned_gradient import PlannedGradient  # it imports torch

        gradient = PlannedGradient(kind)
    sorts = bool(gradient and gradient.transposing)
    has_bounds = grouping != LOOKUP or sorts
    items = [getattr(x, "itemsize", 0) for x in kind[:4]]
    settings = direct.PlanSettings(
        address_of(reader), address_of(NDARRAY_READER if grouping in (ROWS, LOOKUP) else reader),
        action, variant.address, gradient.transposing.address if sorts else 0,
        items[0], items[1], items[2] * has_bounds, items[3], math.prod(row), by_ids,
        MODES[kind.mode],
    )  # fmt: skip
    kept, row_bytes = np.array(settings, INT64), settings.width * settings.item
    (work, pack), settings_at, event = direct.forward(), address_of(kept), variant.serial_event

    def plan(
        table: Any, indices: Any, bounds: Any, weights: Any, segments: Any, padding: int,
        sparse: Any,
    ) -> Any:  # fmt: skip
        offsets, shape, strides, spare, dense = bounds, None, steps, SPARE, -1
        if action == COPIES:
            offsets = even_offsets(segments, 1) if (segments := size(indices)) and sorts else None
            if indices.ndim > 1:
                strides = _strides(shape := (*indices.shape, *row))
        elif bounds is None:
            if weights is not None and weights.shape != indices.shape:
                return None
            offsets = even_offsets(*indices.shape)
            segments = len(offsets)
        elif not by_ids:
            segments = size(bounds) - is_closed
        elif segments is None:
            room = np.empty(SPARE, INT64)
            objects = (id(table), id(indices), id(bounds), id(weights))
            work(pack(0, 0, settings_at, id(room), 0, *objects, 0, padding, dense))
            segments = room.item(STATE) == READY and room.item(direct.SEGMENTS)
            if segments > MOST_TOTALS_AN_ID * size(bounds):  # perhaps garbage: allocate nothing
                return None
        if type(segments) is not int or not 0 < segments <= MOST_SEGMENTS:
            return None
        if action == SCATTERS:
            if segments > MOST_TOTALS_AN_ID * size(bounds):
                return None
            spare += segments + 1 if segments < MOST_SMALL else 0
        elif (
            sorts
            and (count := size(indices)) <= _MOST_SORTED_EARLY
            and (sparse or size(table) <= gradient.MOST_DENSE_ELEMENTS)
            and gradient.saving_hooks(False) is None
        ):
            spare, dense = SPARE + transposed_size(count), not sparse

        out, room = allocate(shape or (segments, *row), strides, dtype), np.empty(spare, INT64)
        work(
            pack(
                0, 0, settings_at, id(room), id(out), id(table), id(indices), id(offsets),
                id(weights), segments, padding, dense,
            )
        )  # fmt: skip
        if (state := room.item(STATE)) == DONE:
            events[event] += 1
        elif state != READY or not on_threads(room, out, table, indices, weights, padding):
            return None
        if gradient is None:
            return out
        rows = room.item(direct.ROWS)
        if dense >= 0 and room.item(_KEPT):
            return gradient.attach_sorted(table, (out, gradient, room, rows, segments, sparse))
        rest = (out, gradient, rows, segments, padding, sparse)
        listed = indices.reshape(-1) if action == COPIES else indices
        return gradient.attach_saving(table, listed, bounds, weights, rest)

    def on_threads(
        room: Array, out: Any, table: Any, indices: Any, weights: Any, padding: int
    ) -> bool:
        prefer_huge_pages(room.item(direct.OUT), room.item(direct.SEGMENTS) * row_bytes)
        if action == REDUCES and (team := borrow_team()):
            share, pack_shared = direct.on_team()
            share(pack_shared(0, settings_at, id(room), padding, *team))
            events[variant.team_event] += 1
            if room.item(STATE) == DONE:
                return True
            giants = reported_giants(room[direct.REPORT : SPARE].tolist())
        else:
            words = room[direct.OUT : direct.BOUND_COUNT + 1].tolist()
            if action == COPIES:
                return bool(launch(*words[:3], *words[6:8]))
            if action == SCATTERS:
                return bool(launch(*words[:8], settings.item))
            giants = launch(*words, row_bytes, row_bytes, settings.item, padding)
        if not giants:
            return giants is not None
        ids, factors = (
            None if x is None else as_numpy(x, "ids").reshape(-1) for x in (indices, weights)
        )
        result, source = as_numpy(out, "the result"), as_numpy(table, "the table")
        return reduce_giants(giants, result, source, ids, factors, settings.mode, padding)

    plan.settings = kept  # type: ignore[attr-defined]  # the kernel has only its address
    return plan


def _new_ndarray(shape: tuple[int, ...], _: object, dtype: Any) -> Array:
    return np.empty(shape, dtype)


@lru_cache(maxsize=64)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=8)
def even_offsets(bags: int, length: int) -> Array:
    return np.asarray(np.arange(bags, dtype=INT64) * length)
