"""Run the graph beside the module, and pair their tensors by value.

A tensor that matches takes the module's value, so no difference reaches the nodes after it.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

from leantensor.auditor.checks.conversion.regions import REWRITTEN
from leantensor.auditor.numerics.deviation import cast_like, is_float, is_half
from leantensor.auditor.numerics.envelope import QUICK, THOROUGH, Leeway, judge_outputs
from leantensor.auditor.numerics.noise import has_nan, is_quantised
from leantensor.auditor.subject import Subject
from leantensor.auditor.walk import upstream
from leantensor.program.error_models import Arithmetic
from leantensor.program.interpreter import last_uses
from leantensor.program.nodes import Node
from leantensor.program.values import Value, Values
from leantensor.torch.audits.exported.module_run import ModuleRun

_NEAR, _NEAR_IF_NARROW = 1e-3, 0.1
_MOST_CANDIDATES = 8
_MOST_MISSES = 3  # in a row; then a small fault lies behind, and noisy runs would only grow longer


class Swap(NamedTuple):
    """From the node at `position` on, or just for that one, a tensor has the module's value."""

    position: int
    name: str
    theirs: str
    is_local: bool = False


class Cursor:
    """A place in the graph's run. Forking one is cheap."""

    def __init__(self, graph: Subject, run: ModuleRun, inputs: Mapping[str, str]) -> None:
        self.graph, self.run = graph, run
        self._dead = last_uses(graph.nodes, graph.outputs)
        weights = [x for x in graph.given.values() if getattr(x, "ndim", 0) > 1]
        is_narrow = any(is_half(x) or is_quantised(x) for x in weights)
        self._near = _NEAR_IF_NARROW if is_narrow else _NEAR
        self.position = 0
        self.live: dict[str, Value] = dict(graph.given)  # without what nothing could compute
        self.meanings = dict(inputs)
        self.constants = set(graph.constants)
        self.near_misses: dict[str, str] = {}
        self._misses: dict[str, int] = {}
        self.failures: dict[str, str] = {}  # why a node has no results
        self._local: Swap | None = None
        self._types: dict[str, Value] = dict(graph.given)  # an array of each match's type

    def fork(self) -> Self:
        twin = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, dict | set):
                setattr(twin, name, value.copy())
        return twin

    def apply(self, swap: Swap) -> None:
        if swap.is_local:
            self._local = swap
        else:
            self.live[swap.name] = self._stand_in(swap)
            self._types[swap.name] = self.live[swap.name].flat[:0]
            self.meanings[swap.name] = swap.theirs
            self._misses.pop(swap.name, None)
            self.near_misses.pop(swap.name, None)

    def run_to(self, position: int) -> Self:
        while self.position < position:
            self.advance()
        return self

    def advance(self) -> Node:
        node, swap = self.graph.nodes[self.position], self._local
        values = {name: self.live[name] for name in node.reads if name in self.live}
        values |= {swap.name: self._stand_in(swap)} if swap else {}
        if len(values) == len(node.reads):
            operands = [values.get(name) for name in node.operands]
            step = self.graph.start(node, operands, frozenset(self.constants & values.keys()))
            self.graph.compute(step)
            self.constants.update(node.writes if step.is_constant else ())
            if step.results is None:
                self.failures[node.name] = str(step.doubt)
            misses = max((self._misses.get(name, 0) for name in node.reads), default=0)
            for name, value in step.written.items():
                self.live[name] = value
                self._match(name, value, misses)
        for name in self._dead[self.position]:
            self.live.pop(name, None)
        self.position, self._local = self.position + 1, None
        return node

    def region(self, name: str) -> list[Node]:
        """The nodes since the last matches."""
        return upstream(self.graph.nodes[: self.position + 1], [name], self.meanings)

    def piece(self, nodes: list[Node], name: str) -> Subject:
        """These nodes, on the module's values."""
        written = {x for node in nodes for x in node.writes}
        reads = {x for node in nodes for x in node.reads} - written
        values = {x: self._entry(x) for x in reads}
        return self.graph.piece(nodes, values, reads & self.graph.constants, [name])

    def agrees(self, name: str, got: Value, theirs: str, runs: int) -> bool:
        """Whether rounding explains all that differs. Without `runs`, only the last one's may."""
        nodes = self.region(name) if runs else []
        piece = self.piece(nodes, name) if nodes else self.graph
        return is_explained(
            piece, {name: self.run.original.value(theirs)}, {name: got}, runs * bool(nodes)
        )

    def is_arithmetic(self, node: Node) -> bool:
        return self.graph.model_of(node).arithmetic is not Arithmetic.MOVES

    def is_float_match(self, name: str) -> bool:
        return is_float(self._types.get(name))

    def _entry(self, name: str) -> Value:
        if name in self.graph.given and name not in self.meanings:
            return self.graph.given[name]
        return self._stand_in(Swap(0, name, self.meanings[name]))

    def _stand_in(self, swap: Swap) -> Value:
        like = self.live.get(swap.name, self._types.get(swap.name))
        return cast_like(self.run.original.value(swap.theirs), like)

    def _match(self, name: str, value: Value, misses: int) -> None:
        near = list(self.run.original.nearest(value, self._near if is_float(value) else 0))
        tries = [(x, 0) for x in near[:_MOST_CANDIDATES]]
        if is_float(value) and misses < _MOST_MISSES:
            tries += [(x, QUICK) for x in near[:1]]
        theirs = next((x for x, runs in tries if self.agrees(name, value, x, runs)), None)
        if theirs:
            self.apply(Swap(self.position, name, theirs))
        elif near and is_float(value):
            self.near_misses[name], self._misses[name] = near[0], misses + 1
        elif misses:
            self._misses[name] = misses


def is_explained(piece: Subject, theirs: Values, ours: Values, runs: int = THOROUGH) -> bool:
    """Whether noisy runs of a piece that gives `ours` reach as far as `theirs`."""
    theirs = {name: cast_like(x, ours[name]) for name, x in theirs.items()}
    leeway = Leeway()
    if runs:
        values = [*ours.values(), *piece.given.values()]
        leeway = replace(
            leeway,
            has_halves=any(map(is_half, values)),
            has_open_values=any(map(has_nan, (*ours.values(), *theirs.values()))),
            stored=REWRITTEN,
        )
    return all(
        x.status != "differs" for x in judge_outputs(piece, theirs, ours, leeway, runs).values()
    )
