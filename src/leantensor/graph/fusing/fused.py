"""The operator that stands for a group of nodes: a shortcut, and the originals behind it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import helper

from leantensor.arrays.dtypes import FLOAT64, Array, DType
from leantensor.graph.errors import BackendError, one_line
from leantensor.graph.operators import Arithmetic, Operator
from leantensor.graph.operators.dtypes import dtype_of, round_to, widen
from leantensor.graph.structure import Node, Value, describe_value

Values: TypeAlias = Mapping[str, Value]
# The group's one result from the tensors that it reads, or None if it needs the original nodes.
Shortcut: TypeAlias = Callable[[Values], Array | None]


class Fusion(NamedTuple):
    members: Sequence[Node]  # in running order
    shortcut: Shortcut


class FusedOperator(Operator):
    source = "leantensor"

    def __init__(self, members: Sequence[tuple[Node, Operator]], shortcut: Shortcut) -> None:
        self.node = _merge([node for node, _ in members])
        super().__init__(self.node.op_type, Arithmetic.ROUNDS)
        self._members = members
        self._shortcut = shortcut

    def _run(self, inputs: Sequence[Value]) -> list[Value]:
        result = self._shortcut(dict(zip(self.node.operands, inputs, strict=True)))
        return self._run_members(inputs, exact=False) if result is None else [result]

    def _run_wide(
        self, inputs: Sequence[Value], like: Sequence[Value]
    ) -> tuple[list[Value], list[DType | None]]:
        declared = [
            round_to(value, original.dtype) if isinstance(original, np.ndarray) else value
            for value, original in zip(inputs, like, strict=True)
        ]
        results = self._run_members(declared, exact=True)
        return [widen(value, FLOAT64) for value in results], list(map(dtype_of, results))

    def _run_members(self, inputs: Sequence[Value], *, exact: bool) -> list[Value]:
        live = dict(zip(self.node.operands, inputs, strict=True))
        last_readers = {name: node for node, _ in self._members for name in node.reads}
        for node, operator in self._members:
            operands = [live[name] if name else None for name in node.operands]
            try:
                results = operator.run_exact(operands) if exact else operator.run(operands)
            except Exception as error:
                if node is self.node:  # The executor names it.
                    raise
                given = ", ".join(map(describe_value, operands))
                raise BackendError(
                    f"node {node.name!r} ({node.op_type}) failed on {given}: {one_line(error)}"
                ) from error
            for name in node.reads:
                if last_readers[name] is node:
                    del live[name]
            live.update(zip(node.outputs, results, strict=True))
        return results


def _merge(members: Sequence[Node]) -> Node:
    last = members[-1]
    if len(members) == 1:
        return last
    inner = {name for node in members for name in node.writes}
    reads = dict.fromkeys(name for node in members for name in node.reads if name not in inner)
    op_type = f"Fused{last.op_type}"
    proto = helper.make_node(op_type, list(reads), last.outputs, domain="leantensor")
    return Node.from_proto(proto, last.name)
