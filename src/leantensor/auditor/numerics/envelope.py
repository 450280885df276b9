"""Judge the outputs of many nodes, whose roundings may add up to a large and harmless error.

An output is right if it lies within reach of noisy runs of the reference. That reach is measured
from the reference's result, or from that of another run that is known to be right.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Literal, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.auditor.numerics.deviation import (
    Allowance,
    Deviation,
    are_alike,
    cast_like,
    distance,
    furthest,
    is_float,
    measure,
    tensor_pairs,
    typical_size,
    underflow,
    worst_of,
)
from leantensor.auditor.numerics.headroom import Headroom
from leantensor.auditor.numerics.judgement import judge
from leantensor.auditor.numerics.limits import plain_limits
from leantensor.auditor.numerics.noise import MARGIN, PROBES, Noise, Probe
from leantensor.auditor.numerics.precision import FORMATS, undo_overflow
from leantensor.auditor.subject import Rule, Step, Subject
from leantensor.auditor.walk import outputs_of
from leantensor.program.error_models import Arithmetic
from leantensor.program.errors import BackendError
from leantensor.program.values import Value, Values

QUICK, THOROUGH = 4, 24  # the most noisy runs
_FEW_ELEMENTS = 4096
_FEW_NODES = 64
_MOST_WITNESSED = 512  # nodes in one run; each costs the backend a compilation
_ENOUGH_TO_POOL = 16
_JUMP = 2.0**-7  # a larger move is a tie that tipped, and says nothing of other elements


@dataclass(frozen=True)
class Leeway:
    """What is known of a subject beyond its reference values."""

    has_halves: bool = False
    has_open_values: bool = False  # undefined ones, or NaN
    loose: frozenset[str] = frozenset()  # nodes that are right in a way that noise does not imitate
    computed_in: str | None = None  # a narrower format that the backend is known to use
    stored: float = 0  # as for `Noise`: the subject is a converted copy, and no backend is involved


class Outcome(NamedTuple):
    status: Literal["matches", "rounding", "unchecked", "differs"]
    deviation: Deviation
    reason: str | None = None
    account: Callable[[], Rule] | None = None  # makes the rule of the run that moved it most
    reach: float = 0.0  # how far that run moved it


class Witness:
    """A rule that passes on the backend's own results for these nodes, wherever they are right."""

    def __init__(self, subject: Subject, names: Collection[str]) -> None:
        self._subject, self._names, self._left = subject, names, _MOST_WITNESSED

    def __call__(self, step: Step) -> None:
        self._subject.compute(step, inside=self)
        if step.node.name not in self._names or step.doubt or step.has_bodies or not self._left:
            return
        self._left -= 1
        try:
            ((got,),) = self._subject.run_apart([step])
        except BackendError:
            return
        step.results = got if judge(step, got).is_right else step.results


def judge_outputs(
    subject: Subject, got: Values, expected: Values, leeway: Leeway, most_runs: int = THOROUGH
) -> dict[str, Outcome]:
    """An outcome for each of `expected`."""
    spreads = {name: _Spread(got[name], expected[name], leeway) for name in expected}

    def unsettled() -> dict[str, _Spread]:
        return {name: x for name, x in spreads.items() if x.outcome.status == "differs"}

    def try_centre(make: Callable[[], Rule]) -> None:
        outputs = outputs_of(subject, make()) if unsettled() else {}
        for name in outputs.keys() & unsettled():
            spreads[name].add_centre(outputs[name], make)

    computed_in = FORMATS.get(leeway.computed_in or "")
    for run in range(most_runs):
        if not any(x.may_still_grow(run) for x in unsettled().values()):
            break
        make = partial(Noise, subject, run, computed_in, leeway.stored)
        outputs = outputs_of(subject, noise := make())
        for name in outputs.keys() & unsettled():
            spreads[name].add_noisy_run(outputs[name], make, noise.takes_steps)
        if run == 0 and leeway.has_halves:
            try_centre(partial(Headroom, subject, always=True))
    for of_nan in (False, True) if leeway.has_open_values else ():
        for probe in PROBES:
            rule = Probe(subject, probe, of_nan=of_nan)
            outputs = outputs_of(subject, rule) if unsettled() else {}
            if not rule.has_probed:
                break
            for name in outputs.keys() & unsettled():
                spreads[name].excuse_reached(outputs[name], of_nan)
    names = set(leeway.loose)
    if most_runs == THOROUGH and len(subject.nodes) <= _FEW_NODES and not leeway.stored:
        moving = Arithmetic.MOVES
        names.update(x.name for x in subject.nodes if subject.model_of(x).arithmetic is not moving)
    if names:
        try_centre(partial(Witness, subject, names))
    return {name: spread.final_outcome() for name, spread in spreads.items()}


class _Spread:
    """One output, and how far right runs have moved each of its tensors."""

    def __init__(self, got: Value, expected: Value, leeway: Leeway) -> None:
        self._expected, self._reshapes = expected, False
        self._tensors = [_Tensor(*pair, leeway) for pair in tensor_pairs(got, expected)]
        is_close = self._measure()
        self.outcome = Outcome("matches" if is_close else "differs", self._deviation)

    def may_still_grow(self, run: int) -> bool:
        """A smooth spread is known after three runs; a near-tie may take many to tip."""
        return run < 3 or self._excess < 4 or any(x.may_tip for x in self._tensors)

    def add_noisy_run(self, value: Value, make: Callable[[], Rule], takes_steps: bool) -> None:
        for tensor, moved in self._beside(value):
            tensor.widen(moved, takes_steps)
        self._reconsider(value, make)

    def add_centre(self, value: Value, make: Callable[[], Rule]) -> None:
        for tensor, centre in self._beside(value):
            tensor.centres.append(centre)
        self._reconsider(value, make)

    def excuse_reached(self, value: Value, of_nan: bool) -> None:
        for tensor, moved in self._beside(value):
            if are_alike(moved, tensor.expected):
                tensor.excuse(distance(moved, tensor.expected) > 0)
        if self._measure():
            cause = "a NaN reaches" if of_nan else "ONNX leaves undefined"
            reason = f"it differs only in elements that {cause}"
            self.outcome = Outcome("unchecked" if of_nan else "matches", self._deviation, reason)

    def final_outcome(self) -> Outcome:
        status, deviation = self.outcome[:2]
        if status == "differs" and deviation.mismatch and self._reshapes:
            return Outcome("unchecked", deviation, "rounding alone can change its shape")
        if status in ("differs", "rounding") and not deviation.mismatch:
            # The element that is furthest off says more than the first to pass its limit.
            shown = worst_of(furthest(x.got, x.expected) for x in self._tensors)
            return self.outcome._replace(deviation=replace(shown, score=deviation.score))
        return self.outcome

    def _beside(self, value: Value) -> list[tuple["_Tensor", Value]]:
        values = [cast_like(*pair) for pair in tensor_pairs(value, self._expected)]
        pairs = list(zip(self._tensors, values, strict=False))
        self._reshapes |= any(
            hasattr(x, "shape") and not are_alike(x, y.expected) for y, x in pairs
        )
        return pairs if len(values) == len(self._tensors) else []

    def _measure(self) -> bool:
        measured = [tensor.measure() for tensor in self._tensors] or [(0.0, Deviation())]
        self._excess, self._deviation = max(measured, key=itemgetter(0))
        return self._excess <= 1

    def _reconsider(self, run: Value, make: Callable[[], Rule]) -> None:
        if (reach := furthest(run, self._expected).error) >= self.outcome.reach:
            self.outcome = self.outcome._replace(account=make, reach=reach)
        if self._measure():
            self.outcome = self.outcome._replace(status="rounding")


class _Tensor:
    def __init__(self, got: Value, expected: Value, leeway: Leeway) -> None:
        self.got, self.expected, self.centres = got, expected, [expected]
        self._each: Array | None = None
        self._level = self._largest = self._norm = self._bias = 0.0
        self._is_stored = bool(leeway.stored)
        self.may_tip = not is_float(expected) or expected.size <= _FEW_ELEMENTS
        if is_float(expected):
            dtype = FORMATS.get(leeway.computed_in or "", expected.dtype)
            dtype = min(expected.dtype, dtype, key=lambda x: x.itemsize)
            if leeway.computed_in:
                self.got = undo_overflow(got, expected, leeway.computed_in)
            self._limits, self._tiny = plain_limits(dtype), underflow(dtype)
            self._typical = typical_size(expected)

    def excuse(self, places: Array) -> None:
        if are_alike(self.got, self.expected) and self.got.dtype == self.expected.dtype:
            self.got = np.where(places, self.expected, self.got)
            self.centres = [
                np.where(places, self.expected, x) if are_alike(x, self.got) else x
                for x in self.centres
            ]

    def widen(self, moved: Value, takes_steps: bool) -> None:
        if not are_alike(moved, self.expected):
            self.centres += [moved] * are_alike(moved, self.got)
            return
        move = distance(moved, self.expected)
        if (flips := np.isinf(move)).any():  # into or out of NaN or infinity, as a right run may
            if are_alike(self.got, moved):
                self.excuse(flips & (np.isfinite(self.got) == np.isfinite(moved)))
            move = np.where(flips, 0, move)
        self._each = move if self._each is None else np.maximum(self._each, move)
        self._norm = max(self._norm, float(np.linalg.norm(move.ravel())))
        self._largest = max(self._largest, float(move.max(initial=0)) * takes_steps)
        if takes_steps and not self._is_stored and move.size and moved.dtype != object:
            self._bias = max(self._bias, _bias(moved, self.expected), self._norm / move.size)
        if is_float(moved) and move.size:
            share = max(_JUMP, 32 * self._limits.eps)
            is_jump = move > share * np.abs(self.expected) + share * self._typical
            is_mask = move > share * self._typical * 2**12
            if is_jump.mean() > 0.5 and move.size > _FEW_ELEMENTS and not takes_steps:
                is_jump = is_mask = np.zeros_like(is_jump)  # most moved: it is the spread, no tie
            squares = np.square(np.where(is_jump | is_mask, 0, move)).reshape(-1, *move.shape[-1:])
            level = math.sqrt(squares.mean())
            self._level = max(self._level, level)
            if level and squares.ndim == 2 and min(squares.shape) >= _ENOUGH_TO_POOL:
                # One draw can be small by luck, but not over a whole row or column.
                pooled = np.sqrt(np.outer(squares.mean(1), squares.mean(0))) / level
                self._each = np.maximum(self._each, pooled.reshape(move.shape))
            self.may_tip |= bool(is_jump.any()) and not takes_steps

    def measure(self) -> tuple[float, Deviation]:
        """The error as a share of what is allowed, from the nearest centre."""
        return min(map(self._measure_from, self.centres), key=itemgetter(0))

    def _measure_from(self, centre: Value) -> tuple[float, Deviation]:
        relative, absolute, norm = 0.0, 2 * self._largest, MARGIN * self._norm
        each = self._each if are_alike(self._each, centre) else None
        if is_float(centre):
            eps, worst, typical = self._limits
            relative, each = worst * eps, each if each is None else 2 * MARGIN * each
            absolute += relative * self._typical + self._tiny + 2 * MARGIN * self._level
        deviation = measure(self.got, centre, Allowance(relative, absolute, each))
        if is_float(centre):
            root = math.sqrt(centre.size)
            norm += typical * eps * (deviation.size + root * self._typical) + root * self._tiny
        share = deviation.gap / norm if norm else deviation.gap and math.inf
        if self._bias and not deviation.mismatch:  # Ties tip both ways; a zero point does not.
            share = max(share, _bias(self.got, centre) / (MARGIN * self._bias))
        return max(deviation.score, share), deviation


def _bias(a: Array, b: Array) -> float:
    with np.errstate(all="ignore"):
        gaps = np.asarray(a.astype(FLOAT64) - b.astype(FLOAT64))
        return abs(float(np.where(np.isfinite(gaps), gaps, 0).mean()))
