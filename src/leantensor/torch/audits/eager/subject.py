"""A recorded run as the subject of an audit."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from leantensor.auditor.numerics.deviation import furthest, is_float, roundoff
from leantensor.auditor.report.data import Strength
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.subject import Results, Rule, Step, Subject, explaining_failure
from leantensor.auditor.walk import outputs_of
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Node, Program
from leantensor.program.values import Value, Values


@dataclass(eq=False)
class EagerSubject(Subject):
    offers: ClassVar[Strength] = "taps"

    program: Program
    given: Values
    constants: frozenset[str]
    is_exact: bool  # or else its reference is the eager run itself
    untouched: Callable[[], dict[str, Value]] | None = None  # a run that nothing watches

    def start(self, node: Node, operands: list[Value], constants: frozenset[str]) -> Step:
        return Step(
            node,
            None if node.payload.seen is not None else node.payload.operator,
            operands,
            constants,
        )

    def compute(self, step: Step, inside: Rule | None = None) -> None:
        operator, seen = step.node.payload.operator, step.node.payload.seen
        step.doubt = "it is random" if step.is_random else None
        if seen and not all(map(_is_about, step.operands, seen)):
            step.doubt = "it is code outside PyTorch, which cannot be run on other values"
            return
        with explaining_failure(step):
            run = operator.run_exact if self.is_exact else operator.run_eagerly
            step.settle(run(step.operands))
            step.source = operator.source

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

    def run_apart(self, steps: Sequence[Step], seconds: float = 0.0) -> list[list[Results]]:
        try:
            return [[x.node.payload.operator.run_eagerly(x.operands) for x in steps]]
        except ValueError as error:
            raise BackendError(str(error)) from None

    def evidence(self, expected: Values, got: Values | None, *, strictly: bool = False) -> Evidence:
        return Evidence(expected, got)

    @property
    def is_costly(self) -> bool:
        return True


def _is_about(value: Value, seen: Value) -> bool:
    roundings = (4 if seen.itemsize < 4 else 64) * roundoff(seen.dtype) if is_float(seen) else 0
    return furthest(value, seen).error <= roundings
