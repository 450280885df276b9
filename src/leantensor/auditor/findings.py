"""Collect the judgements of single nodes into culprits."""

from collections import Counter
from dataclasses import dataclass

from leantensor.auditor.judging import Judgement, differs_only_through_nan, judge
from leantensor.auditor.precision import Narrowing, find_narrowing
from leantensor.auditor.reference import Step
from leantensor.auditor.replay import Outcome
from leantensor.auditor.report import Culprit, NodeResult
from leantensor.graph.errors import BackendError
from leantensor.graph.structure import Graph, describe_value


@dataclass(frozen=True)
class _Fault:
    result: NodeResult
    severity: float
    narrowing: Narrowing | None = None


class Findings:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._results: dict[str, NodeResult] = {}
        self._faults: dict[str, _Fault] = {}
        self._changes: dict[str, _Fault] = {}

    def add_replay(self, step: Step, outcome: Outcome) -> None:
        if outcome is None or isinstance(outcome, BackendError):
            self._results[step.node.name] = _unchecked(step, step.doubt or str(outcome))
            return
        judgement = judge(step, outcome)
        result = _checked(step, judgement)
        if not judgement.is_right and differs_only_through_nan(step, outcome):
            result = _unchecked(step, "its inputs hold NaN, and the results differ only there")
        elif not judgement.is_right:
            narrowing = None if judgement.deviation.mismatch else find_narrowing(step, outcome)
            self._faults[result.name] = _Fault(result, judgement.deviation.severity, narrowing)
        self._results[result.name] = result

    def add_change(self, step: Step, judgement: Judgement) -> None:
        self._changes[step.node.name] = _Fault(
            _checked(step, judgement), judgement.deviation.severity
        )

    @property
    def blames_backend(self) -> bool:
        return bool(self._faults)

    def nodes(self) -> list[NodeResult]:
        results = self._results | {name: fault.result for name, fault in self._changes.items()}
        return [results[node.name] for node in self._graph.nodes]

    def culprits(self) -> list[Culprit]:
        faults = sorted(self._faults.values(), key=lambda fault: -fault.severity)
        proofs = Counter(x.narrowing.proven for x in faults if x.narrowing and x.narrowing.proven)
        formats = set(proofs)
        # Once some nodes prove a format, it also accounts for the others that it could explain.
        narrowed = [
            x for x in faults if x.narrowing and formats.intersection(x.narrowing.plausible)
        ]
        taken = {fault.result.name for fault in narrowed}
        culprits = [
            *(_culprit("op", [fault]) for fault in faults if fault.result.name not in taken),
            *(_culprit("conversion", [fault]) for fault in self._changes.values()),
        ]
        if narrowed:
            # A scalar such as √2 rounds alike in several formats, so name only the commonest.
            ((name, _),) = proofs.most_common(1)
            how = f"in {name}" if len(proofs) == 1 else f"mostly in {name}"
            culprits.append(_culprit("precision", narrowed, f"computed {how}; the worst "))
        return sorted(culprits, key=lambda culprit: -culprit.error)


def _culprit(kind: str, faults: list[_Fault], preface: str = "") -> Culprit:
    worst = faults[0]
    return Culprit(
        nodes=[fault.result.name for fault in faults],
        kind=kind,
        op_types=[fault.result.op_type for fault in faults],
        shapes=worst.result.shapes,
        error=worst.severity,
        message=f"{preface}{worst.result.reason}",
    )


def describe_shapes(step: Step) -> str:
    sides = (step.values if step.operands else {}, step.written)
    return " -> ".join(", ".join(map(describe_value, side.values())) for side in sides).strip()


def _unchecked(step: Step, reason: str) -> NodeResult:
    return NodeResult(
        name=step.node.name,
        op_type=step.node.op_type,
        status="unchecked",
        shapes=describe_shapes(step),
        reason=reason,
    )


def _checked(step: Step, judgement: Judgement) -> NodeResult:
    return NodeResult(
        name=step.node.name,
        op_type=step.node.op_type,
        status="ok" if judgement.is_right else "faulty",
        shapes=describe_shapes(step),
        error=judgement.deviation.error,
        score=judgement.excess,
        reason=None if judgement.is_right else judgement.deviation.describe(),
    )
