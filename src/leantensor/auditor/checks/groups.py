"""Find the smallest groups of nodes that go wrong when a runtime is given them together."""

import abc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from leantensor.auditor.findings import Fault, Finding, Remark
from leantensor.auditor.minimise import minimise
from leantensor.auditor.numerics.envelope import QUICK, THOROUGH
from leantensor.program.nodes import Node

Nodes = Sequence[Node]
Shown = TypeVar("Shown")  # how a group went wrong


class GroupSearch(abc.ABC, Generic[Shown]):
    """A subclass says how to cut some nodes out and run them."""

    first_window: int = 16  # nodes; each later round's are four times as long
    most_groups = 32

    def __init__(self, nodes: Nodes, is_usable: Callable[[str], bool]) -> None:
        self._nodes, self._is_usable = nodes, is_usable
        self.found: set[Node] = set()
        self._verdicts: dict[tuple[Node, ...], bool] = {}
        self.position = 0

    @abc.abstractmethod
    def attempt(self, nodes: Nodes, most_runs: int) -> Shown | None:
        """How these nodes go wrong on right inputs, if they do."""

    @abc.abstractmethod
    def fault(self, nodes: Nodes, shown: Shown) -> Fault | None:
        """None if it turns out to do no harm."""

    def repeats(self, nodes: Nodes) -> bool:
        """Whether their like have been tried, so that they can wait for a longer window."""
        return False

    def the_rest_is_right(self) -> bool:
        """Whether the model is right but for the nodes left out and the groups found."""
        rest = tuple(self._usable(self._nodes))
        if rest not in self._verdicts:
            self._verdicts[rest] = self.attempt(rest, THOROUGH) is None
        return self._verdicts[rest]

    def groups(
        self, most_nodes: float = math.inf, is_known_wrong: bool = False
    ) -> Iterator[Finding]:
        nodes, size, count = self._usable(self._nodes), self.first_window, 0
        while True:
            count_before = count
            for self.position in range(0, max(1, len(nodes) - size // 2), size // 2):
                window = nodes[self.position : self.position + size]
                if size < most_nodes and self.repeats(window):
                    continue
                while group := self._search(self._usable(window), is_known_wrong and not count):
                    self.found.update(group[0])
                    yield from filter(None, [self.fault(*group)])
                    if (count := count + 1) == self.most_groups:
                        yield Remark(f"The search for groups of nodes stopped at {count}.")
                        return
            is_last = size >= min(len(nodes), most_nodes)
            if is_last or (count > count_before and self.the_rest_is_right()):
                return
            size *= 4

    def groups_within(self, windows: Iterable[Nodes]) -> Iterator[Finding]:
        for self.position, window in enumerate(windows):
            usable = self._usable(window)
            if len(self.found) < self.most_groups * 2 and (group := self._search(usable, False)):
                self.found.update(group[0])
                yield from filter(None, [self.fault(*group)])

    def _usable(self, nodes: Nodes) -> Nodes:
        return [x for x in nodes if x not in self.found and self._is_usable(x.name)]

    def _search(self, nodes: Nodes, is_known_wrong: bool) -> tuple[Nodes, Shown] | None:
        # A quick look can take a near-tie for the fault, so its result is checked in full.
        for most_runs in (QUICK, THOROUGH):
            if not nodes or not (is_known_wrong or self.attempt(nodes, most_runs)):
                return None
            smallest = self._shrink(nodes, most_runs)
            if shown := self.attempt(smallest, THOROUGH):
                return smallest, shown
        return None

    def _shrink(self, nodes: Nodes, most_runs: int) -> Nodes:
        """Whole modules go first, since what is fused wrongly mostly lies within one."""

        def within(modules: Sequence[str | None]) -> Nodes:
            return [x for x in nodes if x.place.module in modules]

        modules = list(dict.fromkeys(x.place.module for x in nodes))
        guilty = minimise(modules, lambda rest: self.attempt(within(rest), most_runs))
        return minimise(within(guilty), lambda rest: self.attempt(rest, most_runs))
