"""Judge replayed nodes, and for control flow first the nodes inside."""

from dataclasses import dataclass, replace

from leantensor.auditor.bodies import inner_steps
from leantensor.auditor.findings import Findings
from leantensor.auditor.judging import judge
from leantensor.auditor.reference import Reference, Step
from leantensor.auditor.replay import Outcome, replay
from leantensor.backends.runner import BackendCrashError, Runner
from leantensor.graph.structure import Graph, subgraphs

_ITERATIONS, _NESTED_ITERATIONS = 8, 2
_ITERATIONS_OF_A_SUSPECT = 256


@dataclass(frozen=True)
class NodeCheck:
    reference: Reference
    runner: Runner
    findings: Findings

    def add(self, graph: Graph, step: Step, outcome: Outcome, inside: str | None = None) -> bool:
        """True if the node, or one inside it, is at fault."""
        if not self._holds_a_fault(graph, step, outcome, inside):
            return self.findings.add_replay(graph, step, outcome, inside)
        excused = replace(step, doubt="a node inside it is faulty")
        self.findings.add_replay(graph, excused, None, inside)
        return True

    def _holds_a_fault(
        self, graph: Graph, step: Step, outcome: Outcome, inside: str | None
    ) -> bool:
        if not (step.operands and any(True for _ in subgraphs(step.node.proto))):
            return False
        top = inside or step.node.name
        if self._check_inside(graph, step, top, _NESTED_ITERATIONS if inside else _ITERATIONS):
            return True
        # Before the container is blamed: the fault may lie in an iteration that was skipped.
        return _is_wrong(step, outcome) and self._check_inside(
            graph, step, top, _ITERATIONS_OF_A_SUSPECT
        )

    def _check_inside(self, graph: Graph, step: Step, top: str, iterations: int) -> bool:
        faulty, crashed = False, set[str]()
        for body, steps in inner_steps(self.reference, graph, step, iterations):
            # One crash is proof enough, and each costs a new process or a deadline.
            for inner, outcome in replay(self.runner, body, steps, crashed):
                faulty |= self.add(body, inner, outcome, top)
        return faulty


def _is_wrong(step: Step, outcome: Outcome) -> bool:
    if isinstance(outcome, list):
        return not judge(step, outcome).is_right
    return isinstance(outcome, BackendCrashError)
