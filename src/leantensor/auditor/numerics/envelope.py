"""Judge the outputs of many nodes, whose roundings may add up to a large and harmless error.

An output is right if it lies within reach of noisy runs of the reference. That reach is measured
from the reference's result, or from that of another run that is known to be right.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from leantensor.auditor.numerics.deviation import (
    Deviation,
    are_alike,
    cast_like,
    distance,
    furthest,
    is_float,
    tensor_pairs,
    worst_of,
)
from leantensor.auditor.numerics.headroom import Headroom
from leantensor.auditor.numerics.judgement import judge
from leantensor.auditor.numerics.limits import LARGE_ERROR
from leantensor.auditor.numerics.noise import LEVEL_RUNS, PROBES, Noise, Probe
from leantensor.auditor.numerics.precision import FORMATS
from leantensor.auditor.numerics.reach import Excess, Reach
from leantensor.auditor.subject import Rule, Step, Subject
from leantensor.auditor.walk import outputs_of
from leantensor.program.error_models import Arithmetic
from leantensor.program.errors import BackendError
from leantensor.program.values import Value, Values

QUICK, THOROUGH = 4, 24  # the most noisy runs; a near miss always gets the second
BRIEF = 3  # for a short cut, which is given up unless it nearly succeeds
_BY_LUCK = 32  # times its limit: how far off an element may seem after a few runs
_NEAR = 4
_FLOAT32_FLOOR = 2 * 2.0**-24
_FEW_NODES = 64
_MOST_WITNESSED = 512  # nodes in one run; each costs the backend a compilation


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

    def __init__(
        self, subject: Subject, names: Collection[str], most: int = _MOST_WITNESSED
    ) -> None:
        self._subject, self._names, self._left = subject, names, most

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

    @cache
    def outputs_by(make: Callable[[], Rule]) -> Values:
        return outputs_of(subject, make())

    def try_centre(make: Callable[[], Rule]) -> None:
        outputs = outputs_by(make) if unsettled() else {}
        for name in outputs.keys() & unsettled():
            spreads[name].add_centre(outputs[name], make)

    def add_noisy_runs(first: int) -> int:
        """Returns the first run that was not made."""
        computed_in = FORMATS.get(leeway.computed_in or "")
        for run in range(first, THOROUGH if most_runs else 0):
            if not any(x.may_still_grow(run, most_runs) for x in unsettled().values()):
                return run
            is_light = run < QUICK and all(x.needs_only_luck for x in unsettled().values())
            make = partial(Noise, subject, run, computed_in, leeway.stored, is_light)
            outputs = outputs_of(subject, noise := make())
            for name in outputs.keys() & unsettled():
                spreads[name].add_noisy_run(outputs[name], make, noise)
            if run == 0 and leeway.has_halves and not is_likely_wide:
                try_centre(in_float32)
        return THOROUGH

    # Most runtimes for CPUs compute a few half-precision nodes in float32, and need no noise.
    is_likely_wide = leeway.has_halves and most_runs == QUICK and not leeway.stored
    is_likely_wide &= all(x.outcome.deviation.error < LARGE_ERROR for x in spreads.values())
    in_float32 = partial(Headroom, subject, always=True)
    if is_likely_wide:
        try_centre(in_float32)
    made = add_noisy_runs(0)
    for of_nan in (False, True) if leeway.has_open_values else ():
        for probe in PROBES:
            rule = Probe(subject, probe, of_nan=of_nan)
            outputs = outputs_of(subject, rule) if unsettled() else {}
            if not rule.has_probed:
                break
            for name in outputs.keys() & unsettled():
                spreads[name].excuse_reached(outputs[name], of_nan)
    add_noisy_runs(made)  # what is now excused may have made them give up
    may_be_wide = most_runs and leeway.has_halves and not leeway.stored and unsettled()
    if may_be_wide and any(subject.model_of(x).near_one for x in subject.nodes):
        # Half precision rounds this noise away, but a run in float32 keeps it, as in 1 + tanh(x).
        wide, lifted = outputs_by(in_float32), outputs_of(subject, in_float32(lift=_FLOAT32_FLOOR))
        for name in wide.keys() & lifted.keys() & unsettled().keys():
            spreads[name].add_move(wide[name], lifted[name])
    names = set(leeway.loose)
    # A slight bias of a right kernel grows with the depth, and noise only with its root.
    is_near = not subject.is_costly and all(x.is_near_miss for x in unsettled().values())
    is_due = (is_near or len(subject.nodes) <= _FEW_NODES) and not subject.converts_pieces
    most = _MOST_WITNESSED
    if most_runs == THOROUGH and is_due and not leeway.stored and unsettled():
        most = max(most, len(subject.nodes))
        moving = Arithmetic.MOVES
        names.update(x.name for x in subject.nodes if subject.model_of(x).arithmetic is not moving)
    if names:
        try_centre(partial(Witness, subject, names, most))
    return {name: spread.final_outcome() for name, spread in spreads.items()}


class _Spread:
    """One output, and how far right runs have moved each of its tensors."""

    def __init__(self, got: Value, expected: Value, leeway: Leeway) -> None:
        self._expected, self._reshapes = expected, False
        self._steps_levels = False
        self._has_choices = False
        settings = leeway.computed_in, bool(leeway.stored), leeway.has_halves
        self._tensors = [Reach(a, b, *settings) for a, b in tensor_pairs(got, expected)]
        is_close = self._measure()
        self.outcome = Outcome("matches" if is_close else "differs", self._deviation)

    @property
    def is_near_miss(self) -> bool:
        return self._excess.share < _NEAR

    @property
    def needs_only_luck(self) -> bool:
        """Whether the noise is large enough, and has only happened to spare some elements."""
        return self.is_near_miss and self._excess.overall <= 1

    def may_still_grow(self, run: int, most_runs: int) -> bool:
        """A smooth spread is known after three runs, but not each element's; nor a near-tie."""
        share, _, overall = self._excess
        if most_runs == BRIEF:
            return not run or (run < BRIEF and self.is_near_miss)
        if overall <= 1 and (share < _BY_LUCK or run < QUICK):
            return True
        if self._steps_levels and run < LEVEL_RUNS and (overall < _NEAR or most_runs == THOROUGH):
            return True
        may_tip = any(x.may_tip for x in self._tensors) and (self._has_choices or share < _BY_LUCK)
        return run < most_runs and (run < 3 or share < _NEAR or may_tip)

    def add_noisy_run(self, value: Value, make: Callable[[], Rule], noise: Noise) -> None:
        self._has_choices |= noise.has_choices
        self._steps_levels |= noise.steps_levels
        for tensor, moved in self._beside(value):
            tensor.widen(moved, noise.takes_steps)
        self._reconsider(value, make)

    def add_move(self, start: Value, end: Value) -> None:
        """As far as it is between these two, from any centre."""
        for (tensor, a), (_, b) in zip(self._beside(start), self._beside(end), strict=False):
            if is_float(a) and are_alike(a, tensor.expected) and are_alike(a, b):
                with np.errstate(all="ignore"):
                    move = np.nan_to_num(b - a, posinf=0, neginf=0)
                    tensor.widen(np.asarray(tensor.expected + move), takes_steps=False)
        if self._measure():
            self.outcome = self.outcome._replace(status="rounding")

    def add_centre(self, value: Value, make: Callable[[], Rule]) -> None:
        for tensor, centre in self._beside(value):
            tensor.add_centre(centre)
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
            if status == "differs" and self._excess.overall <= 1 and deviation.score > 1:
                # Only a small part is wrong, and the furthest is a large value that is right.
                shown = replace(deviation, gap=shown.gap, size=shown.size)
            return self.outcome._replace(deviation=replace(shown, score=deviation.score))
        return self.outcome

    def _beside(self, value: Value) -> list[tuple[Reach, Value]]:
        values = [cast_like(*pair) for pair in tensor_pairs(value, self._expected)]
        pairs = list(zip(self._tensors, values, strict=False))
        self._reshapes |= any(
            hasattr(x, "shape") and not are_alike(x, y.expected) for y, x in pairs
        )
        return pairs if len(values) == len(self._tensors) else []

    def _measure(self) -> bool:
        measured = (tensor.measure() for tensor in self._tensors)
        self._excess = max(measured, key=lambda x: x.share, default=Excess())
        self._deviation = self._excess.deviation
        return self._excess.share <= 1

    def _reconsider(self, run: Value, make: Callable[[], Rule]) -> None:
        if (reach := furthest(run, self._expected).error) >= self.outcome.reach:
            self.outcome = self.outcome._replace(account=make, reach=reach)
        if self._measure():
            self.outcome = self.outcome._replace(status="rounding")
