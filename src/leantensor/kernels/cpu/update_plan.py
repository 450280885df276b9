"""Fit parameters, their gradients and their states to the records of the update kernel."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, INT64, Array, DType
from leantensor.arrays.layout import merge_axes
from leantensor.arrays.views import address_of
from leantensor.kernels.cpu import update as fields
from leantensor.kernels.cpu.base.launch import count_tasks, events
from leantensor.kernels.cpu.update import ALL_ROWS, DENSE, GIVEN_ROWS, fill_records, update_rows
from leantensor.kernels.update_rules import ROWWISE_ADAGRAD

_LANES = 16
_FLAT_WIDTH = 512  # the rows into which one long run is cut, to share it among tasks
_PREFETCH_BYTES = 2048
_MOST_STATES = 3
_ZEROS = np.zeros(_LANES)  # the gradient of an absent row, in any dtype
_ZEROS_AT = address_of(_ZEROS)
_WALK_NAMES = {DENSE: "dense", ALL_ROWS: "all rows", GIVEN_ROWS: "given rows"}


class _MergedAxis(NamedTuple):
    size: int
    steps: tuple[int, ...]  # bytes: the gradient's, the parameter's, then the states'


class Fit(NamedTuple):
    """How the kernel takes one parameter."""

    signature: tuple[Any, ...]  # parameters that share it share a launch
    record: tuple[int, ...]  # from the field `WALK` on
    address_fields: tuple[int, ...]  # for the gradient, the parameter and each state


@lru_cache(maxsize=1024)
def fit(
    rule: int,
    walk: int,
    at_random: bool,
    shape: tuple[int, ...],
    *layouts: tuple[DType, tuple[int, ...]],
) -> Fit | None:
    """From the dtypes and byte strides of a gradient, its parameter and their states.

    None if the strides fit no table. The parameter is not empty. Row-wise Adagrad has one state,
    with one element for each row.
    """
    totals, totals_step, address_fields = None, 0, tuple(range(len(layouts)))
    if rule == ROWWISE_ADAGRAD:
        totals, totals_step, layouts = layouts[2][0], sum(layouts[2][1]), layouts[:2]
        address_fields = (*address_fields[:2], fields.TOTALS)
    dtypes = [dtype for dtype, _ in layouts]
    adjacent = _MergedAxis(1, tuple(dtype.itemsize for dtype in dtypes))
    axes = [
        _MergedAxis(n, tuple(steps[axis] for _, steps in layouts)) for axis, n in enumerate(shape)
    ]
    if walk != DENSE or totals is not None:  # rows have a meaning
        axes = [*(axes[:1] or [adjacent]), *(_merged(axes[1:]) or [adjacent])]
    elif len(axes := _merged(axes) or [adjacent]) == 1:
        size, steps = axes[0]
        pieces = _MergedAxis(-(-size // _FLAT_WIDTH), tuple(step * _FLAT_WIDTH for step in steps))
        axes = [pieces, _MergedAxis(_FLAT_WIDTH, steps)]
    if len(axes) > 2:
        return None
    (down, across), size = axes, math.prod(shape)
    lanes = _LANES if across.steps == adjacent.steps and across.size > 1 else 1
    absent = _MOST_STATES + 2 - len(dtypes)
    steps = (*(x for pair in zip(down.steps, across.steps, strict=True) for x in pair),)
    distance = max(1, min(16, _PREFETCH_BYTES // (across.size * dtypes[1].itemsize)))
    row_bytes = max(32, min(size, across.size) * sum(adjacent.steps))
    sizes = (walk, down.size, row_bytes, across.size, size, distance, totals_step)
    signature = (
        int, int, INT64, int, FLOAT64, dtypes[0], INT64, *dtypes, *[None] * absent, totals,
        rule, int(at_random), lanes,
    )  # fmt: skip
    return Fit(signature, (*sizes, *steps, *[0, 0] * absent), address_fields)


def _merged(axes: Sequence[_MergedAxis]) -> list[_MergedAxis]:
    """As few axes as cover the same elements, in the order of the parameter's memory."""
    ordered = sorted(axes, key=lambda axis: -abs(axis.steps[1]))
    return [_MergedAxis(x[0], x[1:]) for x in merge_axes((size, *steps) for size, steps in ordered)]


class Member(NamedTuple):
    fit: Fit
    recipe: int  # its row among the coefficients
    arrays: Sequence[int]  # where its gradient, parameter and states stand among the addresses
    rows: int | None  # where its gradient's rows stand among the sparse ones


class Launch:
    """The update of parameters that share a signature, less what changes from step to step."""

    def __init__(self, members: Sequence[Member]) -> None:
        signature = members[0].fit.signature
        self._variant, self._constants = update_rows.variant(signature), signature[-3:]
        self._records = np.zeros((len(members), fields.RECORD), INT64)
        self._records[:, fields.RECIPE] = [x.recipe for x in members]
        self._records[:, fields.WALK :] = [x.fit.record for x in members]
        # For each record, where its arrays stand among the addresses, and its rows; or -1.
        self._sources = np.full((len(members), fields.ROWS + 1), -1, INT64)
        for sources, member in zip(self._sources, members, strict=True):
            sources[list(member.fit.address_fields)] = member.arrays
            sources[fields.ROWS] = -1 if member.rows is None else member.rows
        self._positions = [x.arrays[0] for x in members]
        self._filling = fill_records.variant((INT64,) * 5 + (int,))
        self._kept = (address_of(self._records), address_of(self._sources), len(members))
        self._walks = Counter(("update_rows", _WALK_NAMES[x.fit.record[0]]) for x in members)

    def prepare(
        self, addresses: Array, rows: Array, coefficients: Array, keys: Mapping[int, Any]
    ) -> Callable[[], None]:
        """A function that makes the update and cannot fail.

        `rows` has an address and a count for each sparse gradient, whose row numbers are contiguous
        int64, increasing and in range. `coefficients` has a row for each recipe.
        All three are contiguous. `keys` are for rounding at random, by where a gradient stands.
        """
        records = np.empty(self._records.size + 1, INT64)
        records_at = address_of(records)
        self._filling.launch(1, records_at, address_of(addresses), address_of(rows), *self._kept)
        if self._constants[1]:
            records[fields.KEY : -1 : fields.RECORD] = [keys[x] for x in self._positions]
        work = records.item(-1)
        tasks = count_tasks(work)

        def run() -> None:
            self._variant.launch(
                tasks, tasks, work, address_of(records), len(self._records),
                address_of(coefficients), _ZEROS_AT, *[0] * 7, *self._constants,
            )  # fmt: skip
            for walk, count in self._walks.items():
                events[walk] += count

        return run
