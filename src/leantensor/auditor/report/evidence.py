"""What it takes to show a fault again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from leantensor.graph.structure import Graph
from leantensor.program.values import Value


@dataclass(frozen=True)
class Evidence:
    piece: Graph  # only the culprit's nodes
    feeds: Mapping[str, Value]
    expected: Mapping[str, Value]
    got: Mapping[str, Value] | None  # None if the backend failed, crashed or hung
    backend: str  # the spec on which the piece gives `got`

    def own_files(self, culprit: Any) -> Iterator[tuple[str, bytes]] | None:
        """The names and contents of a reproducer's files, if it is not an ONNX model's."""
        return None
