"""What the subjects of formats without pieces of their own have in common."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.subject import Rule, Step, Subject, explaining_failure
from leantensor.auditor.walk import outputs_of
from leantensor.program.nodes import Node, Program
from leantensor.program.values import Value, Values


@dataclass(eq=False)
class PlainSubject(Subject):
    """Each node's payload is its operator, or None. A piece is a shorter list of nodes."""

    program: Program
    given: Values
    constants: frozenset[str]
    is_exact: bool = False
    untouched: Callable[[], dict[str, Value]] | None = None  # a run of the whole

    def start(self, node: Node, operands: list[Value], constants: frozenset[str]) -> Step:
        return Step(node, node.payload, operands, constants)

    def compute(self, step: Step, inside: Rule | None = None) -> None:
        if not step.operator:
            step.doubt = f"the reference lacks {step.node.op_type}"
            return
        with explaining_failure(step):
            step.settle(step.operator.run(step.operands))
            step.source = step.operator.source

    def piece(
        self,
        nodes: Sequence[Node],
        values: Values,
        constants: Collection[str],
        outputs: Sequence[str] | None = None,
    ) -> Self:
        program = Program.of_piece(nodes, outputs)
        given = {x.name: values[x.name] for x in program.inputs}
        kept = frozenset(given.keys() & constants)
        return replace(self, program=program, given=given, constants=kept, untouched=None)

    def run(self, watched: Collection[str] = (), seconds: float = 0.0) -> list[dict[str, Value]]:
        return [self.untouched() if self.untouched else outputs_of(replace(self, is_exact=False))]

    def evidence(self, expected: Values, got: Values | None, *, strictly: bool = False) -> Evidence:
        return Evidence(expected, got)

    @property
    def is_costly(self) -> bool:
        return True
