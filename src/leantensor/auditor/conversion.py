"""Find the nodes in which a copy of a model computes something else than the original."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from leantensor.auditor import findings
from leantensor.auditor.backend_check import Checked, Progress
from leantensor.auditor.deviation import (
    Allowance,
    is_float,
    measure,
    roundoff,
    tensor_pairs,
    underflow,
)
from leantensor.auditor.findings import Finding, Findings, node_culprit
from leantensor.auditor.judging import Judgement, judge
from leantensor.auditor.reference import Reference, Step, Walk
from leantensor.auditor.report import OutputResult
from leantensor.graph.inputs import check_inputs
from leantensor.graph.structure import Graph, Value

# Both sides are exact, so a node with the same wiring has no rounding of its own to plead.
_SAME_WIRING_EXCESS = 1 / 32
_WEIGHT_ROUNDINGS = 8


class ConversionCheck:
    def __init__(
        self, reference: Reference, model: Graph, original: Graph, findings: Findings
    ) -> None:
        self._reference, self._model, self._original = reference, model, original
        self._findings = findings

    def check(
        self, feeds: Mapping[str, Value], checked: Checked, progress: Progress
    ) -> list[OutputResult]:
        """Add what one set of inputs shows. Returns the outputs, also held to the original's."""
        walks = Conversion(
            self._reference, self._model, self._original, check_inputs(self._original, feeds)
        )
        if not walks.shared:
            raise ValueError("the model and the original have no tensor name in common")
        total, counter = len(self._model.nodes), itertools.count(1)
        for step, judgement in walks.changes(
            lambda: progress("comparing with the original", next(counter), total)
        ):
            self._findings.add(
                Finding(node_culprit("conversion", findings.checked(step, judgement)), None)
            )
        return [_against_original(x, checked.got, walks.original) for x in checked.outputs]


def _against_original(
    output: OutputResult, got: Mapping[str, Value] | None, original: Walk
) -> OutputResult:
    if got is None or output.name not in original.live or output.name in original.doubtful:
        return output
    pairs = tensor_pairs(got[output.name], original.live[output.name])
    error = max((measure(*pair, Allowance()).severity for pair in pairs), default=0.0)
    return replace(output, error_to_original=error)


class Conversion:
    """Walks both graphs in step. A tensor that both have is compared, then set to the original's
    value, so that no difference reaches the nodes after it."""

    def __init__(
        self, reference: Reference, model: Graph, original: Graph, feeds: Mapping[str, Value]
    ) -> None:
        self._model = reference.walk(model, feeds)
        self.original = reference.walk(original, feeds)
        self._original_steps = iter(self.original)
        names = [{name for node in x.nodes for name in node.writes} for x in (model, original)]
        self.shared = names[0] & names[1]
        self._ahead: dict[str, Step] = {}

    def changes(self, advance: Callable[[], None]) -> Iterator[tuple[Step, Judgement]]:
        for step in self._model:
            advance()
            for name in self.shared.intersection(step.node.writes):
                twin = self._original_step(name)
                if name not in twin.written:
                    continue
                if not (step.doubt or twin.doubt):
                    judgement = _judge_against(step, twin, name)
                    if not judgement.is_right:
                        yield step, judgement
                self._model.live[name] = twin.written[name]
        for _ in self._original_steps:
            pass

    def _original_step(self, name: str) -> Step:
        while name not in self._ahead:
            step = next(self._original_steps)
            self._ahead.update(dict.fromkeys(self.shared.intersection(step.node.writes), step))
        return self._ahead.pop(name)


def _judge_against(step: Step, twin: Step, name: str) -> Judgement:
    results = zip(twin.node.outputs, twin.results or (), strict=True)
    judgement = judge(twin, [step.written[name] if n == name else x for n, x in results])
    if (step.node.op_type, step.node.inputs) != (twin.node.op_type, twin.node.inputs):
        return judgement
    judgement = replace(judgement, excess=judgement.excess / _SAME_WIRING_EXCESS)
    return _changed_weight(step, twin) or judgement if judgement.is_right else judgement


def _changed_weight(step: Step, twin: Step) -> Judgement | None:
    """A change that these inputs do not reach: an embedding row, the weights of a dead channel."""
    for name in sorted(step.constants & twin.constants):
        ours, theirs = step.values[name], twin.values[name]
        if is_float(theirs) and is_float(ours) and ours.dtype == theirs.dtype:
            allowed = Allowance(_WEIGHT_ROUNDINGS * roundoff(ours.dtype), underflow(ours.dtype))
            deviation = measure(ours, theirs, allowed)
            if deviation.score > 1 and not deviation.mismatch:
                text = f"its weight {name!r} {deviation.describe()}, unseen on these inputs"
                return Judgement(replace(deviation, note=text), deviation.score)
    return None
