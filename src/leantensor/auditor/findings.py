"""Collect what the checks find, keeping each node's worst case over all inputs."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from leantensor.auditor.evidence import evidence_of
from leantensor.auditor.fusion import Group
from leantensor.auditor.judging import Judgement, differs_only_through_nan, judge
from leantensor.auditor.numerics.deviation import tensor_pairs
from leantensor.auditor.precision import Narrowing, find_narrowing
from leantensor.auditor.reference import Step
from leantensor.auditor.replay import Outcome, count_bytes
from leantensor.auditor.report.data import Culprit, NodeResult
from leantensor.auditor.report.evidence import Evidence
from leantensor.backends.runner import BackendCrashError
from leantensor.graph.errors import BackendError
from leantensor.graph.structure import Graph, describe_value

_MOST_EVIDENCE_BYTES = 512 * 2**20
_WORSE = ("ok", "unchecked", "faulty")


@dataclass
class Finding:
    culprit: Culprit
    evidence: Evidence | None
    narrowing: Narrowing | None = None
    batch: int = 0  # which of the inputs showed it


class Findings:
    def __init__(self, graph: Graph, backend: str) -> None:
        self._backend = backend
        self._results: dict[str, NodeResult] = {}
        self._findings: dict[tuple[str, ...], Finding] = {}
        self._order = {node.name: (position, 0) for position, node in enumerate(graph.nodes)}
        writers = {name: node.name for node in graph.nodes for name in node.writes}
        self._sources = {
            node.name: list(dict.fromkeys(writers[name] for name in node.reads if name in writers))
            for node in graph.nodes
        }
        self._impacts: dict[tuple[str, str], float] = {}
        self.batch = 0

    def add_replay(
        self, graph: Graph, step: Step, outcome: Outcome, inside: str | None = None
    ) -> bool:
        """Judge a node, which may lie `inside` a control-flow node. True if it is at fault."""
        if inside is not None:
            self._order.setdefault(step.node.name, (self._order[inside][0], len(self._order)))
        result = self._judged(step, outcome)
        if result.status == "faulty":
            got = outcome if isinstance(outcome, list) else None
            pairs = list(tensor_pairs(got, step.results))
            shaped = all(getattr(a, "shape", 0) == getattr(b, "shape", 0) for a, b in pairs)
            narrowing = find_narrowing(step, got) if got is not None and shaped else None
            culprit = node_culprit("op", result)
            self.add(Finding(culprit, evidence_of(graph, step, got, self._backend), narrowing))
        self._keep_worse(result)
        return result.status == "faulty"

    def add_container(self, step: Step) -> None:
        """A control-flow node that holds a faulty one, and so cannot be judged itself."""
        self._keep_worse(_result(step, "unchecked", reason="a node inside it is faulty"))

    def add_group(self, group: Group) -> None:
        level = "" if group.level is None else f", from optimize={group.level} on"
        evidence = group.evidence
        sides = (evidence.feeds, evidence.expected)
        culprit = Culprit(
            nodes=[node.name for node in group.nodes],
            kind="fusion",
            op_types=[node.op_type for node in group.nodes],
            shapes=" -> ".join(", ".join(map(describe_value, side.values())) for side in sides),
            error=group.deviation.severity,
            message=f"wrong only when run together{level}: {group.deviation.describe()}",
            optimization_level=group.level,
            reference_source=_source(
                *(self._results[x.name].reference_source for x in group.nodes)
            ),
        )
        self.add(Finding(culprit, evidence))

    def add(self, finding: Finding) -> None:
        key = (finding.culprit.kind, *finding.culprit.nodes)
        if key not in self._findings or finding.culprit.error > self._findings[key].culprit.error:
            finding.batch = self.batch
            self._findings[key] = finding
            self._drop_surplus_evidence()

    def add_drift(self, errors: dict[str, float]) -> None:
        for name, error in errors.items():
            known = self._results[name]
            self._results[name] = replace(
                known, accumulated_error=max(error, known.accumulated_error or 0)
            )

    def add_impacts(self, kind: str, impacts: dict[str, float]) -> None:
        for name, impact in impacts.items():
            self._impacts[kind, name] = max(impact, self._impacts.get((kind, name), impact))

    def set_aside(self) -> set[str]:
        """The nodes that cannot be in a fusion group: unchecked, or already blamed."""
        blamed = (x.culprit.nodes for x in self._findings.values() if x.culprit.kind == "fusion")
        return {name for name, x in self._results.items() if x.status != "ok"}.union(*blamed)

    def nodes(self) -> list[NodeResult]:
        blamed = {name: x.culprit for x in self._findings.values() for name in x.culprit.nodes}
        impacts = {name: impact for (_, name), impact in self._impacts.items()}
        results = []
        for name in sorted(self._results, key=self._order.__getitem__):
            result = replace(
                self._results[name], sources=self._sources.get(name, []), impact=impacts.get(name)
            )
            if name in blamed and result.status != "faulty":
                result = replace(result, status="faulty", reason=blamed[name].message)
            results.append(result)
        return results

    def merged(self) -> list[Finding]:
        """Worst first, with all nodes that were computed in a narrower type as one finding."""
        found = _ranked([self._with_impact(x) for x in self._findings.values()])
        proofs = Counter(x.narrowing.proven for x in found if x.narrowing and x.narrowing.proven)
        # Once some nodes prove a format, it also accounts for the others that it could explain.
        is_narrowed = [bool(x.narrowing and proofs.keys() & x.narrowing.plausible) for x in found]
        narrowed = [x for x, flag in zip(found, is_narrowed, strict=True) if flag]
        if not narrowed:
            return found
        # A scalar such as √2 rounds alike in several formats, so name only the commonest.
        ((name, _),) = proofs.most_common(1)
        how = f"in {name}" if len(proofs) == 1 else f"mostly in {name}"
        culprit = replace(
            narrowed[0].culprit,
            kind="precision",
            nodes=[x.culprit.nodes[0] for x in narrowed],
            op_types=[x.culprit.op_types[0] for x in narrowed],
            message=f"computed {how}; the worst node {narrowed[0].culprit.message}",
        )
        others = [x for x, flag in zip(found, is_narrowed, strict=True) if not flag]
        return _ranked([*others, replace(narrowed[0], culprit=culprit)])

    def _with_impact(self, finding: Finding) -> Finding:
        impact = self._impacts.get((finding.culprit.kind, finding.culprit.nodes[0]))
        return replace(finding, culprit=replace(finding.culprit, impact=impact))

    def _judged(self, step: Step, outcome: Outcome) -> NodeResult:
        if isinstance(outcome, BackendCrashError):
            return _result(step, "faulty", error=math.inf, reason=str(outcome))
        if outcome is None or isinstance(outcome, BackendError):
            return _result(step, "unchecked", reason=step.doubt or str(outcome))
        judgement = judge(step, outcome)
        if not judgement.is_right and differs_only_through_nan(step, outcome):
            return _result(
                step, "unchecked", reason="its inputs hold NaN, and the results differ only there"
            )
        return checked(step, judgement)

    def _keep_worse(self, result: NodeResult) -> None:
        known = self._results.setdefault(result.name, result)
        worse = max(
            known, result, key=lambda x: (_WORSE.index(x.status), x.score or 0, x.error or 0)
        )
        self._results[result.name] = replace(worse, accumulated_error=known.accumulated_error)

    def _drop_surplus_evidence(self) -> None:
        room = _MOST_EVIDENCE_BYTES
        held = (x for x in self._findings.values() if x.evidence)
        for rank, finding in enumerate(sorted(held, key=lambda each: -each.culprit.error)):
            assert finding.evidence
            room -= count_bytes(
                [*finding.evidence.feeds.values(), *finding.evidence.expected.values()] * 2
            )
            if room < 0 and rank:
                finding.evidence = None


def _ranked(found: list[Finding]) -> list[Finding]:
    """By error; those whose impact is known then share out their places by that."""
    found = sorted(found, key=lambda x: -x.culprit.error)
    measured = [x for x in found if x.culprit.impact is not None]
    by_impact = iter(sorted(measured, key=lambda x: -(x.culprit.impact or 0)))
    return [x if x.culprit.impact is None else next(by_impact) for x in found]


def _source(*sources: str | None) -> str | None:
    return "onnx.reference" if "onnx.reference" in sources else sources[0]


def node_culprit(kind: str, result: NodeResult) -> Culprit:
    return Culprit(
        nodes=[result.name],
        kind=kind,
        op_types=[result.op_type],
        shapes=result.shapes,
        error=result.error or 0.0,
        message=str(result.reason),
        reference_source=result.reference_source,
    )


def describe_shapes(step: Step) -> str:
    sides = (step.values if step.operands else {}, step.written)
    return " -> ".join(", ".join(map(describe_value, side.values())) for side in sides).strip()


def _result(
    step: Step,
    status: str,
    error: float | None = None,
    score: float | None = None,
    reason: str | None = None,
) -> NodeResult:
    return NodeResult(
        name=step.node.name,
        op_type=step.node.op_type,
        status=status,
        shapes=describe_shapes(step),
        error=error,
        score=score,
        reason=reason,
        reference_source=step.source,
    )


def checked(step: Step, judgement: Judgement) -> NodeResult:
    if judgement.is_right:
        return _result(step, "ok", judgement.deviation.error, judgement.excess)
    deviation = judgement.deviation
    return _result(step, "faulty", deviation.severity, judgement.excess, deviation.describe())
