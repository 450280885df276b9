"""From a few noisy runs to the noise of each element, by pooling it with those that are like it.

Elements are alike if they have about the same size, or share a row, a column or a channel. So the
boxes in a detector's output say nothing of its scores, and a mask nothing of what it leaves.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array
from leantensor.program.dtypes import widen

_ENOUGH = 16  # elements in a pool
_GAP = 3  # between two classes, from which on they are never one pool
_MUCH_LESS = 4
_STEPS_IN_A_SLICE = 16  # the fewest that its largest value is taken to have


class Pools:
    def __init__(self, expected: Array) -> None:
        sizes = np.abs(expected.astype(FLOAT64))
        self._sizes = np.where(sizes < np.inf, sizes, 0)
        self._is_zero = self._sizes == 0
        self._pools = _by_size(self._sizes)
        self._counts = np.maximum(np.bincount(self._pools.ravel(), minlength=2), 1)

    def level(self, moves: Array) -> Array:
        """The root mean square of each element's moves."""
        squares = np.square(moves)
        means = np.bincount(self._pools.ravel(), squares.ravel(), 2) / self._counts
        found = means[self._pools]
        shares = np.divide(squares, found, out=np.ones_like(found), where=found > 0)
        for others in _slices(moves.shape):
            factor = shares.mean(others, keepdims=True)
            found, shares = found * factor, shares / np.where(factor, factor, 1)
        # A zero may be a value that was only just cut off, which another kernel lets through.
        of_zeros = max(means[1], squares.max(initial=0, where=self._is_zero) / 4)
        return np.asarray(np.sqrt(np.where(self._is_zero, of_zeros, found)))

    def step(self, moves: Array) -> Array:
        """How far each element jumps when a tie tips. Most do not in any one run."""
        peaks = np.zeros(len(self._counts))
        np.maximum.at(peaks, self._pools.ravel(), moves.ravel())
        peaks[1:] = np.maximum.accumulate(peaks[1:])
        peaks[0] = peaks[:2].max()
        found = peaks[self._pools]
        widest = np.maximum(2 * moves, self._sizes / _STEPS_IN_A_SLICE)
        for others in _slices(moves.shape):
            found = np.minimum(found, widest.max(others, keepdims=True))
        # Quantised values are multiples of their step, so the finest is no more than the least.
        finest = self._sizes.min(initial=moves.max(initial=0), where=~self._is_zero)
        return np.asarray(np.maximum(found, finest))


def capped_by_slices(values: Array, size: float) -> Array | None:
    """For each element `size`, or less if all of its row or column is less. None if none is."""
    sizes, found = np.abs(widen(values, FLOAT32)), np.full([1] * values.ndim, size)
    for others in _slices(values.shape, _ENOUGH // 2):
        peaks = sizes.max(others, keepdims=True)
        if (is_less := (peaks > 0) & (peaks < size / _MUCH_LESS)).any():
            found = np.minimum(found, np.where(is_less, peaks, size))
    return np.broadcast_to(found, values.shape) if found.size > 1 else None


def _slices(shape: tuple[int, ...], fewest: int = _ENOUGH) -> Iterator[tuple[int, ...]]:
    """For each axis whose slices have enough elements, the other axes."""
    for axis, length in enumerate(shape):
        if length > 1 and math.prod(shape) >= fewest * length:
            yield tuple(x for x in range(len(shape)) if x != axis)


def _by_size(sizes: Array) -> Array:
    """A pool's number for each: 0 for zeros, and then rising. A class spans a factor of 4."""
    classes = np.where(sizes > 0, np.frexp(sizes)[1] // 2 + 540, 0)
    counts = np.bincount(classes.ravel(), minlength=1)
    numbers, pool, held = np.zeros(len(counts), np.intp), 0, 0
    for before, at in itertools.pairwise([0, *np.flatnonzero(counts[1:]) + 1]):
        if held >= _ENOUGH or at - before >= _GAP:
            pool, held = pool + 1, 0
        numbers[at], held = pool, held + counts[at]
    return np.asarray(numbers[classes])
