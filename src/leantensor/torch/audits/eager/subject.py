"""A recorded run as the subject of an audit."""

from collections.abc import Sequence
from typing import ClassVar

from leantensor.auditor.numerics.deviation import furthest, is_float, roundoff
from leantensor.auditor.plain_subject import PlainSubject
from leantensor.auditor.report.data import Strength
from leantensor.auditor.subject import Results, Rule, Step, explaining_failure
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Node
from leantensor.program.values import Value


class EagerSubject(PlainSubject):
    """Unless it `is_exact`, its reference is the eager run itself."""

    offers: ClassVar[Strength] = "taps"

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

    def run_apart(self, steps: Sequence[Step], seconds: float = 0.0) -> list[list[Results]]:
        try:
            return [[x.node.payload.operator.run_eagerly(x.operands) for x in steps]]
        except ValueError as error:
            raise BackendError(str(error)) from None


def _is_about(value: Value, seen: Value) -> bool:
    roundings = (4 if seen.itemsize < 4 else 64) * roundoff(seen.dtype) if is_float(seen) else 0
    return furthest(value, seen).error <= roundings
