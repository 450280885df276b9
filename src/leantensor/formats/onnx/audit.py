"""The audit of one ONNX graph on sets of arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from leantensor.auditor.align.ends import pair_outputs
from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.driver import Audit, Heading
from leantensor.auditor.explore.space import Space
from leantensor.auditor.findings import Beside, Finding, Listed, Progress
from leantensor.auditor.report.phrases import ORIGINAL, REFERENCE
from leantensor.auditor.subject import Subject
from leantensor.backends.runner import BackendFunction
from leantensor.feeds.sets import Inputs
from leantensor.formats.onnx.inputs import (
    as_both_take,
    axes_and_uses,
    feeds_for,
    input_sets,
    paired_inputs,
    unless_guessed,
)
from leantensor.formats.onnx.pair import GraphPair
from leantensor.formats.onnx.places import with_places
from leantensor.formats.onnx.runtimes import Runtimes
from leantensor.graph.loader import ModelSource, load_graph
from leantensor.graph.structure import Graph
from leantensor.program.values import Values, copy_value, describe_value


@dataclass
class OnnxAudit(Audit):
    model: ModelSource
    inputs: Inputs | None
    backend: str | BackendFunction | None
    original: ModelSource | None
    reference: str = "exact"
    shapes: Mapping[str, Sequence[int]] | None = None
    seed: int = 0
    graph: Graph | None = None  # the model, if it is loaded already
    labels: Sequence[str] = ()  # of the sets, if they were made from something that has a name
    scheduler: Any = None

    def open(self, stack: ExitStack) -> Heading:
        self._runtimes = runtimes = Runtimes(stack, self.backend, self.reference, self.scheduler)
        self._graph = graph = with_places(self.graph or load_graph(self.model))
        source = None if self.original is None else with_places(load_graph(self.original))
        self._pair = GraphPair(graph, source, paired_inputs(graph, source) if source else {})
        self._sets = input_sets(graph, source, self.inputs, self.shapes, self.seed)
        self._checks = self.new_checks()
        self._stays_here = runtimes.cluster is None
        return Heading(
            model=label_of(self.model),
            original=None if self.original is None else label_of(self.original),
            backend=runtimes.backend.spec,
            backend_version=runtimes.backend.version,
            reference=runtimes.reference,
            inputs={name: describe_value(value) for name, value in self._sets[0][1]().items()},
            generated_inputs=self.inputs is None,
            seed=int(self.seed),
            input_sets=list(self.labels) or [label for label, _ in self._sets],
        )

    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        findings = self._on(self._checks, self._feeds(at), progress)
        is_generated = self.inputs is None
        return unless_guessed(findings, self._graph, self.shapes) if is_generated else findings

    def check_all(self, sets: Sequence[int], progress: Progress) -> Iterator[Iterable[Finding]]:
        if self._stays_here or len(sets) < 2:
            return super().check_all(sets, progress)
        progress("auditing on the cluster", 0, 1)
        return self._pair.spread(self._runtimes, lambda: self._checks, map(self._feeds, sets))

    def space(self) -> Space:
        example, is_generated = self._feeds(0), self.inputs is None
        axes, uses = axes_and_uses(
            as_both_take(*self._pair[:2]), example, is_generated=is_generated
        )
        return Space(
            example,
            axes,
            self._on,
            self._subjects,
            is_generated,
            uses,
            check_all=None if self._stays_here else partial(self._pair.spread, self._runtimes),
        )

    def glance(self, at: int) -> Beside:
        feeds, graph, runtimes = self._sets[at][1](), self._graph, self._runtimes
        got = runtimes.backend.serve(graph, ours := feeds_for(graph, feeds))
        if not (source := self._pair.original):
            return Beside(got, runtimes.quickly(graph, ours), REFERENCE)
        right = runtimes.of_original(source, self._pair.their_feeds(feeds))
        pairs = pair_outputs(graph.output_names, source.output_names, lambda: (got, right))
        return Beside(got, {a: right[b] for a, b in pairs.items() if b in right}, ORIGINAL)

    def program(self) -> Graph:
        return self._graph

    def known(self) -> Iterable[Finding]:
        return [Listed(self._graph.nodes, self._graph.output_names), *self._runtimes.remarks()]

    def cancel(self) -> None:
        self._runtimes.cancel()

    def _feeds(self, at: int) -> dict[str, Any]:
        """Copied, since the report keeps some of them as evidence."""
        return {name: copy_value(x) for name, x in self._sets[at][1]().items()}

    def _sides(self, feeds: Values) -> tuple[Subject, Counterpart | None]:
        return self._pair.sides(self._runtimes, feeds)

    def _on(self, checks: Checks, feeds: Values, progress: Progress) -> Iterator[Finding]:
        return checks.of(*self._sides(feeds), progress)

    def _subjects(self, feeds: Values) -> list[Subject]:
        ours, theirs = self._sides(feeds)
        return [theirs.subject, ours] if theirs else [ours]


def label_of(model: ModelSource) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "<ModelProto>"
