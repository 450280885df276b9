"""How far the final outputs recover when one part of a model alone is exact.

The largest local error need not matter, and a small one may be amplified.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import kind_of
from leantensor.auditor.numerics.deviation import Allowance, is_float, measure, tensor_pairs
from leantensor.auditor.reference import Reference, Walk, is_array
from leantensor.backends.runner import Runner
from leantensor.graph.errors import BackendError
from leantensor.graph.pieces import between, cut
from leantensor.graph.structure import Graph, Node, TensorSpec, Value

Values = Mapping[str, Value]


class Repair(NamedTuple):
    """Compute one of the copy's tensors as the original does, from the copy's own values."""

    sources: Mapping[str, str]  # the copy's tensors, and the original's name for each
    target: str
    theirs: str


def recovery(before: float, after: float) -> float:
    """The share of the error that is gone. Negative if it had cancelled another."""
    if math.isinf(before):
        return float(math.isfinite(after))
    return max(1 - after / before, -1.0) if before else 0.0


def output_error(got: Values, expected: Values) -> float:
    """The worst output's relative L2 error. NaN if one is missing."""
    if expected.keys() - got.keys():
        return math.nan
    pairs = (pair for name in expected for pair in tensor_pairs(got[name], expected[name]))
    return max((measure(*pair, Allowance(absolute=1)).severity for pair in pairs), default=0.0)


def cast_like(value: Value, model: Value) -> Value:
    """`value` in the type of `model`, if both are numbers of one kind."""
    arrays = isinstance(value, np.ndarray) and isinstance(model, np.ndarray)
    if not arrays or kind_of(value.dtype) != kind_of(model.dtype):
        return value
    with np.errstate(all="ignore"):
        return value.astype(model.dtype, copy=False)


class RepairedRuns:
    """Runs of a converted model, strictly in its declared types, with some regions replaced."""

    def __init__(
        self,
        reference: Reference,
        copy: tuple[Graph, Values],
        original: tuple[Graph, Values],
        expected: Values,
    ) -> None:
        self._reference, self._copy, self._expected = reference, copy, expected
        self._original, self._original_feeds = original

    def error(self, repairs: Sequence[Repair]) -> float:
        targets = {repair.target: repair for repair in repairs}
        sources = {name for repair in repairs for name in repair.sources}
        walk = self._reference.walk(*self._copy)
        seen = dict(self._copy[1])
        for step in walk:
            for name, value in step.written.items():
                if name in targets:
                    exact = self._as_in_original(targets[name], seen)
                    if exact is None:
                        return math.nan
                    walk.live[name] = cast_like(exact, value)
                if name in sources:
                    seen[name] = walk.live[name]
        return output_error(walk.live, self._expected)

    def _as_in_original(self, repair: Repair, seen: Values) -> Value:
        given = {theirs: _widen(seen[n]) for n, theirs in repair.sources.items() if n in seen}
        if repair.theirs in given:
            return given[repair.theirs]
        inner = [TensorSpec(name) for name in given if name not in self._original_feeds]
        piece = between(self._original, inner, [repair.theirs])
        return _finish(self._reference.walk(piece, {**self._original_feeds, **given})).get(
            repair.theirs
        )


def _widen(value: Value) -> Value:
    return value.astype(np.float32) if is_float(value) and value.itemsize < 4 else value


def _finish(walk: Walk) -> dict[str, Value]:
    for _ in walk:
        pass
    return {name: value for name, value in walk.live.items() if name not in walk.doubtful}


def backend_impacts(
    reference: Reference, runner: Runner, graph: Graph, feeds: Values, names: Collection[str]
) -> dict[str, float]:
    """Each named node's impact: the backend runs all before and after it, the reference it."""
    exact = _finish(reference.walk(graph, feeds))
    expected = {name: exact[name] for name in graph.output_names if name in exact}
    nodes, live, start = graph.nodes, dict(feeds), 0
    errors = {}
    with suppress(BackendError):  # a backend that refuses a piece leaves the impacts unmeasured
        for at, node in enumerate(nodes):
            if node.name in names:
                live, start = _run_part(runner, graph, nodes[start:at], nodes[at:], live), at
                known = {**graph.weights, **live}
                piece = cut(graph, [node], known, constants={})
                repaired = live | _finish(reference.walk(piece, {n: known[n] for n in node.reads}))
                if repaired.keys() >= set(node.writes):
                    got = _run_part(runner, graph, nodes[at + 1 :], (), repaired)
                    errors[node.name] = output_error(got, expected)
        before = output_error(_run_part(runner, graph, nodes[start:], (), live), expected)
        return {n: recovery(before, x) for n, x in errors.items() if not math.isnan(before + x)}
    return {}


def _run_part(
    runner: Runner, graph: Graph, nodes: Sequence[Node], later: Sequence[Node], live: Values
) -> dict[str, Value]:
    """What the `later` nodes and the outputs need, once `nodes` have run."""
    needed = {name for node in later for name in node.reads}.union(graph.output_names)
    outputs = [name for node in nodes for name in node.writes if name in needed]
    kept = {name: value for name, value in live.items() if name in needed}
    if not outputs:
        return kept
    # Runtimes want shapes and axes as constants, as they would be after folding.
    settings = {n: x for n, x in live.items() if is_array(x) and x.size <= 8 and not is_float(x)}
    weights = {n: x for n, x in graph.weights.items() if n not in live}
    piece = cut(graph, nodes, live, outputs, constants=weights | settings)
    return kept | runner.run(piece, {spec.name: live[spec.name] for spec in piece.inputs})
