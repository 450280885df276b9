"""How long a backend may take before it counts as hung."""

import copy
import math
import os

from leantensor.graph.structure import Graph

_VARIABLE = "LEANTENSOR_HANG_SECONDS"
_FIRST_SECONDS = 30.0
_SECONDS_AFTER_A_HANG = 5.0  # narrowing a hang down takes several waits
_TIMES_THE_REFERENCE = 10.0
# Each of these adds the basic allowance once more.
_NODES, _BYTES = 500, 256 * 2**20


class Deadline:
    def __init__(self) -> None:
        self._chosen = _chosen_seconds()
        self._reference_seconds: dict[str, float] = {}
        self.has_passed = False

    def expect(self, node: str, reference_seconds: float) -> None:
        self._reference_seconds[node] = max(reference_seconds, self._reference_seconds.get(node, 0))

    def of(self, graph: Graph) -> "Deadline":
        """A copy that knows only this graph's nodes."""
        made, known = copy.copy(self), self._reference_seconds
        made._reference_seconds = {x.name: known.get(x.name, 0) for x in graph.nodes}
        return made

    def seconds(self, graph: Graph, size: int) -> float:
        basic = self._chosen or (_SECONDS_AFTER_A_HANG if self.has_passed else _FIRST_SECONDS)
        reference = sum(self._reference_seconds.get(node.name, 0) for node in graph.nodes)
        scale = 1 + len(graph.nodes) / _NODES + size / _BYTES
        seconds = basic * scale + _TIMES_THE_REFERENCE * reference
        return seconds if seconds < 1e6 else math.inf  # a socket's timeout would overflow


def _chosen_seconds() -> float | None:
    text = os.environ.get(_VARIABLE)
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{_VARIABLE} must be a positive number or 'inf', not {text!r}")
    return seconds
