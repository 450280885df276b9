"""Which nodes of a plan a fusion may absorb."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property

from leantensor.graph.fusions.expressions import Lookup, is_same, trace_graph
from leantensor.graph.structure import Graph
from leantensor.program.nodes import Node


class Connections:
    def __init__(
        self, graph: Graph, nodes: Sequence[Node], is_wanted: Callable[[str], bool]
    ) -> None:
        self.graph = graph
        self._is_wanted = is_wanted
        self._positions = {node: position for position, node in enumerate(nodes)}
        self._writers = {name: node for node in nodes for name in node.writes}
        self._reads = Counter(name for node in nodes for name in node.operands)

    @cached_property
    def expression(self) -> Lookup:
        return trace_graph(self.graph, self._positions)

    def writer(self, name: str) -> Node | None:
        """The node that computes `name`, rather than one that only hands it on."""
        return next(iter(self._chain(name)), None)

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

    def private_chain(self, name: str, op_type: str) -> list[Node]:
        """The `op_type` node that computes `name`, then those that hand it on.

        Empty unless one read of `name` is the only use of them all.
        """
        chain = self._chain(name)
        if not chain or chain[0].domain or chain[0].op_type != op_type:
            return []
        is_private = all(
            sum(self._reads[output] for output in node.writes) == 1
            and not any(map(self._is_wanted, node.writes))
            for node in chain
        )
        return chain if is_private else []

    def _chain(self, name: str) -> list[Node]:
        chain: list[Node] = []
        while node := self._writers.get(name):
            chain.insert(0, node)
            if node.op_type not in ("Identity", "Cast", "CastLike") or not node.inputs:
                break
            if not is_same(self.expression(name), self.expression(node.inputs[0])):
                break
            name = node.inputs[0]
        return chain
