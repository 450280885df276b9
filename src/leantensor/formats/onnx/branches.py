"""A merged decoder as the plain graph that one value of its switch leaves."""

from dataclasses import replace

from onnx import helper

from leantensor.formats.onnx.places import with_places
from leantensor.graph.loader import load_subgraph
from leantensor.graph.structure import Graph, node_of
from leantensor.program.nodes import Node


def taken_branch(graph: Graph, switch: str, is_on: bool) -> Graph:
    """Its nodes are named as those of any body are: `container/attribute/node`."""
    nodes, weights, declared = list[Node](), dict(graph.weights), {x.name: x for x in graph.outputs}
    attribute = "then_branch" if is_on else "else_branch"
    for node in graph.nodes:
        if node.op_type != "If" or node.inputs != (switch,):
            nodes.append(node)
            continue
        body = load_subgraph(
            next(x.g for x in node.payload.attribute if x.name == attribute), node, graph
        )
        nodes += with_places(body, f"{node.name}/{attribute}/").nodes
        weights |= body.weights
        for inner, outer in zip(body.outputs, node.outputs, strict=True):
            if inner.name != outer:
                copy = helper.make_node("Identity", [inner.name], [outer])
                nodes.append(node_of(copy, f"{node.name}/{attribute}/{outer}"))
            elif outer in declared and inner.shape:
                declared[outer] = inner
    used = {name for node in nodes for name in node.reads}.union(declared)
    return replace(
        graph,
        nodes=tuple(nodes),
        outputs=tuple(declared.values()),
        weights={name: x for name, x in weights.items() if name in used},
        value_types=dict(graph.value_types) | declared,
        path=None,
    )
