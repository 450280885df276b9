"""Softmax along the last axis, and the KL between two, with no temporaries and on all threads."""

import math

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, DType
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, itemsize, read, write
from leantensor.kernels.cpu.base.registry import primitive
from leantensor.kernels.cpu.base.vectors import (
    Vector,
    convert_like,
    first_lanes,
    float64s,
    full_like,
    lane_max,
    lane_sum,
    maximum,
    where,
)
from leantensor.kernels.cpu.exponential import exp_of_non_positive
from leantensor.kernels.cpu.tiles import task_range

_LANES = 8


def row_softmax(x: Array, work: DType, rounded: DType | None = None) -> Array:
    """Of a non-empty float32 or float64 array, computed in `work` and returned in `rounded`."""
    x = np.require(x, requirements=("C", "A"))
    result, width = np.empty(x.shape, work if rounded is None else rounded), x.shape[-1]
    tasks = count_tasks(4 * x.size * work.itemsize, x.size // width)
    # Terms wait for their sum in the result, or if that is narrower, in a row for each task.
    terms = result if result.dtype == work else np.empty((tasks, width), work)
    sizes = (x.size // width, width, terms is result)
    _softmax(tasks, tasks, x, result, terms, np.zeros(_LANES, work), *sizes, _LANES)
    return result


def row_divergences(got: Array, right: Array) -> Array:
    """KL(right ‖ got) for two non-empty matrices of logits. It is NaN unless a row is finite."""
    if got.shape != right.shape or got.dtype != right.dtype or got.ndim != 2:
        raise ValueError("the logits must be matrices of one shape and type")
    got, right = (np.require(x, requirements=("C", "A")) for x in (got, right))
    parts, tasks = np.empty((len(got), 3)), count_tasks(64 * got.size, len(got))
    peaks = (x.max(-1).astype(FLOAT64) for x in (got, right))
    _divergences(tasks, tasks, got, right, *peaks, parts, *got.shape, _LANES)
    ours, theirs, gaps = parts.T
    with np.errstate(all="ignore"):
        return np.asarray(gaps / theirs + np.log(ours / theirs))


@primitive
def _exp(x: Vector) -> Vector:
    return exp_of_non_positive(x)


@kernel
def _softmax(
    task: int, tasks: int, x: Pointer, result: Pointer, waiting: Pointer, zeros: Pointer,
    rows: int, width: int, in_result: int, LANES: int,
) -> None:  # fmt: skip
    step, wide_step = itemsize(x), itemsize(waiting)
    zero = read(zeros, wide_step, LANES, LANES)
    for row in task_range(task, tasks, rows):
        source, target = x + row * width, waiting + (row if in_result else task) * width
        peaks, sums = full_like(zero, -math.inf), float64s(0.0, LANES)
        for start in range(0, width, LANES):
            values = convert_like(read(source + start, step, width - start, LANES), zero)
            peaks = maximum(where(first_lanes(width - start, LANES), values, -math.inf), peaks)
        peak = lane_max(peaks)
        for start in range(0, width, LANES):
            left = width - start
            terms = _exp(convert_like(read(source + start, step, left, LANES), zero) - peak)
            sums = sums + convert_like(where(first_lanes(left, LANES), terms, 0.0), sums)
            write(target + start, wide_step, left, terms, LANES)
        share = full_like(zero, 1 / lane_sum(sums))
        for start in range(0, width, LANES):
            terms = read(target + start, wide_step, width - start, LANES)
            place = result + (row * width + start)
            write(place, itemsize(result), width - start, terms * share, LANES)


@kernel
def _divergences(
    task: int, tasks: int, got: Pointer, right: Pointer, our_peaks: Pointer, their_peaks: Pointer,
    parts: Pointer, rows: int, width: int, LANES: int,
) -> None:  # fmt: skip
    step, zero = itemsize(got), float64s(0.0, LANES)
    for row in task_range(task, tasks, rows):
        ours, theirs, gaps = zero, zero, zero
        for start in range(0, width, LANES):
            at, left = row * width + start, width - start
            a = convert_like(read(got + at, step, left, LANES), zero) - our_peaks[row]
            b = convert_like(read(right + at, step, left, LANES), zero) - their_peaks[row]
            terms = where(first_lanes(left, LANES), _exp(b), 0.0)
            ours = ours + where(first_lanes(left, LANES), _exp(a), 0.0)
            theirs, gaps = theirs + terms, gaps + terms * (b - a)
        part = parts + 3 * row
        part[0], part[1], part[2] = lane_sum(ours), lane_sum(theirs), lane_sum(gaps)
