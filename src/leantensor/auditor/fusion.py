"""Find the smallest groups of nodes that are right one by one and wrong when run together.

Exposing a tensor inside a group stops the runtime from fusing it, so a group is cut out whole: its
outputs are only the tensors that the rest of the model reads.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from leantensor.auditor.numerics.deviation import Deviation
from leantensor.auditor.outputs import Effort, compare_outputs
from leantensor.auditor.reference import Reference, is_array
from leantensor.auditor.replay import count_bytes
from leantensor.auditor.report.evidence import Evidence
from leantensor.backends.runner import Runner
from leantensor.graph.errors import BackendError
from leantensor.graph.pieces import cut
from leantensor.graph.structure import Graph, Node, Value

Nodes = Sequence[Node]

_FIRST_WINDOW = 48  # nodes; each later round's are four times as long
_MOST_GROUPS = 12
_MOST_HELD_BYTES = 256 * 2**20
_SHAPE_READERS = ("Shape", "Size")  # a runtime folds these away, so they expose nothing


class Group(NamedTuple):
    nodes: Nodes
    deviation: Deviation
    evidence: Evidence
    level: str | None = None  # the lowest optimisation level that shows it


class FusionSearch:
    def __init__(
        self,
        reference: Reference,
        runner: Runner,
        graph: Graph,
        feeds: Mapping[str, Value],
        left_out: Collection[str],
        failing_counts: bool,
    ) -> None:
        """Nodes `left_out` are in no group. With `failing_counts`, not running at all is wrong."""
        self._reference, self._runner, self._graph, self._feeds = reference, runner, graph, feeds
        self._left_out = {*left_out, *(x.name for x in graph.nodes if x.op_type == "Constant")}
        self._failing_counts = failing_counts
        self._readers: dict[str, list[Node]] = defaultdict(list)
        self._constants = set(graph.weights).difference(feeds)
        for node in graph.nodes:
            for name in node.reads:
                self._readers[name].append(node)
            if node.op_type == "Constant" or (
                node.reads and self._constants.issuperset(node.reads)
            ):
                self._constants.update(node.writes)
        self._held: dict[str, Value] = {}

    def the_rest_is_right(self) -> bool:
        """Whether the model is right but for the nodes left out and the groups found."""
        return self._try(self._usable(self._graph.nodes), Effort.FULL) is None

    def groups(self, progress: Callable[[int, int], None]) -> Iterator[Group]:
        nodes, size, found = self._graph.nodes, _FIRST_WINDOW, 0
        while True:
            found_before = found
            for start in range(0, max(1, len(nodes) - size // 2), size // 2):
                progress(start, len(nodes))
                while group := self._search(self._usable(nodes[start : start + size])):
                    yield group._replace(level=self._lowest_level(group.nodes))
                    self._left_out.update(node.name for node in group.nodes)
                    found += 1
                    if found == _MOST_GROUPS:
                        return
            if size >= len(nodes) or (found > found_before and self.the_rest_is_right()):
                return
            size *= 4

    def _usable(self, nodes: Nodes) -> Nodes:
        return [node for node in nodes if node.name not in self._left_out]

    def _search(self, nodes: Nodes) -> Group | None:
        if not (self._try(nodes, Effort.QUICK) and self._try(nodes, Effort.FULL)):
            return None
        # A quick look can take a near-tie for the fault, so its result is checked in full.
        for effort in (Effort.QUICK, Effort.FULL):
            if group := self._try(self._shrink(nodes, effort), Effort.FULL):
                return group
        return None

    def _shrink(self, nodes: Nodes, effort: Effort) -> Nodes:
        """Drop ever shorter runs of nodes, for as long as the rest is still wrong."""
        length = len(nodes) // 2
        while length:
            size_before = len(nodes)
            for stop in range(len(nodes), 0, -length):
                rest = [*nodes[: max(0, stop - length)], *nodes[stop:]]
                if self._try(rest, effort):
                    nodes = rest
            if length > 1 or len(nodes) == size_before:
                length = min(length // 2, max(1, len(nodes) // 2))
        return next((part for part in _connected_parts(nodes) if self._try(part, effort)), nodes)

    def _lowest_level(self, nodes: Nodes) -> str | None:
        for level, runner in self._runner.levels():
            if self._try(nodes, Effort.QUICK, runner):
                return level
        return None

    def _try(self, nodes: Nodes, effort: Effort, runner: Runner | None = None) -> Group | None:
        """These nodes as a group, if they go wrong on the reference's inputs."""
        runner = runner or self._runner
        outputs = self._edge(nodes)
        values = self._values(nodes) if outputs else None
        if values is None:
            return None
        constants = {n: x for n, x in values.items() if n in self._constants and is_array(x)}
        piece = cut(self._graph, nodes, values, outputs, constants=constants)
        feeds = {spec.name: values[spec.name] for spec in piece.inputs}
        walk = self._reference.walk(piece, feeds)
        for _ in walk:
            pass
        expected = {name: walk.live[name] for name in outputs if name not in walk.doubtful}
        try:
            results = runner.run(piece, feeds)
        except BackendError as error:
            failure = Deviation(float("inf"), float("inf"), mismatch=str(error))
            evidence = Evidence(piece, feeds, expected, None, runner.spec)
            return Group(nodes, failure, evidence) if self._failing_counts else None
        got = {name: results[name] for name in expected}
        outcomes = compare_outputs(self._reference, runner, piece, feeds, got, expected, effort)
        wrong = [x.deviation for x in outcomes.values() if x.agreement == "differs"]
        if not wrong:
            return None
        worst = max(wrong, key=lambda deviation: deviation.severity)
        return Group(nodes, worst, Evidence(piece, feeds, expected, got, runner.spec))

    def _edge(self, nodes: Nodes) -> list[str]:
        inside, edge = set(nodes), []
        for name in (name for node in nodes for name in node.writes):
            readers = self._readers[name]
            outside = [reader for reader in readers if reader not in inside]
            if len(outside) < len(readers):
                outside = [reader for reader in outside if reader.op_type not in _SHAPE_READERS]
            if outside or name in self._graph.output_names:
                edge.append(name)
        return edge

    def _values(self, nodes: Nodes) -> dict[str, Value] | None:
        """What the nodes read from outside; None if some of it cannot be computed."""
        written = {name for node in nodes for name in node.writes}
        needed = {name for node in nodes for name in node.reads} - written
        known = {**self._graph.weights, **self._feeds, **self._held}
        if missing := needed - known.keys():
            known |= self._compute(missing, self._graph.nodes.index(nodes[0]))
        with suppress(KeyError):
            return {name: known[name] for name in needed}
        return None

    def _compute(self, missing: set[str], first: int) -> dict[str, Value]:
        """Also holds what the nodes from position `first` on will ask for, as far as it fits."""
        found, room = {}, _MOST_HELD_BYTES
        self._held = {}
        walk = self._reference.walk(self._graph, self._feeds)
        for position, step in enumerate(walk):
            for name, value in step.written.items():
                if name in missing:
                    found[name] = value
            for name, value in step.values.items() if position >= first and step.operands else ():
                if name not in self._held and name not in self._graph.weights and room > 0:
                    self._held[name], room = value, room - count_bytes(value)
            if room <= 0 and len(found) == len(missing):
                break
        self._held |= found
        return found


def _connected_parts(nodes: Nodes) -> list[Nodes]:
    """Nodes are connected by a tensor that one writes and the other reads, or that both read."""
    parts: list[tuple[set[str], set[Node]]] = []
    for node in nodes:
        names, members = {*node.reads, *node.writes}, {node}
        for part in [part for part in parts if part[0] & names]:
            parts.remove(part)
            names, members = names | part[0], members | part[1]
        parts.append((names, members))
    return [[node for node in nodes if node in members] for _, members in parts]
