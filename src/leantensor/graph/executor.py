"""The built-in executor: plan a graph once, then run it with only the live tensors in memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from leantensor.graph.cancelling import CANCELLATION
from leantensor.graph.control_flow import bind_control_flow
from leantensor.graph.errors import BackendError, one_line
from leantensor.graph.fusing import fuse
from leantensor.graph.loading import load_subgraph
from leantensor.graph.operators import Operator, bind
from leantensor.graph.recording import SCOPE, Scope
from leantensor.graph.structure import Graph, Node, Value, copy_value, describe_value, read_only


def bind_node(graph: Graph, node: Node) -> Operator:
    """The operator for any node, control flow included. It takes the values of `node.operands`.

    Raises UnsupportedOperatorError if the node, or one inside it, has no implementation.
    """
    bodies = {
        attribute.name: Plan(load_subgraph(attribute.g, node, graph))
        for attribute in node.proto.attribute
        if attribute.HasField("g")
    }
    if bodies:
        return bind_control_flow(node, bodies, graph.opsets)
    return bind(node.proto, graph.opsets)


def last_uses(nodes: Sequence[Node], keep: Sequence[str] = ()) -> list[tuple[str, ...]]:
    """For each node, the tensors that no later node reads, except those to `keep`."""
    seen = set(keep)
    dead = []
    for node in reversed(nodes):
        names = tuple(name for name in node.reads + node.writes if name not in seen)
        seen.update(names)
        dead.append(names)
    return dead[::-1]


class _Step(NamedTuple):
    node: Node
    operator: Operator
    dead: tuple[str, ...]


class Plan:
    """The nodes that the outputs need, bound to operators. Runs share no state."""

    def __init__(self, graph: Graph, *, fusing: bool = False) -> None:
        self.graph = graph
        self._outputs = graph.output_names
        nodes: Sequence[Node] = graph.nodes_for(self._outputs)
        unfused = tuple(_bind_or_blame(graph, node) for node in nodes)
        operators: Sequence[Operator] = unfused
        if fusing:
            given = (spec.name for spec in graph.inputs + graph.optional_inputs)
            nodes, operators = fuse(graph, nodes, operators, {*self._outputs, *given}.__contains__)
        self.operators = tuple(operators)
        self.is_fused = self.operators != unfused
        self._steps = list(map(_Step, nodes, operators, last_uses(nodes, self._outputs)))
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
        live = {**self._weights, **feeds}
        scope, cancellation = SCOPE.get(), CANCELLATION.get()
        if cancellation:  # A Loop's body may have no nodes.
            cancellation.check()
        for step in self._steps:
            _run_step(step, live, exact, scope)
            if cancellation:
                cancellation.check()
        return [live[name] for name in self._outputs]


def _bind_or_blame(graph: Graph, node: Node) -> Operator:
    try:
        return bind_node(graph, node)
    except NotImplementedError as error:
        raise type(error)(f"node {node.name!r}: {one_line(error)}") from error


def _run_step(step: _Step, live: dict[str, Value], exact: bool, scope: Scope | None) -> None:
    node, operator, dead = step
    operands = [live[name] if name else None for name in node.operands]
    try:
        results = operator.run_exact(operands) if exact else operator.run(operands)
        if not node.reads:  # A constant, which its operator keeps for the next run.
            results = [read_only(result) for result in results]
        live.update(pair for pair in zip(node.outputs, results, strict=True) if pair[0])
    except Exception as error:
        given = ", ".join(map(describe_value, operands)) or "no inputs"
        raise BackendError(
            f"node {node.name!r} ({node.op_type}) failed on {given}: {one_line(error)}"
        ) from error
    if scope:
        scope.record((name, live[name]) for name in node.writes)
    for name in dead:
        del live[name]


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
