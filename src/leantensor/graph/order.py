"""Name the nodes of a graph, check its wiring, and put it in running order."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from onnx import NodeProto

from leantensor.graph.structure import node_of
from leantensor.program.errors import ModelError, list_names
from leantensor.program.nodes import Node


def name_nodes(protos: Sequence[NodeProto]) -> list[Node]:
    """Give a node with no name, or a shared one, its operator and position: `Add_12`."""
    uses = Counter(proto.name for proto in protos)
    nodes = []
    for position, proto in enumerate(protos):
        name = proto.name
        if not name or uses[name] > 1:
            name = f"{proto.op_type}_{position}"
            while name in uses:
                name += "_"
            uses[name] = 1
        nodes.append(node_of(proto, name))
    return nodes


def sort_nodes(
    nodes: Sequence[Node], given: Collection[str], outputs: Sequence[str]
) -> tuple[Node, ...]:
    """Order `nodes` so that each follows its producers. An order that works is left as it is."""
    producers = _find_producers(nodes, given)
    for name in outputs:
        if name not in producers and name not in given:
            raise ModelError(f"nothing produces the output {name!r}")

    def dependencies(node: Node) -> Iterator[Node]:
        for name in node.reads:
            if name in producers:
                yield producers[name]
            elif name not in given:
                raise ModelError(f"node {node.name!r} reads {name!r}, which nothing produces")

    placed: dict[Node, None] = {}
    for root in nodes:
        # Depth first, with a dict for a stack: it also tells at once whether a node is on it.
        trail = {root: dependencies(root)}
        while trail:
            node, remaining = trail.popitem()
            waiting_for = next((other for other in remaining if other not in placed), None)
            if waiting_for is None:
                placed[node] = None
                continue
            trail[node] = remaining
            if waiting_for in trail:
                names = [member.name for member in trail]
                cycle = names[names.index(waiting_for.name) :]
                raise ModelError(f"the graph has a cycle through {list_names(cycle)}")
            trail[waiting_for] = dependencies(waiting_for)
    return tuple(placed)


def _find_producers(nodes: Sequence[Node], given: Collection[str]) -> dict[str, Node]:
    producers: dict[str, Node] = {}
    for node in nodes:
        for name in node.writes:
            if name in producers or name in given:
                first = (
                    f"by {producers[name].name!r}" if name in producers else "as an input or weight"
                )
                raise ModelError(f"tensor {name!r} is produced twice: {first} and by {node.name!r}")
            producers[name] = node
    return producers
