"""The pass over a plan's nodes that puts each fusion in the place of its last member."""

from collections.abc import Callable, Sequence

from leantensor.graph.fusions.absorption import Connections
from leantensor.graph.fusions.dynamo_bags import find_dynamo_bags
from leantensor.graph.fusions.fused import FusedOperator
from leantensor.graph.fusions.gather_reduce import find_gather_reduce
from leantensor.graph.fusions.torchscript_bags import find_torchscript_bags
from leantensor.graph.structure import Graph
from leantensor.program.nodes import Node
from leantensor.program.operator import Operator

_FINDERS_BY_LAST_OPERATOR = {
    "ReduceSum": find_gather_reduce,
    "ReduceMean": find_gather_reduce,
    "Loop": find_torchscript_bags,
    "ConcatFromSequence": find_dynamo_bags,
}


def fuse(
    graph: Graph,
    nodes: Sequence[Node],
    operators: Sequence[Operator],
    is_wanted: Callable[[str], bool],
) -> tuple[Sequence[Node], Sequence[Operator]]:
    """Nodes and operators with the same results. No tensor that `is_wanted` disappears."""
    if not any(node.op_type in _FINDERS_BY_LAST_OPERATOR for node in nodes):
        return nodes, operators
    wiring = Connections(graph, nodes, is_wanted)
    steps = {node: (node, operator) for node, operator in zip(nodes, operators, strict=True)}
    for node in nodes:
        find = None if node.domain else _FINDERS_BY_LAST_OPERATOR.get(node.op_type)
        if find and (fusion := find(node, wiring)):
            members = [*(steps.pop(member) for member in fusion.members[:-1]), steps[node]]
            operator = FusedOperator(members, fusion.shortcut)
            steps[node] = (operator.node, operator)
    return [node for node, _ in steps.values()], [operator for _, operator in steps.values()]
