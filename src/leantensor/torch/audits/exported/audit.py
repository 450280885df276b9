"""The course of `audit_export`: graph against module, then runtime against graph."""

import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from leantensor.arrays.dtypes import FLOAT32
from leantensor.auditor.checks.backend import check_backend
from leantensor.auditor.checks.levels import check_levels
from leantensor.auditor.findings import Fault, Figure, Finding, Matched, Progress, Remark
from leantensor.auditor.gate import NO_GATE, Gate
from leantensor.auditor.numerics.deviation import furthest, output_error
from leantensor.auditor.numerics.limits import plain_limits
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.verdict import collect, decide
from leantensor.auditor.walk import outputs_of, upstream
from leantensor.backends.registry import is_installed
from leantensor.backends.runner import BackendFunction, Runner
from leantensor.formats.onnx.api import NO_RUNTIME, label_of
from leantensor.formats.onnx.inputs import feeds_for
from leantensor.formats.onnx.reference import Reference
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.loader import ModelSource, load_graph
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendError, list_names
from leantensor.program.values import Values
from leantensor.torch.audits.eager.tape import Operation
from leantensor.torch.audits.exported import variants
from leantensor.torch.audits.exported.blaming import Break, left_training, place_of_node
from leantensor.torch.audits.exported.boundary import arrays_of, pair_arguments, pair_results
from leantensor.torch.audits.exported.exporter import check_options, export
from leantensor.torch.audits.exported.matching import Cursor
from leantensor.torch.audits.exported.module_run import ModuleRun
from leantensor.torch.audits.exported.search import Search
from leantensor.torch.audits.state import State
from leantensor.torch.audits.values import Arguments

_GIVEN = "the given inputs"
_NEGLIGIBLE = plain_limits(FLOAT32).eps * plain_limits(FLOAT32).worst


def run_export_audit(
    module: torch.nn.Module,
    arguments: Arguments,
    model: ModelSource | None,
    backend: str | BackendFunction | None,
    options: Mapping[str, Any],
    progress: Progress,
    gate: Gate = NO_GATE,
) -> AuditReport:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module is a {type(module).__name__}; it must be a torch.nn.Module")
    check_options(options, is_exported=model is not None)
    module = getattr(module, "_orig_mod", module)
    name, findings = type(module).__name__, list[Finding]()
    if backend is None:
        backend = "onnxruntime" if is_installed("onnxruntime") else "numpy"
        findings += [Remark(NO_RUNTIME)] * (backend == "numpy")
    with ExitStack() as stack:
        runner, exact = (stack.enter_context(Runner(x)) for x in (backend, "exact"))
        state = State(module, arguments)
        progress("running the module", 0, 1)
        run, source, audit = ModuleRun(module, arguments, state), model, None
        if source is None:
            source = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
            trouble = export(run, state, source, options)
            findings += [trouble] if trouble else []
            source = None if isinstance(trouble, Fault) else source
        if source is not None:
            audit = _Audit(load_graph(source), run, Reference(exact, runner), runner, progress)
            collect(audit.findings(state), findings)
        return decide(
            [*findings, *map(Remark, runner.notes())],
            audit.graph.nodes if audit else (),
            gate=gate,
            model=f"{name}, exported" if model is None else label_of(model),
            original=name,
            backend=runner.spec,
            backend_version=runner.version,
            reference="exact",
            inputs=arguments.described(module),
            generated_inputs=False,
            seed=0,
            input_sets=audit.input_sets if audit else [_GIVEN],
        )


class _Audit:
    def __init__(
        self, graph: Graph, run: ModuleRun, reference: Reference, runner: Runner, progress: Progress
    ) -> None:
        self.graph, self._run, self._progress = graph, run, progress
        self._reference, self._runner = reference, runner
        self._inputs = pair_arguments(graph, run)
        self._subject = self._fed(run)
        is_clear = len(graph.outputs) == len(run.outputs)
        got = {} if is_clear else outputs_of(self._subject)
        self._outputs = pair_results(graph.output_names, got, run)
        self.input_sets = [_GIVEN]
        self._blamed: set[object] = set()

    def findings(self, state: State) -> Iterator[Finding]:
        run, subject = self._run, self._subject
        broken: list[Operation] = []
        cursor = yield from self._compare(subject, run, broken)
        has_breaks = bool(self._blamed)
        yield from (replace(x, input_set=_GIVEN) for x in left_training(run, broken))
        yield from self._coverage(cursor)

        checks, levels = check_backend(subject, self._progress), set[str]()
        try:
            while True:
                finding = next(checks)
                if not isinstance(finding, Fault):
                    yield finding
                # A node that cannot run on these inputs is the break's doing.
                elif not (has_breaks and finding.culprit.kind == "model"):
                    levels.update(filter(None, [finding.culprit.optimization_level]))
                    yield self._located(finding, cursor)
        except StopIteration as end:
            yield from self._errors(end.value or {})
        yield from check_levels(subject, levels, self._progress) if levels else ()

        others = variants.other_sizes(self.graph, self._inputs, run, state)
        for variant in chain(others, variants.other_values(run, state)):
            if isinstance(variant, Remark):
                yield from [variant] * (not self._blamed)
                continue
            label, other = variant
            self.input_sets.append(label)
            if not self._gives_the_same(fed := self._fed(other, checked=False), other):
                yield from self._compare(fed, other, [])

    def _gives_the_same(self, subject: OnnxSubject, run: ModuleRun) -> bool:
        """One run of the backend costs far less than a comparison of every tensor."""
        try:
            (got,) = subject.run()
        except BackendError:
            return False
        expected = {name: run.results[path] for name, path in self._outputs.items()}
        return output_error(got, expected) <= _NEGLIGIBLE

    def _fed(self, run: ModuleRun, checked: bool = True) -> OnnxSubject:
        arrays = arrays_of(run)
        feeds = {name: arrays[path] for name, path in self._inputs.items()}
        if checked:
            feeds = feeds_for(self.graph, feeds)
        else:  # axes that share a name may have had different sizes
            feeds = {n: x.astype(self._subject.feeds[n].dtype) for n, x in feeds.items()}
        return OnnxSubject(self.graph, feeds, self._reference, self._runner)

    def _compare(
        self, subject: OnnxSubject, run: ModuleRun, broken: list[Operation]
    ) -> Generator[Finding, None, Cursor]:
        inputs = {n: run.inputs[path] for n, path in self._inputs.items() if path in run.inputs}
        outputs = {name: run.outputs[path] for name, path in self._outputs.items()}
        search = Search(Cursor(subject, run, inputs), outputs, self._progress)
        seen = set[str]()
        for cursor, swap in search.swaps():
            found = Break(cursor, swap)
            is_repeat = swap.theirs in seen and not found.operations
            if doubt := found.doubt():
                yield Remark(f"A part of the graph was not compared: {doubt}.", "incomplete")
            elif not (is_repeat or found.is_rounding()):
                fault = found.fault()
                seen.add(swap.theirs)
                broken += found.operations
                # One line may break at several nodes, and on several sets of inputs.
                marks = {(fault.culprit.module, fault.culprit.source), fault.culprit.nodes[0]}
                if self._blamed.isdisjoint(marks):
                    self._blamed |= marks
                    yield replace(fault, input_set=self.input_sets[-1])
        if not search.is_finished:
            yield Remark("The comparison stopped, as too many parts differ.", "incomplete")
        return search.ahead

    def _coverage(self, cursor: Cursor) -> Iterator[Finding]:
        yield Matched(frozenset(x.name for x in upstream(self.graph.nodes, cursor.meanings)))
        if extra := [x for x in self.graph.output_names if x not in self._outputs]:
            text = f"The module returns no tensor for {list_names(extra)} to be compared with."
            yield Remark(text, "incomplete" if self._outputs else "vacuous")
        if missing := [x for x in self._run.outputs if x not in self._outputs.values()]:
            yield Remark(f"The file leaves out the module's {list_names(missing)}.")

    def _errors(self, got: Values) -> Iterator[Figure]:
        for name in got.keys() & self._outputs.keys():
            expected = self._run.results[self._outputs[name]]
            yield Figure("error_to_original", name, furthest(got[name], expected).error)

    def _located(self, fault: Fault, cursor: Cursor) -> Finding:
        """TorchScript records no lines, and an optimiser's new nodes have no labels at all."""
        culprit = fault.culprit
        if place := place_of_node(culprit.nodes[0], self._subject, cursor):
            culprit = replace(culprit, module=place.module, source=place.source)
        return replace(fault, culprit=culprit, input_set=_GIVEN)
