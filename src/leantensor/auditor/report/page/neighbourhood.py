"""Choose the nodes around a culprit, and lay them out from top to bottom."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from leantensor.auditor.report.data import Culprit, NodeResult

_BOX_WIDTH, _BOX_HEIGHT = 164, 38
_COLUMN, _ROW, _MARGIN = 176, 56, 4
_MOST_MEMBERS = 12
_MOST_ON_EACH_SIDE = 3
_STEPS = 2


class Box(NamedTuple):
    node: NodeResult
    x: int  # of the top edge's middle
    y: int
    is_member: bool


class Drawing(NamedTuple):
    boxes: list[Box]
    edges: list[str]  # SVG paths
    width: int
    height: int
    left_out: int  # members and direct neighbours for which there was no room
    box_width: int = _BOX_WIDTH
    box_height: int = _BOX_HEIGHT


class Links:
    def __init__(self, nodes: Sequence[NodeResult]) -> None:
        self._nodes = nodes
        self.positions = {node.name: position for position, node in enumerate(nodes)}
        self._sources = {x.name: [s for s in x.sources if s in self.positions] for x in nodes}
        self._readers: dict[str, list[str]] = {node.name: [] for node in nodes}
        for name, sources in self._sources.items():
            for source in sources:
                self._readers[source].append(name)

    def around(self, culprit: Culprit) -> Drawing:
        known = [name for name in culprit.nodes if name in self.positions]
        # The nodes of a precision finding lie all over the graph, so its worst stands for them.
        members = known[: 1 if culprit.kind == "precision" else _MOST_MEMBERS]
        chosen = {*members, *_reach(members, self._sources), *_reach(members, self._readers)}
        near = {x for name in members for x in self._sources[name] + self._readers[name]}
        rows = self._rows(sorted(chosen, key=self.positions.__getitem__))
        width = (max(map(len, rows), default=0) + 1) * _COLUMN - _COLUMN // 2
        boxes = {
            name: Box(
                self._nodes[self.positions[name]],
                (width + (2 * column + 1 - len(row)) * _COLUMN) // 2,
                _MARGIN + depth * _ROW,
                name in culprit.nodes,
            )
            for depth, row in enumerate(rows)
            for column, name in enumerate(row)
        }
        edges = [_edge(boxes[x], boxes[y]) for y in boxes for x in self._sources[y] if x in boxes]
        height = (len(rows) - 1) * _ROW + _BOX_HEIGHT + 2 * _MARGIN
        return Drawing([*boxes.values()], edges, width, height, len(near.union(known) - chosen))

    def _rows(self, ordered: list[str]) -> list[list[str]]:
        depths: dict[str, int] = {}
        for name in ordered:
            depths[name] = 1 + max((depths.get(x, -1) for x in self._sources[name]), default=-1)
        for name in reversed(ordered):  # A side input belongs just above its reader.
            if below := [depths[x] for x in self._readers[name] if x in depths]:
                depths[name] = min(below) - 1
        rows = defaultdict(list)
        for name in ordered:
            rows[depths[name]].append(name)
        return [rows[depth] for depth in sorted(rows)]


def _reach(members: list[str], links: Mapping[str, list[str]]) -> list[str]:
    """The nearest nodes in one direction."""
    found: list[str] = []
    for _ in range(_STEPS):
        linked = (x for name in members + found for x in links[name] if x not in members)
        found = list(dict.fromkeys(linked))[:_MOST_ON_EACH_SIDE]
    return found


def _edge(source: Box, reader: Box) -> str:
    top, bottom = source.y + _BOX_HEIGHT, reader.y
    if reader.y - source.y > _ROW:  # It skips a row, so it goes round the boxes between.
        start, end = (box.x + _BOX_WIDTH // 2 for box in (source, reader))
        side, top, bottom = max(start, end) + 44, top - _BOX_HEIGHT // 2, bottom + _BOX_HEIGHT // 2
        return f"M{start} {top}C{side} {top} {side} {bottom} {end} {bottom}"
    lean = (reader.x - source.x) // 4
    return f"M{source.x + lean} {top}L{reader.x - lean} {bottom}"
