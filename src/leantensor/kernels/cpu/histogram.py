"""Count predictions between sorted thresholds, for each of the two true classes."""

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, INT64, Array
from leantensor.kernels.cpu.base.launch import kernel
from leantensor.kernels.cpu.base.memory import Pointer, advance
from leantensor.kernels.cpu.rows import COLUMN, locate_row, plan_rows, steps_of
from leantensor.kernels.cpu.tiles import task_range

_CELLS_PER_THRESHOLD = 8
_MOST_CELLS = 2**14
_SCRATCH_BYTES = 2**21


def class_histograms(
    truth: Array, scores: Array, mask: Array | None, weights: Array | None, thresholds: Array
) -> Array:
    """`[c, k]`: the weight of class `c`'s samples whose score exceeds exactly `k` thresholds."""
    dtype, bins = INT64 if weights is None else FLOAT64, len(thresholds) + 1
    if not scores.size:
        return np.zeros((2, bins), dtype)
    arrays = tuple(steps_of(x, scores.ndim) for x in (scores, truth, mask, weights))
    plan = plan_rows(scores.shape, tuple(range(scores.ndim)), arrays, 0, 0)
    room = 2 * bins + 8
    tasks = max(1, min(plan.tasks, _SCRATCH_BYTES // (8 * room)))
    histograms = np.zeros((tasks, room), dtype)
    # An even grid over the thresholds narrows each search to the few in one cell.
    cells = min(_MOST_CELLS, _CELLS_PER_THRESHOLD * bins)
    finite = thresholds[np.isfinite(thresholds)]
    with np.errstate(all="ignore"):
        lowest, highest = (finite[0], finite[-1]) if len(finite) else (0.0, 0.0)
        density = float(np.clip(np.divide(cells, highest - lowest), 1e-300, 1e300))
        homes = np.clip((thresholds - lowest) * density, 0, cells).astype(INT64)
    firsts = np.searchsorted(homes, np.arange(cells + 2))
    _count(
        tasks, tasks, plan.units, plan.loops, len(plan.loops), plan.width, plan.longest,
        scores, truth, mask, weights, *plan.steps[:4], np.append(thresholds, np.inf), bins,
        firsts, cells, float(lowest), density, histograms, room,
    )  # fmt: skip
    return np.asarray(histograms.sum(axis=0)[: 2 * bins].reshape(2, bins))


@kernel
def _count(
    task: int, tasks: int, rows: int, loops: Pointer, depth: int, width: int, longest: int,
    scores: Pointer, truth: Pointer, mask: Pointer | None, weights: Pointer | None,
    score_step: int, truth_step: int, mask_step: int, weight_step: int,
    thresholds: Pointer, bins: int, firsts: Pointer, cells: int, lowest: float, density: float,
    histograms: Pointer, room: int,
) -> None:  # fmt: skip
    histograms += task * room
    for row in task_range(task, tasks, rows):
        at = locate_row(loops, depth, row)[0]
        for column in range(min(longest, width - at[COLUMN])):
            score = np.float64(advance(scores, at[0] + column * score_step)[0])
            position = (score - lowest) * density
            cell = int(min(position, float(cells)) if position > 0 else 0.0)  # NaN: cell 0
            low, high = firsts[cell], firsts[cell + 1]
            while high - low > 1:
                middle = (low + high) >> 1
                low, high = (middle, high) if thresholds[middle] < score else (low, middle)
            low += thresholds[low] < score
            slot = histograms + (low + bins * (advance(truth, at[1] + column * truth_step)[0] != 0))
            kept = True if mask is None else advance(mask, at[2] + column * mask_step)[0] != 0
            if weights is None:
                slot[0] += kept
            else:
                weight = np.float64(advance(weights, at[3] + column * weight_step)[0])
                slot[0] += weight if kept else 0.0
