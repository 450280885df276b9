"""Hold each node to the reference, on the reference's inputs."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from leantensor.auditor.checks.replay import Answer, replay, replayed, windows
from leantensor.auditor.checks.stray_casts import stray_cast
from leantensor.auditor.findings import (
    Checked,
    Fault,
    Figure,
    Finding,
    OverNan,
    Progress,
    Sampled,
    culprit_of,
)
from leantensor.auditor.numerics.deviation import Deviation, is_float, is_half, worst_of
from leantensor.auditor.numerics.envelope import Leeway, judge_outputs
from leantensor.auditor.numerics.judgement import (
    ONLY_THROUGH_NAN,
    Judgement,
    differs_only_through_nan,
    judge,
)
from leantensor.auditor.numerics.noise import has_nan
from leantensor.auditor.numerics.precision import (
    FORMATS,
    Narrowing,
    common_format,
    find_narrowing,
    plain_name,
)
from leantensor.auditor.report.data import Cause, NodeResult
from leantensor.auditor.subject import Results, Step, Subject
from leantensor.auditor.walk import Walk
from leantensor.program.error_models import Arithmetic
from leantensor.program.errors import BackendCrashError, BackendError, UnsupportedError
from leantensor.program.values import Value, Values, count_bytes, describe_value

_ITERATIONS, _NESTED_ITERATIONS = 8, 2
_ITERATIONS_OF_A_SUSPECT = 256
_LARGE_BYTES = 2**25  # of all results
_TAIL_SHARE = 8
_MOST_OVER_NAN = 8  # each holds its tensors


@dataclass
class Survey:
    """What the later checks need to know of the nodes. All sets hold names."""

    expected: Values = field(default_factory=dict)  # the outputs that the reference can compute
    doubtful: dict[str, str] = field(default_factory=dict)  # as in `Walk`
    constants: set[str] = field(default_factory=set)  # tensors
    faulty: dict[str, Narrowing | None] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # of the faulty nodes
    unjudged: set[str] = field(default_factory=set)  # the reference cannot vouch for these
    unrunnable: set[str] = field(default_factory=set)  # the backend does not run these alone
    loose: set[str] = field(default_factory=set)
    floored: dict[str, Fault] = field(default_factory=dict)  # right only while they do no harm
    sources: dict[str, str | None] = field(default_factory=dict)
    # Both are faults only if the untouched model goes wrong. The second is by tensor.
    refusals: list[Fault] = field(default_factory=list)
    contradictions: dict[str, Fault] = field(default_factory=dict)
    over_nan: list[OverNan] = field(default_factory=list)
    shapes: dict[str, str] = field(default_factory=dict)  # of those that give floats or levels
    is_coarse: bool = False  # whether the outputs would hide a small error
    result_bytes: int = 0  # of all nodes together
    has_halves: bool = False
    has_infinite_halves: bool = False
    has_open_values: bool = False
    tail: Subject | None = None  # the last nodes, on the reference's values

    @property
    def leeway(self) -> Leeway:
        return Leeway(self.has_halves, self.has_open_values, frozenset(self.loose))

    def note(self, step: Step) -> None:
        self.sources[step.node.name] = step.source
        self.result_bytes += count_bytes(step.outputs)
        halves = [x for x in step.outputs if is_half(x)]
        self.has_halves |= bool(halves)
        rounds = step.model.arithmetic is Arithmetic.QUANTIZES and not step.is_constant
        self.is_coarse |= bool(halves) or rounds or bool(step.model.quantises)
        if rounds or any(map(is_float, step.outputs)):
            self.shapes[step.node.name] = step.shapes
        self.has_infinite_halves |= not all(np.isfinite(x).all() for x in halves)
        self.has_open_values |= bool(step.open_places)
        passes_nan_on = step.model.correctly_rounded or step.model.multiplies or _is_view(step)
        if not (self.has_open_values or (passes_nan_on and all(map(is_float, step.outputs)))):
            self.has_open_values = any(has_nan(x) for x in _varying(step))
        if step.doubt:
            self.unjudged.add(step.node.name)

    def finished(self, walk: Walk, outputs: Sequence[str]) -> "Survey":
        expected = walk.known(outputs)
        self.has_open_values |= any(map(has_nan, expected.values()))
        self.is_coarse |= bool(self.shapes) and not any(map(is_float, expected.values()))
        return replace(self, expected=expected, doubtful=walk.doubtful, constants=walk.constants)

    def narrowed(self) -> tuple[str | None, list[str]]:
        """The narrowest format that the backend is proven to use, and the nodes, worst first."""
        proofs, flags = common_format(list(self.faulty.values()))
        names = [name for name, flag in zip(self.faulty, flags, strict=True) if flag]
        coarsest = max(map(plain_name, proofs), key=list(FORMATS).index, default=None)
        return coarsest, sorted(names, key=lambda name: -self.errors[name])


# Looks for groups in some iterations of a body whose nodes are right. Told if its container is not.
BodySearch = Callable[[Sequence[Subject], Survey, bool], Iterator[Finding]]


def check_nodes(
    subject: Subject,
    progress: Progress,
    search: BodySearch | None,
    seconds: float = 0.0,
    with_drift: bool = False,
) -> Generator[Finding, None, Survey]:
    """With `seconds`, nodes are run again and again, and must be right each time.

    Without `search` it is a second look, at the nodes alone.
    """
    check, walk = _NodeCheck(seconds, search), Walk(subject)
    sizes, tail = dict[Any, int](), _Tail(subject)
    progress("replaying nodes", done := 0, len(subject.nodes))
    with closing(replayed(subject, walk, seconds, with_drift=with_drift)) as items:
        for item in items:
            if isinstance(item, Figure):
                yield item
                continue
            step, answer = item
            tail.note(step)
            yield from check.node(subject, step, answer, None)
            for name, text in subject.contradictions(step, sizes).items():
                check.survey.contradictions[name] = _fault(None, step, "declaration", text)
            done += 1
            progress("replaying nodes", done, len(subject.nodes))
    last = tail.piece(walk) if check.survey.result_bytes > _LARGE_BYTES else None
    return replace(check.survey.finished(walk, subject.outputs), tail=last)


def survey_nodes(subject: Subject) -> Survey:
    """By the reference alone, for a runtime that runs no pieces."""
    if subject.recorded is not None:
        return Survey(subject.recorded, has_open_values=True)
    survey, walk = Survey(), Walk(subject)
    for step in walk:
        survey.note(step)
    return survey.finished(walk, subject.outputs)


class _Tail:
    """Keeps what the last nodes read from the others."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._values = subject, dict[str, Value]()
        self._nodes = subject.nodes[-max(len(subject.nodes) // _TAIL_SHARE, 1) :]
        self._written = {name for x in self._nodes for name in x.writes}
        self._members = set(self._nodes if self._written.issuperset(subject.outputs) else ())

    def note(self, step: Step) -> None:
        if step.node in self._members:
            self._values |= {n: x for n, x in step.values.items() if n not in self._written}

    def piece(self, walk: Walk) -> Subject | None:
        if walk.doubtful or not self._members:
            return None
        constants = walk.constants & self._values.keys()
        return self._subject.piece(self._nodes, self._values, constants, self._subject.outputs)


class _NodeCheck:
    def __init__(self, seconds: float, search: BodySearch | None) -> None:
        self._seconds, self._search = seconds, search
        self.survey = Survey()

    def node(
        self, subject: Subject, step: Step, answer: Answer, inside: str | None
    ) -> Generator[Finding, None, bool]:
        """Returns whether the node, or one inside it, is at fault."""
        name, survey, top = step.node.name, self.survey, inside or step.node.name
        survey.note(step)
        has_inside = step.has_bodies and bool(step.operands)
        iterations = _NESTED_ITERATIONS if inside else _ITERATIONS
        refused = len(survey.refusals)
        holds_fault = has_inside and (yield from self._bodies(subject, step, top, iterations))
        inner_refusals = survey.refusals[refused:]
        result, fault = (None, None) if holds_fault else self._judge(subject, step, answer)
        if inner_refusals:  # they are why it does not run
            survey.refusals[refused:] = inner_refusals
        if fault and has_inside:  # The fault may lie in an iteration that was skipped.
            holds_fault = yield from self._bodies(subject, step, top, _ITERATIONS_OF_A_SUSPECT)
        if has_inside and not holds_fault and result and result.status != "unchecked":
            holds_fault = yield from self._groups(subject, step, is_wrong=bool(fault))
        if holds_fault or not result:
            result, fault = _result(step, "unchecked", reason="a node inside it is faulty"), None
        yield from [Checked(result, inside)] * bool(step.node.op_type)
        if fault:
            yield fault
        if fault or holds_fault:
            survey.faulty[name] = fault.narrowing if fault else None
            survey.errors[name] = fault.culprit.error if fault else math.inf
        return bool(fault or holds_fault)

    def _bodies(
        self, subject: Subject, step: Step, top: str, iterations: int
    ) -> Generator[Finding, None, bool]:
        is_faulty, crashed = False, set[str]()
        for samples, count in subject.bodies(step, iterations):
            yield Sampled(top, [x.name for x in samples[0].nodes], len(samples), count)
            for window in windows(chain.from_iterable(map(Walk, samples))):
                for inner, answer in replay(samples[0], window, crashed, self._seconds):
                    is_faulty |= yield from self.node(samples[0], inner, answer, top)
        return is_faulty

    def _groups(
        self, subject: Subject, step: Step, is_wrong: bool
    ) -> Generator[Finding, None, bool]:
        is_faulty = False
        if self._search and (is_wrong or self.survey.is_coarse):
            for samples, _ in subject.bodies(step, _ITERATIONS if is_wrong else 1):
                for finding in self._search(samples, self.survey, is_wrong):
                    is_faulty |= isinstance(finding, Fault)
                    yield finding
        return is_faulty

    def _judge(
        self, subject: Subject, step: Step, answer: Answer
    ) -> tuple[NodeResult, Fault | None]:
        if isinstance(answer, BackendCrashError):
            fault = _fault(subject, step, "crash", str(answer))
            return _result(step, "faulty", error=math.inf, reason=str(answer)), fault
        if isinstance(answer, BackendError):
            self._note_refusal(subject, step, answer)
        if not isinstance(answer, list) or (step.doubt and not _has_wrong_form(step, answer[0])):
            return _result(step, "unchecked", reason=step.doubt or str(answer)), None
        judged = [(self._judge_run(subject, step, got), got) for got in answer]
        judgement, got = max(judged, key=lambda pair: pair[0].excess)
        deviation = judgement.deviation
        if judgement.is_right:
            if judgement.plea:
                self.survey.loose.add(step.node.name)
            if judgement.plea == "floor":
                text = "it loses small values that the model goes on to use"
                self.survey.floored[step.node.name] = _fault(None, step, "small_values", text)
            if reason := _why_vacuous(step, subject.has_empty_cache):
                return _result(step, "unchecked", reason=reason), None
            return _result(step, "ok", error=deviation.error, score=judgement.excess), None
        if not step.has_bodies and differs_only_through_nan(step, got):
            if len(self.survey.over_nan) < _MOST_OVER_NAN:
                fault = _fault(subject, step, "wrong_result", deviation.describe(), got=got)
                self.survey.over_nan.append(OverNan(fault))
            return _result(step, "unchecked", reason=ONLY_THROUGH_NAN), None
        varies = len(answer) > 1
        text = "varies from run to run, and once " * varies + deviation.describe()
        fault = _fault(
            subject, step, "race" if varies else "wrong_result", text, deviation.error, got
        )
        if not (deviation.mismatch or step.has_bodies):
            narrowing = find_narrowing(step, got)
            advice = subject.advice(plain_name(narrowing.proven)) if narrowing.proven else None
            fault = replace(fault, narrowing=narrowing, advice=advice)
        fields = {"error": deviation.error, "score": judgement.excess, "reason": text}
        return _result(step, "faulty", **fields), fault

    def _judge_run(self, subject: Subject, step: Step, got: Results) -> Judgement:
        """Rounding builds up inside a control-flow node, so it is judged as a graph is."""
        if not step.has_bodies:
            return judge(step, got)
        named = dict(zip(step.node.outputs, got, strict=True))
        leeway = replace(self.survey.leeway, has_open_values=True)
        outcomes = judge_outputs(subject.alone(step), named, step.written, leeway).values()
        wrong = [x.deviation for x in outcomes if x.status == "differs"]
        deviation: Deviation = worst_of(wrong or [x.deviation for x in outcomes])
        return Judgement(deviation, math.inf if wrong else min(deviation.score, 1))

    def _note_refusal(self, subject: Subject, step: Step, error: BackendError) -> None:
        self.survey.unrunnable.add(step.node.name)
        if isinstance(error, UnsupportedError):
            return
        if step.results is None:
            cause = str(step.doubt if step.operator else error)
            text = f"it cannot run on these inputs: {cause}"
            self.survey.refusals.append(_fault(subject, step, "cannot_run", text))
        elif objection := subject.objection(step):
            fault = _fault(subject, step, "invalid", f"invalid: {objection}")
            if cast := stray_cast(subject, step):
                text = f"its {cast.outputs[0].dtype} is never cast back, which makes "
                text += f"{step.node.name!r} {fault.culprit.message}"
                fault = replace(fault, culprit=_fault(None, cast, "invalid", text).culprit)
            self.survey.refusals.append(fault)
        else:
            self.survey.refusals.append(
                _fault(subject, step, "refusal", f"refused, though valid: {error}")
            )


def _has_wrong_form(step: Step, got: Results) -> bool:
    """Chance excuses a random operator's values, not their shape or type."""
    pairs = zip(got, step.outputs, strict=True) if step.is_random and not step.has_bodies else ()
    return any(x is not None and describe_value(x) != describe_value(y) for x, y in pairs)


def _is_view(step: Step) -> bool:
    """Of all of its first operand, as after a Reshape or a Transpose."""
    pairs = zip(step.operands, step.outputs[:1], strict=False)
    is_move = step.model.arithmetic is Arithmetic.MOVES
    return is_move and any(
        is_float(a) and is_float(b) and a.size == b.size and np.may_share_memory(a, b)
        for a, b in pairs
    )


def _varying(step: Step) -> Iterator[Any]:
    """The operands, but for large weights, which are not worth reading again."""
    values = step.values.items()
    return (x for n, x in values if n not in step.constants or count_bytes(x) < 2**18)


def _why_vacuous(step: Step, has_empty_cache: bool) -> str | None:
    """Why agreeing with the reference shows nothing of this node."""
    results, data = (
        step.written.values(),
        [x for n, x in step.values.items() if n not in step.constants],
    )
    if all(map(is_empty, results)) and any(map(is_empty, data)) and not has_empty_cache:
        return "its tensors are empty"
    if all(map(is_all_nan, results)) and any(map(has_nan, data)):
        return "its inputs hold NaN, which reaches every result"
    return None


def is_empty(value: Any) -> bool:
    """An empty vector of integers is a scalar's shape, and no lack of data."""
    return isinstance(value, np.ndarray) and not value.size and (value.ndim > 1 or is_float(value))


def is_all_nan(value: Any) -> bool:
    return is_float(value) and has_nan(value.flat[:1]) and bool(np.isnan(value).all())


def _result(step: Step, status: str, **fields: Any) -> NodeResult:
    return NodeResult(
        name=step.node.name,
        op_type=step.node.op_type,
        status=status,
        shapes=step.shapes,
        reference_source=step.source,
        **fields,
    )


def _fault(
    subject: Subject | None,
    step: Step,
    cause: Cause,
    message: str,
    error: float = math.inf,
    got: Results | None = None,
) -> Fault:
    """Without a subject it keeps no evidence, and so no tensors."""
    named = got and {n: x for n, x in zip(step.node.outputs, got, strict=True) if n}
    fields = {"error": error, "message": message, "reference_source": step.source}
    evidence = subject.alone(step).evidence(step.written, named or None) if subject else None
    kind = "model" if cause in ("declaration", "cannot_run", "invalid") else "op"
    return Fault(culprit_of([step.node], kind, cause, shapes=step.shapes, **fields), evidence)
