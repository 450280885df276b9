"""Run the untouched model, as its users do, and say how its outputs came out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from leantensor.auditor.checks.nodes import Survey, is_all_nan
from leantensor.auditor.findings import Fault, Finding, Remark
from leantensor.auditor.minimise import minimise
from leantensor.auditor.numerics.deviation import (
    Allowance,
    furthest,
    is_float,
    measure,
    output_error,
    tensor_pairs,
)
from leantensor.auditor.numerics.envelope import (
    BRIEF,
    QUICK,
    THOROUGH,
    Leeway,
    Outcome,
    Witness,
    judge_outputs,
)
from leantensor.auditor.numerics.limits import LARGE_ERROR, plain_limits
from leantensor.auditor.numerics.noise import MARGIN, Noise, has_nan
from leantensor.auditor.report.data import OutputResult
from leantensor.auditor.subject import Rule, Subject
from leantensor.auditor.tasks import is_cache
from leantensor.auditor.walk import Walk, outputs_of
from leantensor.program.errors import BackendError
from leantensor.program.values import Value, Values

REPEAT_SECONDS = 0.25  # a race may show in one run of ten, or of a hundred
_MOST_REPEATED_BYTES = 128 * 2**20  # a model that computes more is too slow to repeat
_SLIGHT_ERROR = 1e-4
_WORSE = ("matches", "rounding", "unchecked", "differs")


class Trial(NamedTuple):
    got: Values | None
    failure: str | None
    outcomes: dict[str, Outcome]  # for the outputs that the reference vouches for
    varies: bool = False

    @property
    def wrong(self) -> set[str]:
        return {name for name, x in self.outcomes.items() if x.status == "differs"}

    @property
    def is_wrong(self) -> bool:
        return self.got is None or bool(self.wrong)

    @property
    def far_off(self) -> dict[str, Outcome]:
        return far_off(self.outcomes)


def far_off(outcomes: Mapping[str, Outcome]) -> dict[str, Outcome]:
    """The outputs with a large error that rounding could explain."""
    rounded = {name: x for name, x in outcomes.items() if x.status == "rounding"}
    return {name: x for name, x in rounded.items() if x.deviation.error > LARGE_ERROR}


def run_whole(subject: Subject, survey: Survey, seconds: float = REPEAT_SECONDS) -> Trial:
    """Each output's outcome is its worst over as many runs as are cheap."""
    expected = {name: x for name, x in survey.expected.items() if name not in survey.doubtful}
    unaffected = expected.keys() - subject.program.downstream(survey.faulty)
    try:
        runs = subject.run()
        is_cheap = (
            unaffected and not subject.is_costly and survey.result_bytes <= _MOST_REPEATED_BYTES
        )
        repeats = subject.run(unaffected, seconds) if is_cheap else []
    except BackendError as error:
        return Trial(None, str(error), {})
    most_runs = THOROUGH if unaffected else QUICK
    runs += [x for x in repeats if output_error(x, {n: runs[0][n] for n in unaffected})]
    worst = max(runs, key=lambda got: output_error(got, expected))
    judged = [
        _by_the_tail(survey, got, expected)
        or judge_outputs(subject, got, expected, survey.leeway, most_runs)
        for got in ([runs[0]] if worst is runs[0] else [runs[0], worst])
    ]
    outcomes = {
        name: max((each[name] for each in judged), key=lambda x: _WORSE.index(x.status))
        for name in expected
    }
    return Trial(worst, None, outcomes, varies=len(runs) > 1)


def _by_the_tail(survey: Survey, got: Values, expected: Values) -> dict[str, Outcome] | None:
    """A run with noise in only its last nodes is a right one too, and mostly reaches far enough."""
    if survey.tail and not survey.is_coarse and output_error(got, expected) < _SLIGHT_ERROR:
        outcomes = judge_outputs(survey.tail, got, expected, Leeway(), BRIEF)
        if all(x.status != "differs" for x in outcomes.values()):
            return outcomes
    return None


def describe_outputs(subject: Subject, survey: Survey, trial: Trial) -> Iterator[Finding]:
    vacuous = 0
    for name in subject.outputs:
        value, outcome = survey.expected.get(name), trial.outcomes.get(name)
        if outcome is None:
            why = trial.failure or f"it depends on {survey.doubtful[name]!r}, which is unchecked"
            yield OutputResult(name=name, status="unchecked", reason=why)
            continue
        status, reason = outcome.status, outcome.reason
        if status == "differs":
            reason = outcome.deviation.describe()
        elif is_all_nan(value) or (subject.lacks_data and getattr(value, "size", 1) == 0):
            status, vacuous = "unchecked", vacuous + 1
            reason = "it is all NaN" if is_all_nan(value) else "it is empty, as an input is"
        yield OutputResult(name=name, status=status, error=outcome.deviation.error, reason=reason)
    blank = [is_all_nan(x) or getattr(x, "size", 1) == 0 for x in _fed(subject)]
    if vacuous == len(subject.outputs) or (blank and all(blank)):
        yield Remark("On these inputs there are no numbers to check.", "vacuous")
    if any(map(has_nan, survey.expected.values())) and not any(map(has_nan, _fed(subject))):
        first = next((x for x in Walk(subject) if any(map(has_nan, x.outputs))), None)
        where = f"; it starts at {first.node.name!r}" if first else ""
        yield Remark(f"On these inputs the model itself gives NaN{where}.")


def _fed(subject: Subject) -> Iterator[object]:
    return (x for name, x in subject.given.items() if name not in subject.constants)


def blame_floors(subject: Subject, survey: Survey, trial: Trial) -> Iterator[Fault]:
    """An error that is tiny beside 1 is a fault after all if the model makes it large."""
    expected = {name: survey.expected[name] for name in trial.far_off.keys() | trial.wrong}

    def errors_by(rule: Rule) -> dict[str, float]:
        got = outputs_of(subject, rule)
        pairs = {n: tensor_pairs(got[n], x) for n, x in expected.items() if n in got}
        return {
            name: max((furthest(*x).error for x in each if not _is_within_floor(*x)), default=0.0)
            for name, each in pairs.items()
        }

    @cache
    def by_noise(run: int) -> dict[str, float]:
        return errors_by(Noise(subject, run))

    def is_usual(name: str, error: float) -> bool:
        """Where ties of a quantiser tip one after another, any rounding does as much."""
        moves = (by_noise(run).get(name, 0.0) for run in range(QUICK))
        return any(error <= MARGIN * x < math.inf for x in moves)

    def harm(names: Sequence[str]) -> float:
        errors = errors_by(Witness(subject, names)).items()
        return max([x for n, x in errors if x > LARGE_ERROR and not is_usual(n, x)], default=0.0)

    suspects = list(survey.floored)
    while expected and suspects and harm(suspects):
        guilty = minimise(suspects, harm)
        for step in (x for x in Walk(subject) if x.node.name in guilty):
            piece, fault = subject.alone(step), survey.floored[step.node.name]
            (got,) = piece.run()
            culprit = replace(fault.culprit, error=harm(guilty))
            yield Fault(culprit, piece.evidence(step.written, got))
        suspects = [name for name in suspects if name not in guilty]


def _is_within_floor(got: Value, expected: Value) -> bool:
    eps, worst, _ = plain_limits(expected.dtype) if is_float(expected) else (0, 0, 0)
    return measure(got, expected, Allowance(absolute=2 * worst * eps)).score <= 1


def describe_far_off(
    subject: Subject, far: Mapping[str, Outcome], behind_faults: set[str]
) -> Iterator[Finding]:
    """A large error is never just "rounding": it is a culprit's, or the model is that sensitive."""
    for name, (_, deviation, *_) in far.items():
        if name in behind_faults:
            reason = deviation.describe()
            yield OutputResult(name=name, status="differs", error=deviation.error, reason=reason)
    sensitive = [pair for pair in far.items() if pair[0] not in behind_faults]
    if not sensitive:
        return
    name, outcome = max(sensitive, key=lambda x: (not is_cache(x[0]), x[1].deviation.error))
    assert outcome.account
    yield Remark(
        f"The model is sensitive to rounding: output {name!r} is off by "
        f"{outcome.deviation.error:.2g}, and right kernels move it by {outcome.reach:.2g}. "
        f"The error grows most at {where_error_grows(subject, outcome.account())!r}.",
        topic="sensitive",
    )


def where_error_grows(subject: Subject, rule: Rule) -> str:
    """The node whose results are most times further off than its inputs, in a run by `rule`."""
    errors: dict[str, float] = {}
    steepest, name = 0.0, subject.nodes[-1].name
    for exact, other in zip(Walk(subject), Walk(subject, rule), strict=True):
        before = max((errors.get(x, 0.0) for x in exact.node.reads), default=0.0)
        # A mask only has to be very negative.
        telling = {name: _unmasked(x) for name, x in exact.written.items()}
        ours = {name: _unmasked(other.written.get(name)) for name in telling}
        after = 0.0 if exact.doubt else min(output_error(ours, telling), 1e3)
        errors.update(dict.fromkeys(exact.node.writes, 0.0 if math.isnan(after) else after))
        # Among errors that are still tiny, growth means little.
        if (growth := after / (before + 1e-5)) > steepest:
            steepest, name = growth, exact.node.name
    return name


def _unmasked(value: Value) -> Value:
    return np.where(value < -1e4, 0, value) if is_float(value) else value
