"""Score the gaps between two float arrays against an allowance, and add noise to one."""

import math
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, itemsize, prefetch, read, write
from leantensor.kernels.cpu.base.vectors import (
    any_lane,
    convert_like,
    float64s,
    full_like,
    lane_bits,
    lane_max,
    lane_sum,
    lowest_bit,
    maximum,
    multiply_add,
    where,
)
from leantensor.kernels.cpu.tiles import task_range

_LANES, NOISE_LANES = 8, 32
_AHEAD = 512  # elements
_ABSENT = np.empty(0, FLOAT64)


class Scores(NamedTuple):
    worst: float  # infinite where the two disagree about NaN or infinity
    position: int
    squares: float  # of the scores
    gap_squares: float  # of the finite gaps
    size_squares: float  # of the finite expected values


def score(
    got: Array,
    expected: Array,
    relative: float,
    absolute: float,
    each: Array | None,
    slack: Array | None,
) -> Scores:
    """Each element scores `(|got - expected| - slack) / (relative * |expected| + absolute + each)`.

    The arrays have one shape, and the first two one type.
    """
    extras = [_ABSENT if x is None else np.ascontiguousarray(x, FLOAT64) for x in (each, slack)]
    if got.shape != expected.shape or any(x.size not in (0, got.size) for x in extras):
        raise ValueError("the arrays to score differ in size")
    got, expected = (np.require(x, requirements=("C", "A")) for x in (got, expected))
    tasks = count_tasks(2 * got.nbytes)
    parts = np.zeros((tasks, 8))
    _score(
        tasks, tasks, got, expected, got.size, float(relative), float(absolute),
        extras[0], extras[0].size, extras[1], extras[1].size, parts, _LANES,
    )  # fmt: skip
    worst, position = parts[parts[:, 0].argmax(), :2].tolist()
    return Scores(worst, int(position), *parts[:, 2:5].sum(0).tolist())


@kernel
def _score(
    task: int, tasks: int, got: Pointer, expected: Pointer, count: int, relative: float,
    absolute: float, each: Pointer, has_each: int, slack: Pointer, has_slack: int, parts: Pointer,
    LANES: int,
) -> None:  # fmt: skip
    share, step = task_range(task, tasks, count), itemsize(got)
    zero = float64s(0.0, LANES)
    scored, gap_squares, size_squares, worst, position = zero, zero, zero, 0.0, 0
    for start in range(share.start, share.stop, LANES):
        left = share.stop - start
        x = convert_like(read(got + start, step, left, LANES), zero)
        y = convert_like(read(expected + start, step, left, LANES), zero)
        gap, size = abs(x - y), where(abs(y) < math.inf, abs(y), 0.0)
        excess, finite_gap = gap, gap
        if any_lane(~(gap < math.inf)):
            agree = (x == y) | ((x != x) & (y != y))
            finite_gap = where(gap < math.inf, gap, 0.0)
            excess = where((gap < math.inf) | agree, finite_gap, math.inf)
        allowed = size * relative + absolute
        if has_each:
            allowed = allowed + read(each + start, 8, left, LANES)
        if has_slack:
            excess = maximum(excess - read(slack + start, 8, left, LANES), 0.0)
        scores = where(excess > 0.0, excess / allowed, 0.0)
        if any_lane(scores > worst):
            worst = lane_max(scores)
            position = start + lowest_bit(lane_bits(scores == worst))
        scored = multiply_add(scores, scores, scored)
        gap_squares = multiply_add(finite_gap, finite_gap, gap_squares)
        size_squares = multiply_add(size, size, size_squares)
    part = parts + 8 * task
    part[0], part[1], part[2] = worst, float(position), lane_sum(scored)
    part[3], part[4] = lane_sum(gap_squares), lane_sum(size_squares)


def squares(got: Array, expected: Array) -> tuple[float, float]:
    """The sums of squares of `got - expected` and of `expected`, at the speed of reading them.

    Both are float32 of one shape. Only a NaN or an infinity among them gives a sum that is one.
    """
    if got.shape != expected.shape or not got.dtype == expected.dtype == FLOAT32:
        raise ValueError("the arrays must be float32, and of one shape")
    got, expected = (np.require(x, requirements=("C", "A")) for x in (got, expected))
    tasks = count_tasks(2 * got.nbytes)
    parts = np.zeros((tasks, 2))
    _squares(tasks, tasks, got, expected, got.size, parts, 2 * _LANES)
    gap_squares, size_squares = parts.sum(0).tolist()
    return gap_squares, size_squares


@kernel
def _squares(
    task: int, tasks: int, got: Pointer, expected: Pointer, count: int, parts: Pointer, LANES: int
) -> None:
    share, step = task_range(task, tasks, count), itemsize(got)
    gap_squares = size_squares = float64s(0.0, LANES)
    for start in range(share.start, share.stop, LANES):
        prefetch(got + (start + _AHEAD))
        prefetch(expected + (start + _AHEAD))
        y = convert_like(read(expected + start, step, share.stop - start, LANES), size_squares)
        gap = convert_like(read(got + start, step, share.stop - start, LANES), y) - y
        gap_squares = multiply_add(gap, gap, gap_squares)
        size_squares = multiply_add(y, y, size_squares)
    parts[2 * task], parts[2 * task + 1] = lane_sum(gap_squares), lane_sum(size_squares)


def add_noise(
    values: Array, noise: Array, start: int, size: float, splitter: float, largest: float,
    *, in_place: bool = False,
) -> Array:  # fmt: skip
    """`values * (1 + size * noise)` for float32 or float64, with `noise` read round and round.

    A value stays as it is if it would pass `largest`, or if Veltkamp's split with `splitter`
    leaves nothing over, which means that its last digits are zeros. A splitter of 0 keeps none.
    """
    values = np.require(values, requirements=("C", "A"))
    if noise.dtype != values.dtype or noise.size <= NOISE_LANES:
        raise ValueError("the noise must be longer than a vector, and of the values' type")
    result, period = values if in_place else np.empty_like(values), noise.size - NOISE_LANES
    tasks = count_tasks(2 * values.nbytes)
    _add_noise(
        tasks, tasks, values, result, values.size, noise, start % period, period,
        float(size), float(splitter), float(largest), NOISE_LANES,
    )  # fmt: skip
    return result


@kernel
def _add_noise(
    task: int, tasks: int, values: Pointer, result: Pointer, count: int, noise: Pointer,
    first: int, period: int, size: float, splitter: float, largest: float, LANES: int,
) -> None:  # fmt: skip
    share, step = task_range(task, tasks, count), itemsize(values)
    at = (first + share.start) % period
    for start in range(share.start, share.stop, LANES):
        left = share.stop - start
        x = read(values + start, step, left, LANES)
        noisy = multiply_add(x, read(noise + at, step, LANES, LANES) * full_like(x, size), x)
        spread = x * full_like(x, splitter)
        is_short = (spread - (spread - x) == x) & (spread != 0.0)
        is_kept = is_short | ~(abs(noisy) <= full_like(x, largest))
        write(result + start, step, left, where(is_kept, x, noisy), LANES)
        at = at + LANES - (period if at + LANES >= period else 0)
