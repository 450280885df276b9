"""Fit a parameter, its gradient and its states to the rows and columns of the update kernel."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT64, Array, DType
from leantensor.arrays.layout import merge_axes
from leantensor.arrays.views import address_of
from leantensor.kernels.cpu.base.launch import Variant, count_tasks, events
from leantensor.kernels.cpu.update import ALL_ROWS, DENSE, GIVEN_ROWS, update_rows
from leantensor.kernels.update_rules import ROWWISE_ADAGRAD, Coefficients

_LANES = 16
_FLAT_WIDTH = 512  # the rows into which one long run is cut, to share it among tasks
_PREFETCH_BYTES = 2048
_MOST_STATES = 3
_ZEROS = np.zeros(_LANES)  # the gradient of an absent row, in any dtype
_WALK_NAMES = {DENSE: "dense", ALL_ROWS: "all rows", GIVEN_ROWS: "given rows"}


class _Axis(NamedTuple):
    size: int
    steps: tuple[int, ...]  # bytes: the gradient's, the parameter's, then the states'


class _Plan(NamedTuple):
    variant: Variant
    height: int
    row_bytes: int
    words: tuple[int, ...]  # the kernel's arguments from `zeros` on


def prepare_update(
    rule: int, coefficients: Coefficients, parameter: Array, states: Sequence[Array],
    gradient: Array, rows: Array | None, skip_absent: bool,
) -> Callable[[], None] | None:  # fmt: skip
    """A function that makes the update and cannot fail; None if the strides fit no table.

    The parameter is not empty. `rows` is contiguous int64, increasing and in range; without it the
    gradient is dense. Row-wise Adagrad has one state, with one element for each row.
    """
    walk = DENSE if rows is None else GIVEN_ROWS if skip_absent else ALL_ROWS
    arrays = (gradient, parameter, *states)
    plan = _plan(rule, walk, parameter.shape, *[(x.dtype, x.strides) for x in arrays])
    if plan is None:
        return None
    count = 0 if rows is None else len(rows)
    visits = count if walk == GIVEN_ROWS else plan.height
    tasks = count_tasks(visits * plan.row_bytes, visits)

    def run() -> None:
        addresses = [address_of(x) for x in arrays]
        unused = [0] * (_MOST_STATES + 1 - len(states))
        place = 2 if rule == ROWWISE_ADAGRAD else len(addresses)
        addresses[place:place] = unused
        plan.variant.launch(
            tasks, tasks, visits, count, 0 if rows is None else address_of(rows),
            *addresses, *coefficients, *plan.words,
        )  # fmt: skip
        events["update_rows", _WALK_NAMES[walk]] += 1

    return run


@lru_cache(maxsize=1024)
def _plan(
    rule: int, walk: int, shape: tuple[int, ...], *layouts: tuple[DType, tuple[int, ...]]
) -> _Plan | None:
    totals, totals_step = None, 0
    if rule == ROWWISE_ADAGRAD:
        totals, totals_step, layouts = layouts[2][0], sum(layouts[2][1]), layouts[:2]
    dtypes = [dtype for dtype, _ in layouts]
    adjacent = _Axis(1, tuple(dtype.itemsize for dtype in dtypes))
    axes = [_Axis(n, tuple(steps[axis] for _, steps in layouts)) for axis, n in enumerate(shape)]
    if walk != DENSE or totals is not None:  # rows have a meaning
        axes = [*(axes[:1] or [adjacent]), *(_merged(axes[1:]) or [adjacent])]
    elif len(axes := _merged(axes) or [adjacent]) == 1:
        size, steps = axes[0]
        pieces = _Axis(-(-size // _FLAT_WIDTH), tuple(step * _FLAT_WIDTH for step in steps))
        axes = [pieces, _Axis(_FLAT_WIDTH, steps)]
    if len(axes) > 2:
        return None
    down, across = axes
    lanes = _LANES if across.steps == adjacent.steps and across.size > 1 else 1
    absent = _MOST_STATES + 2 - len(dtypes)
    steps = (*(x for pair in zip(down.steps, across.steps, strict=True) for x in pair),)
    distance = max(1, min(16, _PREFETCH_BYTES // (across.size * dtypes[1].itemsize)))
    sizes = (walk, across.size, math.prod(shape), distance, *steps, *[0, 0] * absent, totals_step)
    variant = update_rows.variant((
        int, int, int, INT64, *dtypes, *[None] * absent, totals,
        *[float] * len(Coefficients._fields), dtypes[0], *[int] * len(sizes), rule, lanes,
    ))  # fmt: skip
    row_bytes = max(32, across.size * sum(adjacent.steps))
    return _Plan(variant, down.size, row_bytes, (address_of(_ZEROS), *sizes, rule, lanes))


def _merged(axes: Sequence[_Axis]) -> list[_Axis]:
    """As few axes as cover the same elements, in the order of the parameter's memory."""
    ordered = sorted(axes, key=lambda axis: -abs(axis.steps[1]))
    return [_Axis(x[0], x[1:]) for x in merge_axes((size, *steps) for size, steps in ordered)]
