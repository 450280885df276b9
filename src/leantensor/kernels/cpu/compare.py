"""One pass over two arrays that leaves only a summary of how they differ."""

import math

import numpy as np

from leantensor.arrays.dtypes import Array, complex_parts
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, advance, prefetch
from leantensor.kernels.cpu.base.registry import inline
from leantensor.kernels.cpu.base.vectors import (
    Vector,
    any_lane,
    count_lanes,
    first_lanes,
    float64s,
    lane_bits,
    lane_max,
    lane_min,
    lane_numbers,
    lane_sum,
    lowest_bit,
    maximum,
    minimum,
    rarely,
    where,
)
from leantensor.kernels.cpu.differences import (
    Number,
    add_squares,
    estimate,
    is_equal,
    is_finite,
    is_nan,
    judge,
    no_steps,
    read_number,
    read_scales,
    representable_steps,
    tolerance,
    zero_unless,
)
from leantensor.kernels.cpu.tiles import axis_steps, locate_tile, plan_tiles, task_range
from leantensor.kernels.summary import (
    ACTUAL_INF,
    ACTUAL_NAN,
    COUNT_FIELDS,
    EXPECTED_INF,
    EXPECTED_NAN,
    FIRST_MISMATCH,
    FLOAT_FIELDS,
    INF_MISMATCHED,
    MAX_ABS,
    MAX_REL,
    MISMATCHED,
    NAN_MISMATCHED,
    NOWHERE,
    SQUARES,
    STEPS,
    Rule,
)

_LANES = 8
_ALL_LANES = (1 << _LANES) - 1
_MARGIN = 2.0**-21
_PREFETCH_ELEMENTS = 256
_SMALLEST = 5e-324


def summarise(
    actual: Array,
    expected: Array,
    rule: Rule,
    *,
    mismatches_only: bool,
    step_scale: float = 1.0,
    scales: Array | None = None,
) -> tuple[Array, Array]:
    """Counts and floats as `kernels.summary` lays them out, one row for each task.

    With `mismatches_only` the maxima cover mismatches alone, and sums and steps are left at zero.
    """
    axes, tiles = plan_tiles(actual.shape, actual.strides, expected.strides)
    tasks = count_tasks(actual.nbytes + expected.nbytes, tiles)
    counts = np.zeros((tasks, COUNT_FIELDS), np.int64)
    floats = np.zeros((tasks, FLOAT_FIELDS), np.float64)
    _summarise(
        tasks, tasks, counts, floats, *complex_parts(actual), *complex_parts(expected),
        axes, len(axes), tiles, rule.rtol, rule.atol, rule.atol_rest, rule.equal_nan,
        step_scale, scales, rule.symmetric, mismatches_only,
    )  # fmt: skip
    return counts, floats


@inline
def _just_below(bound: float) -> float:
    """A bound that stays below this one through float32's rounding and range."""
    return min(bound, 1e30) * (1 - _MARGIN) if bound > 1e-30 else 0.0


@inline
def _just_above(bound: float) -> float:
    return max(bound, 1e-30) * (1 + _MARGIN) if bound > 0 else 0.0


@inline
def _count_non_finite(
    counts: Pointer, a: Number, b: Number, valid: Vector, equal_nan: int
) -> Vector:
    """Tally the NaNs and infinities, and return which of them are mismatches."""
    a_nan, b_nan = is_nan(a) & valid, is_nan(b) & valid
    a_inf, b_inf = ~is_finite(a) & ~a_nan & valid, ~is_finite(b) & ~b_nan & valid
    wrong_nan = a_nan ^ b_nan if equal_nan else a_nan | b_nan
    wrong_inf = (a_inf | b_inf) & ~(a_nan | b_nan | is_equal(a, b))
    counts[ACTUAL_NAN] += count_lanes(a_nan)
    counts[EXPECTED_NAN] += count_lanes(b_nan)
    counts[ACTUAL_INF] += count_lanes(a_inf)
    counts[EXPECTED_INF] += count_lanes(b_inf)
    counts[NAN_MISMATCHED] += count_lanes(wrong_nan)
    counts[INF_MISMATCHED] += count_lanes(wrong_inf)
    return wrong_nan | wrong_inf


@inline
def _record_maximum(
    counts: Pointer, floats: Pointer, field: int, values: Vector, rests: Vector, indices: Vector
) -> float:
    """Keep the largest value and its first index. Returns the least that could replace it."""
    value = lane_max(values)
    rest = lane_max(where(values == value, rests, -math.inf))
    index = lane_min(where((values == value) & (rests == rest), indices, NOWHERE))
    if (value, rest, -index) > (floats[field], floats[field + 1], -counts[field]):
        floats[field], floats[field + 1], counts[field] = value, rest, index
    best: float = floats[field]
    return _SMALLEST if best == 0 else max(best, 0.0)  # equal pairs are common: skip their ties


@kernel
def _summarise(
    task: int, tasks: int, counts: Pointer, floats: Pointer,
    a_real: Pointer, a_imaginary: Pointer | None, b_real: Pointer, b_imaginary: Pointer | None,
    axes: Pointer, rank: int, tiles: int,
    rtol: float, atol: float, atol_rest: float, equal_nan: int,
    step_scale: float, scales: Pointer | None,
    SYMMETRIC: int, MISMATCHES_ONLY: int,
) -> None:  # fmt: skip
    counts += task * COUNT_FIELDS
    floats += task * FLOAT_FIELDS
    counts[MAX_ABS] = counts[MAX_REL] = first_mismatch = NOWHERE
    floats[MAX_ABS] = floats[MAX_REL] = -1.0
    abs_bar = rel_bar = abs_below = rel_below = 0.0
    dull_gap = 0.0 if MISMATCHES_ONLY else -1.0  # the first finite pair is a record, even if equal
    rtol_below, rtol_above = _just_below(rtol), _just_above(rtol)
    atol_below, atol_above = _just_below(atol), _just_above(atol)
    mismatched = 0
    zero = float64s(0.0, _LANES)
    sums = (zero, zero, zero, zero)
    steps = no_steps(a_real, a_imaginary, b_real, b_imaginary, _LANES)
    factors = read_scales(scales)
    a_row_step, b_row_step, index_row_step = axis_steps(axes, rank - 2)
    a_step, b_step, index_step = axis_steps(axes, rank - 1)
    for tile in task_range(task, tasks, tiles):
        a_row, b_row, index_row, rows, columns = locate_tile(axes, rank, tile)
        for _ in range(rows):
            column = 0
            # In these columns a mismatch would come before the first one known.
            undecided_columns = (first_mismatch - index_row - 1) // max(index_step, 1) + 1
            while column < columns:
                # Most vectors are finite, clearly close or clearly not, and set no record. An
                # estimate with safety margins shows that at half the cost of the exact values.
                while column + _LANES <= columns:
                    a_at, b_at = a_row + column * a_step, b_row + column * b_step
                    a = read_number(a_real, a_imaginary, a_at, a_step, _LANES, _LANES)
                    b = read_number(b_real, b_imaginary, b_at, b_step, _LANES, _LANES)
                    prefetch(advance(a_real, a_at + _PREFETCH_ELEMENTS * a_step))
                    prefetch(advance(b_real, b_at + _PREFETCH_ELEMENTS * b_step))
                    rough_gap, rough_size = estimate(a, b, SYMMETRIC)
                    close = rough_gap < tolerance(rough_size, rtol_below, atol_below, SYMMETRIC)
                    far = rough_gap > tolerance(rough_size, rtol_above, atol_above, SYMMETRIC)
                    modest = rough_gap < minimum(rough_size * rel_below, abs_below)
                    dull = close | (far & modest) if MISMATCHES_ONLY else (close | far) & modest
                    if rarely(lane_bits(dull | (rough_gap <= dull_gap)) != _ALL_LANES):
                        break
                    far_count = count_lanes(far)
                    if rarely((far_count != 0) & (column < undecided_columns)):
                        break
                    mismatched += far_count
                    if not MISMATCHES_ONLY:
                        sums = add_squares(sums, a, b, factors)
                        steps = maximum(representable_steps(a, b, step_scale), steps)
                    column += _LANES
                left = columns - column
                if left == 0:
                    break

                a = read_number(a_real, a_imaginary, a_row + column * a_step, a_step, left, _LANES)
                b = read_number(b_real, b_imaginary, b_row + column * b_step, b_step, left, _LANES)
                valid = first_lanes(left, _LANES)
                usable, wrong_bits = is_finite(a) & is_finite(b), 0
                if lane_bits(usable) != _ALL_LANES:
                    wrong_bits = lane_bits(_count_non_finite(counts, a, b, valid, equal_nan))
                usable &= valid
                a, b = zero_unless(usable, a), zero_unless(usable, b)
                gap, rest, relative, wrong = judge(a, b, rtol, atol, atol_rest, SYMMETRIC)
                mismatched += count_lanes(wrong)
                wrong_bits |= lane_bits(wrong)
                index = index_row + column * index_step
                if wrong_bits != 0 and index + lowest_bit(wrong_bits) * index_step < first_mismatch:
                    first_mismatch = index + lowest_bit(wrong_bits) * index_step
                    undecided_columns = 0
                counted = wrong if MISMATCHES_ONLY else usable
                if any_lane(counted & ((gap >= abs_bar) | (relative >= rel_bar))):
                    indices = lane_numbers(_LANES) * index_step + index
                    values = where(counted, gap, -2.0)
                    abs_bar = _record_maximum(counts, floats, MAX_ABS, values, rest, indices)
                    values = where(counted, relative, -2.0)
                    rel_bar = _record_maximum(counts, floats, MAX_REL, values, zero, indices)
                    abs_below, rel_below, dull_gap = _just_below(abs_bar), _just_below(rel_bar), 0.0
                if not MISMATCHES_ONLY:
                    sums = add_squares(sums, a, b, factors)
                    steps = maximum(representable_steps(a, b, step_scale), steps)
                column += _LANES
            a_row, b_row = a_row + a_row_step, b_row + b_row_step
            index_row += index_row_step
    counts[MISMATCHED], counts[FIRST_MISMATCH] = mismatched, first_mismatch
    counts[STEPS] = lane_max(steps)
    for position in range(4):
        floats[SQUARES + position] = lane_sum(sums[position])
