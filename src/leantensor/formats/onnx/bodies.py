"""Stand-ins for the body of a control-flow node, which let an audit into its iterations."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from leantensor.graph.structure import Graph
from leantensor.program.operator import Operator
from leantensor.program.values import Value

Feeds: TypeAlias = Mapping[str, Value]


class SampledBody:
    """Runs each iteration through `run`, and keeps the inputs of up to `most` + 1 of them.

    Those are evenly spaced, with the first and the last among them.
    """

    operators: tuple[Operator, ...] = ()

    def __init__(self, graph: Graph, run: Callable[[Feeds], list[Value]], most: int = 1) -> None:
        self.graph, self._run, self._most = graph, run, most
        self._spaced: list[Feeds] = []
        self._last: list[Feeds] = []
        self.count, self._stride = 0, 1

    @property
    def samples(self) -> list[Feeds]:
        return self._spaced + self._last

    def evaluate(self, feeds: Feeds, exact: bool) -> list[Value]:
        if self.count % self._stride == 0 and len(self._spaced) == self._most:
            self._spaced, self._stride = self._spaced[::2], self._stride * 2
        self._last = [feeds] if self.count % self._stride else []
        self._spaced += [] if self._last else [feeds]
        self.count += 1
        return self._run(feeds)
