"""The audit of one ONNX graph on sets of arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from leantensor.auditor.align.ends import pair_outputs
from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.driver import Audit, Checks, Heading
from leantensor.auditor.findings import Beside, Finding, Listed, Progress
from leantensor.auditor.report.phrases import ORIGINAL, REFERENCE
from leantensor.auditor.subject import Subject
from leantensor.backends.runner import BackendFunction
from leantensor.feeds.sets import Inputs
from leantensor.formats.onnx.inputs import feeds_for, input_sets, paired_inputs, unless_guessed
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

    def open(self, stack: ExitStack) -> Heading:
        self._runtimes = runtimes = Runtimes(stack, self.backend, self.reference)
        self._graph = with_places(self.graph or load_graph(self.model))
        self._source = None if self.original is None else with_places(load_graph(self.original))
        self._names = paired_inputs(self._graph, self._source) if self._source else {}
        self._sets = input_sets(self._graph, self._source, self.inputs, self.shapes, self.seed)
        self._checks = Checks()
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
        # Copied, since the report keeps some of them as evidence.
        feeds = {name: copy_value(x) for name, x in self._sets[at][1]().items()}
        subject = self._runtimes.subject(self._graph, feeds_for(self._graph, feeds))
        findings = self._checks.of(subject, self._counterpart(subject, feeds), progress)
        is_generated = self.inputs is None
        return unless_guessed(findings, self._graph, self.shapes) if is_generated else findings

    def _counterpart(self, ours: Subject, feeds: Values) -> Counterpart | None:
        if not (source := self._source):
            return None
        return Counterpart(
            self._runtimes.subject(source, self._their_feeds(source, feeds)), self._names
        )

    def glance(self, at: int) -> Beside:
        feeds, graph, runtimes = self._sets[at][1](), self._graph, self._runtimes
        got = runtimes.backend.serve(graph, ours := feeds_for(graph, feeds))
        if not (source := self._source):
            return Beside(got, runtimes.quickly(graph, ours), REFERENCE)
        right = runtimes.of_original(source, self._their_feeds(source, feeds))
        pairs = pair_outputs(graph.output_names, source.output_names, lambda: (got, right))
        return Beside(got, {a: right[b] for a, b in pairs.items() if b in right}, ORIGINAL)

    def _their_feeds(self, source: Graph, feeds: Values) -> Values:
        return feeds_for(source, {self._names[n]: x for n, x in feeds.items() if n in self._names})

    def program(self) -> Graph:
        return self._graph

    def known(self) -> Iterable[Finding]:
        return [Listed(self._graph.nodes, self._graph.output_names), *self._runtimes.remarks()]

    def cancel(self) -> None:
        self._runtimes.cancel()


def label_of(model: ModelSource) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "<ModelProto>"
