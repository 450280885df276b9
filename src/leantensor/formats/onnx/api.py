"""`audit`: from an ONNX model and its inputs to a report."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from leantensor.auditor.align.ends import pair_outputs
from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.driver import Audit, Checks, Heading, run_audit
from leantensor.auditor.findings import Beside, Finding, Listed, Progress
from leantensor.auditor.gate import Gate, MetricFunction
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.report.phrases import ORIGINAL, REFERENCE
from leantensor.backends.runner import BackendFunction
from leantensor.feeds.sets import Inputs
from leantensor.formats.onnx.inputs import feeds_for, input_sets, paired_inputs
from leantensor.formats.onnx.places import with_places
from leantensor.formats.onnx.repair_call import repair_call
from leantensor.formats.onnx.runtimes import Runtimes
from leantensor.graph.loader import ModelSource, load_graph
from leantensor.graph.structure import Graph
from leantensor.program.values import Values, copy_value, describe_value


def audit(
    model: ModelSource,
    inputs: Inputs | None = None,
    *,
    backend: str | BackendFunction | None = None,
    reference: str = "exact",
    original: ModelSource | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
    expected: Inputs | None = None,
    max_error: float | None = None,
    strict: bool = False,
    time_limit: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    metric: MetricFunction | None = None,
    gate_on: str | Sequence[str] | None = None,
    accept: str | os.PathLike[str] | None = None,
    deep: int | None = None,
) -> AuditReport:
    """Name the nodes of an ONNX model that a backend or a conversion gets wrong.

    Every node is run on the reference's inputs and held to what rounding can explain, so a fault
    is blamed on its own node, and on none after it.

    Args:
        model: An ONNX file or `onnx.ModelProto`.
        inputs: Arrays by name, or an `.npz` or safetensors file; or a list or a folder of those,
            for each node's worst case. By default they are generated.
        backend: `name[:key=value,...]`, or a function from a model's path and its inputs by name
            to its outputs by name. By default "onnxruntime" if installed, else "numpy".
        reference: The backend whose results count as right; "exact" computes in float64.
        original: The model that this one was made from, to find what the conversion changed.
        shapes: Shapes for generated inputs whose size the model leaves open.
        seed: The seed of generated inputs.
        expected: Saved outputs to hold the backend's to, in any form that `inputs` takes.
        max_error: The report is not `ok` if an output's relative L2 error is above this, against
            the reference, the original or `expected`, or if it could not be measured.
        strict: The report is not `ok` if it is "incomplete".
        time_limit: After this many seconds, return the findings so far, marked as `partial`.
        min_agreement: The least share of samples on which class scores must pick the right class.
        min_cosine: The least cosine that any sample of an embedding may have with the right one.
        metric: A function of one set's outputs and the right ones, as two dicts. It returns whether
            they pass, or else an error of its own for `max_error` to limit.
        gate_on: The outputs that the limits apply to. By default they all count.
        accept: An earlier JSON report. Its culprits and unchecked nodes pass, and new ones fail.
        deep: Compare the outputs on every set of inputs, and audit nodes on this many of the worst.

    Raises:
        KeyboardInterrupt: On Ctrl-C. Once the checks have begun, its `report` is a partial one.
    """
    gate = Gate(
        max_error, strict, time_limit, min_agreement, min_cosine, metric, gate_on, accept, deep
    )
    return run_audit(
        OnnxAudit(model, inputs, backend, original, reference, shapes, seed), gate, expected
    )


@dataclass
class OnnxAudit(Audit):
    model: ModelSource
    inputs: Inputs | None
    backend: str | BackendFunction | None
    original: ModelSource | None
    reference: str = "exact"
    shapes: Mapping[str, Sequence[int]] | None = None
    seed: int = 0

    def open(self, stack: ExitStack) -> Heading:
        self._runtimes = runtimes = Runtimes(stack, self.backend, self.reference)
        self._graph = with_places(load_graph(self.model))
        self._source = None if self.original is None else with_places(load_graph(self.original))
        self._names = paired_inputs(self._graph, self._source) if self._source else {}
        self._sets = input_sets(self._graph, self._source, self.inputs, self.shapes, self.seed)
        self._checks = Checks()
        given = {x: getattr(self, x) for x in ("inputs", "original", "backend", "shapes")}
        return Heading(
            model=label_of(self.model),
            original=None if self.original is None else label_of(self.original),
            backend=runtimes.backend.spec,
            backend_version=runtimes.backend.version,
            reference=runtimes.reference,
            inputs={name: describe_value(value) for name, value in self._sets[0][1]().items()},
            generated_inputs=self.inputs is None,
            seed=int(self.seed),
            input_sets=[label for label, _ in self._sets],
            repair_call=partial(repair_call, self.model, given),
        )

    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        # Copied, since the report keeps some of them as evidence.
        feeds = {name: copy_value(x) for name, x in self._sets[at][1]().items()}
        subject, original = self._runtimes.subject(self._graph, feeds_for(self._graph, feeds)), None
        if source := self._source:
            theirs = self._runtimes.subject(source, self._their_feeds(source, feeds))
            original = Counterpart(theirs, self._names)
        return self._checks.of(subject, original, progress)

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
