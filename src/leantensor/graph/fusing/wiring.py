"""Which nodes of a plan a fusion may absorb."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from leantensor.graph.structure import Graph, Node


class Wiring:
    def __init__(
        self, graph: Graph, nodes: Sequence[Node], is_wanted: Callable[[str], bool]
    ) -> None:
        self.graph = graph
        self._is_wanted = is_wanted
        self._positions = {node: position for position, node in enumerate(nodes)}
        self._writers = {name: node for node in nodes for name in node.writes}
        self._reads = Counter(name for node in nodes for name in node.operands)

    def writer(self, name: str) -> Node | None:
        return self._writers.get(name)

    def private_ancestors(
        self, reader: Node, names: Iterable[str], boundary: Collection[str], most: int
    ) -> list[Node] | None:
        """The nodes that compute `names` from `boundary`, if few and only for `reader`."""
        found: set[Node] = set()
        pending = list(names)
        while pending and len(found) <= most:
            name = pending.pop()
            node = None if name in boundary else self._writers.get(name)
            if node and node not in found:
                found.add(node)
                pending.extend(node.reads)
        reads = Counter(name for node in (*found, reader) for name in node.operands)
        if len(found) > most or any(
            name in boundary or self._is_wanted(name) or reads[name] != self._reads[name]
            for node in found
            for name in node.writes
        ):
            return None
        return sorted(found, key=self._positions.__getitem__)

    def private_writer(self, name: str, op_type: str) -> Node | None:
        """The `op_type` node whose first output is `name`, if one read of that is its only use."""
        node = self._writers.get(name)
        if node is None or node.domain or node.op_type != op_type or node.outputs[0] != name:
            return None
        reads = sum(self._reads[output] for output in node.writes)
        return node if reads == 1 and not any(map(self._is_wanted, node.writes)) else None
