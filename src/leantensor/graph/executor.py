"""The built-in executor: plan a graph once, then run it with only the live tensors in memory."""

from collections.abc import Mapping, Sequence

import numpy as np

from leantensor.graph.cancellation import CANCELLATION
from leantensor.graph.control_flow import bind_control_flow
from leantensor.graph.fusions import fuse
from leantensor.graph.loader import load_subgraph
from leantensor.graph.operators import bind
from leantensor.graph.recorder import SCOPE
from leantensor.graph.structure import Graph
from leantensor.program.errors import one_line
from leantensor.program.interpreter import Interpreter, run_node
from leantensor.program.nodes import Node
from leantensor.program.operator import Operator
from leantensor.program.values import Value, copy_value, read_only


def bind_node(graph: Graph, node: Node) -> Operator:
    """The operator for any node, control flow included. It takes the values of `node.operands`.

    Raises UnsupportedOperatorError if the node, or one inside it, has no implementation.
    """
    bodies = {
        attribute.name: Plan(load_subgraph(attribute.g, node, graph))
        for attribute in node.payload.attribute
        if attribute.HasField("g")
    }
    if bodies:
        return bind_control_flow(node, bodies, graph.opsets)
    return bind(node.payload, graph.opsets)


class Plan:
    """The nodes that the outputs need, bound to operators. Runs share no state."""

    def __init__(self, graph: Graph, *, fusing: bool = False) -> None:
        self.graph = graph
        self._outputs = graph.output_names
        nodes: Sequence[Node] = graph.upstream(self._outputs)
        unfused = tuple(_bind_or_blame(graph, node) for node in nodes)
        operators: Sequence[Operator] = unfused
        if fusing:
            given = (spec.name for spec in graph.inputs + graph.optional_inputs)
            nodes, operators = fuse(graph, nodes, operators, {*self._outputs, *given}.__contains__)
        self.operators = tuple(operators)
        self.is_fused = self.operators != unfused
        self._operators = dict(zip(nodes, operators, strict=True))
        self._interpreter = Interpreter(nodes, self._outputs)
        used = {name for node in nodes for name in node.reads}.union(self._outputs)
        self._weights = {name: array for name, array in graph.weights.items() if name in used}

    def run(self, feeds: Mapping[str, Value], *, exact: bool = False) -> dict[str, Value]:
        """The outputs, as arrays of the caller's own. `exact` computes each node in float64."""
        # Whatever is read-only at the end is a view of something that is not ours to give away.
        results = self.evaluate({name: read_only(value) for name, value in feeds.items()}, exact)
        scope = SCOPE.get()
        if scope and scope.recorder.holds_arrays:  # Even an output that it skips may have views.
            return dict(zip(self._outputs, map(copy_value, results), strict=True))
        given_away: set[int] = set()
        return {
            name: _detach(value, given_away)
            for name, value in zip(self._outputs, results, strict=True)
        }

    def evaluate(self, feeds: Mapping[str, Value], exact: bool) -> list[Value]:
        """The outputs in order. They may be views of feeds, of weights or of each other."""
        scope, cancellation = SCOPE.get(), CANCELLATION.get()

        def rule(node: Node, operands: list[Value]) -> list[Value]:
            results = run_node(node, self._operators[node], operands, exact)
            if not node.reads:  # A constant, which its operator keeps for the next run.
                results = [read_only(result) for result in results]
            if scope:
                scope.record(pair for pair in zip(node.outputs, results, strict=True) if pair[0])
            if cancellation:
                cancellation.check()
            return results

        if cancellation:  # A Loop's body may have no nodes.
            cancellation.check()
        return self._interpreter.run({**self._weights, **feeds}, rule)


def _bind_or_blame(graph: Graph, node: Node) -> Operator:
    try:
        return bind_node(graph, node)
    except NotImplementedError as error:
        raise type(error)(f"node {node.name!r}: {one_line(error)}") from error


def _detach(value: Value, given_away: set[int]) -> Value:
    """`value`, copied unless it is the sole and whole user of memory that this run allocated."""
    if isinstance(value, list):
        return [_detach(item, given_away) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    owner = value if value.base is None else value.base
    if (
        isinstance(owner, np.ndarray)
        and owner.flags.owndata
        and owner.nbytes == value.nbytes
        and id(owner) not in given_away
        and value.flags.writeable
        and value.flags.c_contiguous
    ):
        given_away.add(id(owner))
        return value
    return value.copy()
