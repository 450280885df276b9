"""A recorded run as the subject of an audit. Its backend is eager PyTorch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.subject import Results, Rule, Step, Subject
from leantensor.auditor.walk import outputs_of
from leantensor.formats.onnx.reference import explaining_failure
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Node
from leantensor.program.values import Value, Values
from leantensor.torch.audits.eager.tape import Operation, Tape
from leantensor.torch.audits.reproducers import TorchEvidence
from leantensor.torch.audits.values import to_array


@dataclass(eq=False)
class EagerSubject(Subject):
    operations: Mapping[Node, Operation]
    nodes: Sequence[Node]
    outputs: Sequence[str]
    given: Values
    constants: frozenset[str]
    is_exact: bool  # whether its reference is float64, or else the eager run itself

    @classmethod
    def of(
        cls, tape: Tape, outputs: Sequence[str], inputs: Collection[str], *, is_exact: bool
    ) -> Self:
        operations = {x.node: x for x in tape.operations}
        given = {name: to_array(x) for name, x in tape.given.items()}
        constants = frozenset(given.keys() - inputs)
        return cls(operations, list(operations), outputs, given, constants, is_exact)

    def start(self, node: Node, operands: list[Value], constants: frozenset[str]) -> Step:
        return Step(node, self.operations[node].operator, operands, constants)

    def compute(self, step: Step, inside: Rule | None = None) -> None:
        operator = self.operations[step.node].operator
        step.doubt = "it is random" if step.is_random else None
        with explaining_failure(step):
            step.settle(
                (operator.run_exact if self.is_exact else operator.run_eagerly)(step.operands)
            )
            step.source = operator.source

    def piece(
        self,
        nodes: Sequence[Node],
        values: Values,
        constants: Collection[str],
        outputs: Sequence[str] | None = None,
    ) -> Self:
        written = [name for node in nodes for name in node.writes]
        reads = {name for node in nodes for name in node.reads}.difference(written)
        return replace(
            self,
            nodes=nodes,
            outputs=written if outputs is None else outputs,
            given={name: values[name] for name in reads},
            constants=frozenset(reads.intersection(constants)),
        )

    def run(self, watched: Collection[str] = (), seconds: float = 0.0) -> list[dict[str, Value]]:
        return [outputs_of(replace(self, is_exact=False))]

    def run_apart(self, steps: Sequence[Step], seconds: float = 0.0) -> list[list[Results]]:
        try:
            return [[self.operations[x.node].operator.run_eagerly(x.operands) for x in steps]]
        except ValueError as error:
            raise BackendError(str(error)) from None

    def evidence(self, expected: Values, got: Values | None, *, strictly: bool = False) -> Evidence:
        return TorchEvidence.of(expected, got)
