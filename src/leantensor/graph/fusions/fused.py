"""The operator that stands for a group of nodes: a shortcut, and the originals behind it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from onnx import helper

from leantensor.arrays.dtypes import Array
from leantensor.graph.structure import node_of
from leantensor.program.error_models import ErrorModel
from leantensor.program.interpreter import Interpreter, run_node
from leantensor.program.nodes import Node
from leantensor.program.operator import Composite, Operator
from leantensor.program.values import Value

Values: TypeAlias = Mapping[str, Value]
# The group's one result from the tensors that it reads, or None if it needs the original nodes.
Shortcut: TypeAlias = Callable[[Values], Array | None]


class Fusion(NamedTuple):
    members: Sequence[Node]  # in running order
    shortcut: Shortcut


class FusedOperator(Composite):
    source = "leantensor"

    def __init__(self, members: Sequence[tuple[Node, Operator]], shortcut: Shortcut) -> None:
        self._members = dict(members)
        self.node = _merge(list(self._members))
        super().__init__(self.node.op_type, ErrorModel())
        self._interpreter = Interpreter(list(self._members), self.node.outputs)
        self._shortcut = shortcut

    def _execute(self, inputs: Sequence[Value], exact: bool) -> list[Value]:
        given = dict(zip(self.node.operands, inputs, strict=True))
        if not exact and (result := self._shortcut(given)) is not None:
            return [result]
        if alone := self._members.get(self.node):  # The executor names it if it fails.
            return alone.run_exact(inputs) if exact else alone.run(inputs)
        return self._interpreter.run(
            given, lambda node, operands: run_node(node, self._members[node], operands, exact)
        )


def _merge(members: Sequence[Node]) -> Node:
    last = members[-1]
    if len(members) == 1:
        return last
    inner = {name for node in members for name in node.writes}
    reads = dict.fromkeys(name for node in members for name in node.reads if name not in inner)
    op_type = f"Fused{last.op_type}"
    proto = helper.make_node(op_type, list(reads), last.outputs, domain="leantensor")
    return node_of(proto, last.name)
