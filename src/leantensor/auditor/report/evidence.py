"""What it takes to show a fault again."""

from collections.abc import Mapping
from dataclasses import dataclass

from leantensor.graph.structure import Graph, Value


@dataclass(frozen=True)
class Evidence:
    piece: Graph  # only the culprit's nodes
    feeds: Mapping[str, Value]
    expected: Mapping[str, Value]
    got: Mapping[str, Value] | None  # None if the backend failed, crashed or hung
    backend: str  # the spec on which the piece gives `got`
