"""The nodes of a converted model that lie between matched tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from leantensor.arrays.dtypes import kind_of
from leantensor.auditor.conversion.matching import WRAPPERS
from leantensor.auditor.numerics.deviation import is_float
from leantensor.auditor.reference import Reference, Step, is_array
from leantensor.graph.pieces import cut
from leantensor.graph.structure import Graph, Node, Value

_WEIGHTED = ("MatMul", "Conv", "Gemm", "Gather", "LSTM")


@dataclass
class Region:
    """Only what enters it is kept, so a long one costs no more memory than a short one."""

    graph: Graph
    nodes: dict[Node, None] = field(default_factory=dict)  # in running order
    values: dict[str, Value] = field(default_factory=dict)
    constants: set[str] = field(default_factory=set)
    disputed: Node | None = None  # the first to differ from a tensor that it only may stand for
    is_narrow: bool = False
    in_doubt: bool = False

    def absorb(self, earlier: "Region") -> None:
        self.nodes |= earlier.nodes
        self.values |= earlier.values
        self.constants |= earlier.constants
        self.disputed = self.disputed or earlier.disputed
        self.is_narrow |= earlier.is_narrow
        self.in_doubt |= earlier.in_doubt

    @property
    def main_node(self) -> Node:
        """The one that does the work, rather than converting or scaling."""
        nodes = list(reversed(self.nodes))
        weighted = (x for x in nodes if any(word in x.op_type for word in _WEIGHTED))
        working = (x for x in nodes if x.op_type not in WRAPPERS)
        quantising = (x for x in nodes if x.op_type == "QuantizeLinear")
        return next(weighted, None) or next(working, None) or next(quantising, nodes[0])

    def piece(self, output: str) -> tuple[Graph, dict[str, Value]]:
        constants = {n: self.values[n] for n in self.constants if is_array(self.values[n])}
        piece = cut(self.graph, list(self.nodes), self.values, [output], constants=constants)
        return piece, {spec.name: self.values[spec.name] for spec in piece.inputs}

    def steps(self, reference: Reference, output: str) -> Iterator[Step]:
        return iter(reference.walk(*self.piece(output)))


def is_narrow_float(value: Value) -> bool:
    return is_float(value) and value.itemsize < 4


def is_quantised(value: Value) -> bool:
    return (
        isinstance(value, np.ndarray) and kind_of(value.dtype) == "integer" and value.itemsize <= 2
    )
