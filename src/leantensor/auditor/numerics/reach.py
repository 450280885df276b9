"""How far right runs move one tensor, and whether a result lies within that."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, float_info
from leantensor.auditor.numerics.deviation import (
    Allowance,
    Deviation,
    are_alike,
    cast_like,
    distance,
    finest_size,
    is_float,
    is_half,
    measure,
    typical_size,
    underflow,
)
from leantensor.auditor.numerics.limits import plain_limits
from leantensor.auditor.numerics.noise import MARGIN
from leantensor.auditor.numerics.pools import Pools, capped_by_slices
from leantensor.auditor.numerics.precision import FORMATS, undo_overflow
from leantensor.program.dtypes import widen
from leantensor.program.values import Value

_FEW_ELEMENTS = 4096
_HALF = np.empty(0, FLOAT16)
_JUMP = 2.0**-7  # a larger move is a tie that tipped, and says nothing of other elements
# In steps of a half-precision type. Truncating leans by 0.5, or by half of that where many
# results are exact, as sums of two are.
_LEAST_LEAN, _STANDARD_ERRORS, _ENOUGH_TO_LEAN = 0.1, 3.5, 16


class Excess(NamedTuple):
    """An error as a share of what is allowed."""

    share: float = 0.0
    deviation: Deviation = Deviation()
    overall: float = 0.0  # the same in the L2 norm alone, which few runs are enough to know


class Reach:
    def __init__(
        self, got: Value, expected: Value, computed_in: str | None, stored: bool, has_halves: bool
    ) -> None:
        self.got, self.expected, self.centres = got, expected, [expected]
        self._each: Array | None = None  # what the runs so far allow each element
        self._excused: Array | None = None
        self._norm = self._bias = self._lean = 0.0
        self._is_stored = stored
        self.may_tip = not is_float(expected) or expected.size <= _FEW_ELEMENTS
        if is_float(expected):
            dtype = FORMATS.get(computed_in or "", expected.dtype)
            dtype = min(expected.dtype, dtype, key=lambda x: x.itemsize)
            if computed_in:
                self.got = undo_overflow(got, expected, computed_in)
            self._limits, self._tiny = plain_limits(dtype), underflow(dtype)
            # Cast from float16, it has that type's subnormal steps, which swallow a run's noise.
            if (
                has_halves
                and expected.itemsize > 2
                and np.array_equal(cast_like(expected, _HALF), expected)
            ):
                self._tiny = max(self._tiny, underflow(FLOAT16))
            self._finest = finest_size(expected)
            self._sizes: Value = capped_by_slices(expected, self._finest)

    def excuse(self, places: Array) -> None:
        if are_alike(self.got, self.expected) and self.got.dtype == self.expected.dtype:
            self.got = np.where(places, self.expected, self.got)
            self._excused = places if self._excused is None else places | self._excused
            self.centres = list(map(self._masked, self.centres))

    def add_centre(self, centre: Value) -> None:
        self.centres.append(self._masked(centre))

    def _masked(self, centre: Value) -> Value:
        if self._excused is None or not are_alike(centre, self.got):
            return centre
        return np.where(self._excused, self.expected, centre)

    def widen(self, moved: Value, takes_steps: bool) -> None:
        if not are_alike(moved, self.expected):
            self.centres += [moved] * are_alike(moved, self.got)
            return
        move = distance(moved, self.expected)
        if (flips := np.isinf(move)).any():  # into or out of NaN or infinity, as a right run may
            if are_alike(self.got, moved):
                self.excuse(flips & (np.isfinite(self.got) == np.isfinite(moved)))
            move = np.where(flips, 0, move)
        self._norm = max(self._norm, float(np.linalg.norm(move.ravel())))
        if takes_steps and not self._is_stored and move.size and moved.dtype != object:
            self._bias = max(self._bias, _bias(moved, self.expected), self._norm / move.size)
        if is_float(moved) and move.size:
            each = self._allowed(move, takes_steps)
            self._lean = max(self._lean, 2 * self._leaning(moved, self.expected))
        else:
            each = move + 2 * move.max(initial=0) * takes_steps
        self._each = np.asarray(each if self._each is None else np.maximum(self._each, each))

    def measure(self) -> Excess:
        """From the nearest centre."""
        return min(map(self._measure_from, self.centres), key=lambda x: x.share)

    @cached_property
    def _pools(self) -> Pools:
        return Pools(self.expected)

    def _allowed(self, move: Array, takes_steps: bool) -> Array:
        share = max(_JUMP, 32 * self._limits.eps)
        is_jump = move > share * np.abs(self.expected) + share * typical_size(self.expected)
        if is_jump.mean() > 0.5 and move.size > _FEW_ELEMENTS and not takes_steps:
            is_jump = np.zeros_like(is_jump)  # most moved: it is the spread, and no tie
        self.may_tip |= bool(is_jump.any()) and not takes_steps
        each = 2 * MARGIN * (move + self._pools.level(np.where(is_jump, 0, move)))
        return np.asarray(each + 2 * self._pools.step(move) if takes_steps else each)

    def _measure_from(self, centre: Value) -> Excess:
        relative, absolute, norm = 0.0, 0.0, MARGIN * self._norm
        each = self._each if are_alike(self._each, centre) else None
        if is_float(centre):
            eps, worst, typical = self._limits
            relative, absolute = worst * eps, self._tiny
            if are_alike(self._sizes, centre):
                each = relative * self._sizes + (0 if each is None else each)
            else:
                absolute += relative * self._finest
        deviation = measure(self.got, centre, Allowance(relative, absolute, each))
        if is_float(centre):
            root = math.sqrt(centre.size)
            norm += typical * eps * (deviation.size + root * self._finest) + root * self._tiny
        overall = deviation.gap / norm if norm else deviation.gap and math.inf
        shares = [deviation.score, overall]
        if self._bias and not deviation.mismatch:  # Ties tip both ways; a zero point does not.
            shares.append(_bias(self.got, centre) / (MARGIN * self._bias))
        if deviation.gap and not deviation.mismatch:
            shares.append(self._leaning(self.got, centre) / max(self._lean, _LEAST_LEAN))
        return Excess(max(shares), deviation, math.inf if deviation.error == math.inf else overall)

    def _leaning(self, values: Value, centre: Value) -> float:
        """By how many steps they surely lie to one side, or nearer to zero. Rounding does not."""
        if self._is_stored or not is_half(centre):
            return 0.0
        # Equal values all round alike, so each counts once.
        places, last = np.flatnonzero(np.isfinite(widen(values, FLOAT32))), np.full(2**16, -1)
        last[centre.ravel().view(np.uint16)[places]] = places
        a, b = (x.ravel()[last[last >= 0]].astype(FLOAT64) for x in (values, centre))
        # Small results are mostly left over from sums, whose terms have far larger steps.
        least = max(typical_size(centre) / 4, self._tiny)
        is_large = np.isfinite(b) & (np.abs(b) > least)
        if np.count_nonzero(is_large) < _ENOUGH_TO_LEAN:
            return 0.0
        a, b = a[is_large], b[is_large]
        step = np.ldexp(float(float_info(centre.dtype).eps), np.frexp(b)[1] - 1)
        off = np.clip((a - b) / step, -2, 2)
        doubt = _STANDARD_ERRORS * max(off.std(), 0.5) / math.sqrt(off.size)
        return float(max(abs(off.mean()), abs((off * np.sign(b)).mean())) - doubt)


def _bias(a: Array, b: Array) -> float:
    with np.errstate(all="ignore"):
        gaps = np.asarray(a.astype(FLOAT64) - b.astype(FLOAT64))
        return abs(float(np.where(np.isfinite(gaps), gaps, 0).mean()))
