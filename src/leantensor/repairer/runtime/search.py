"""Choose a remedy for each culprit on the culprit's own nodes, then audit the whole again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from leantensor.auditor.numerics.deviation import furthest, is_float, output_error, roundoff
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.report.data import Culprit
from leantensor.auditor.subject import Step
from leantensor.auditor.walk import Walk, outputs_of
from leantensor.backends.runner import BackendFunction, Runner
from leantensor.entry.api import audit
from leantensor.formats.onnx.reference import Reference
from leantensor.formats.onnx.subject import OnnxEvidence, OnnxSubject
from leantensor.graph.declarations import types_on_any_input
from leantensor.graph.protos import to_proto, with_outputs
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendError, ModelError
from leantensor.program.values import TensorSpec, Values, count_bytes
from leantensor.repairer.editor import Editor, InapplicableError, given
from leantensor.repairer.report.data import Log
from leantensor.repairer.runtime.remedies import BARRIERS, REMEDIES, Barrier, Remedy, Site
from leantensor.repairer.runtime.settings import settings_that_help
from leantensor.repairer.storage import as_graph, from_graph
from leantensor.repairer.trials import Trials

RUNTIME_KINDS = ("op", "fusion", "precision")
_MOST_ROUNDS = 24  # an audit names only so many groups at a time
_OTHER_SIZES = 3
_ROUNDINGS = 64  # that an equivalent form may be off by


class Edit(NamedTuple):
    text: str
    node: str
    apply: Callable[[Editor], None]


@dataclass
class _Case:
    culprit: Culprit
    options: Iterator[Edit]  # those that mend it on its own, the cheapest first
    why_not: Callable[[], str]
    edit: Edit | None = None
    is_hopeless: bool = False


def work_round_faults(
    model: ir.Model,
    report: AuditReport,
    audit_again: Callable[[ir.Model], AuditReport],
    backend: str | BackendFunction,
    trials: Trials,
    log: Log,
) -> tuple[ir.Model, AuditReport]:
    """`report` is the audit of `model`. Returns the model that was audited last, with its audit."""
    if not any(x.kind in RUNTIME_KINDS for x in report.culprits):
        return model, report
    graph = as_graph(model)
    types = types_on_any_input(graph)
    known = Editor(model).nodes.keys()
    faults: list[_Case] = []
    mended, applied, first = model, list[Edit](), report
    for _ in range(_MOST_ROUNDS):
        for done, (culprit, evidence) in enumerate(
            zip(report.culprits, report._evidence, strict=True)
        ):
            trials.progress("trying remedies", done, len(report.culprits))
            if culprit.kind not in RUNTIME_KINDS or trials.clock.has_used(0.8):
                continue
            fault = _blamed_again(culprit, faults)
            if (
                not fault
                and isinstance(evidence, OnnxEvidence)
                and known >= {x.name for x in evidence.piece.nodes}
            ):
                piece = _Piece(culprit, _as_used(evidence, graph), types, backend, trials)
                faults.append(fault := _Case(culprit, piece.remedies(), piece.why_not))
            if fault and not fault.is_hopeless:
                # A narrower type is the runtime's choice for many nodes, and not one node's fault.
                is_local = culprit.kind != "precision" or len(culprit.nodes) <= _MOST_ROUNDS // 2
                fitting = (x for x in fault.options if _fits(x, model))
                fault.edit = next(fitting, None) if is_local else None
                fault.is_hopeless = fault.edit is None
        edits = [x.edit for x in faults if x.edit]
        if edits == applied:
            break
        editor, applied = Editor(model), edits
        for edit in edits:
            with suppress(
                InapplicableError
            ):  # The audit tells if two edits got in each other's way.
                edit.apply(editor)
        report = audit_again(mended := editor.finish())
    log.advice += settings_that_help(graph, first, backend, trials)
    for edit in applied:
        log.record(edit.text, edit.node)
    for fault in faults:
        if fault.is_hopeless:
            log.remaining.append(f"{fault.culprit.nodes[0]} is not mended: {fault.why_not()}")
    return mended, report


def _as_used(evidence: OnnxEvidence, graph: Graph) -> OnnxEvidence:
    """Without the results that nothing reads, such as a cell state, which a remedy may spoil."""
    unread = {name for node in graph.nodes for name in node.writes}
    unread.difference_update(graph.output_names, *(node.reads for node in graph.nodes))
    expected = {name: x for name, x in evidence.expected.items() if name not in unread}
    if not expected:
        return evidence
    return replace(evidence, piece=with_outputs(evidence.piece, list(expected)), expected=expected)


def _fits(edit: Edit, model: ir.Model) -> bool:
    """What is a constant in a piece may be computed in the whole."""
    try:
        edit.apply(Editor(model))
    except InapplicableError:
        return False
    return True


def _blamed_again(culprit: Culprit, faults: Sequence[_Case]) -> _Case | None:
    """The fault whose remedy the runtime has undone. New nodes are named after the edited one."""
    names = culprit.nodes[:1] if culprit.kind == "precision" else culprit.nodes
    for fault in faults:
        first = fault.culprit.nodes[:1] if fault.culprit.kind == "precision" else None
        theirs = set(first or fault.culprit.nodes)
        is_new = fault.edit and any(x.startswith(f"{fault.edit.node}/") for x in names)
        if is_new or theirs.issuperset(names) or theirs.issubset(names):
            return fault
    return None


@dataclass
class _Piece:
    """A culprit's nodes, with the inputs on which they go wrong."""

    culprit: Culprit
    evidence: OnnxEvidence
    types: Mapping[str, TensorSpec]
    backend: str | BackendFunction
    trials: Trials
    tried: int = 0

    def remedies(self) -> Iterator[Edit]:
        model = from_graph(self.evidence.piece)
        for edit in self._candidates():
            if self.trials.clock.has_used(0.8):
                return
            with suppress(InapplicableError, ModelError):
                edit.apply(editor := Editor(model))
                graph = as_graph(editor.finish())
                if self._is_equivalent(graph):
                    self.tried += 1
                    if self._is_right(graph):
                        yield edit

    def why_not(self) -> str:
        if self.trials.clock.cut_short:
            return "the time ran out"
        if self.culprit.kind == "precision":
            return "the runtime chooses the narrower type, whatever the model says"
        if not self.tried:
            return f"no equivalent form of this {self.culprit.op_types[0]} is known"
        return f"the runtime gets each of the {self.tried} equivalent forms wrong too"

    @cached_property
    def _steps(self) -> list[Step]:
        return list(Walk(self._subject(self.evidence.piece, self.evidence.feeds)))

    def _candidates(self) -> Iterator[Edit]:
        steps = [x for x in self._steps if x.results is not None]
        if len(steps) > 1:  # Free edits keep the fusion, if it only saturates.
            yield from self._forms([x for x in steps if x.is_constant], is_general=False)
            yield from self._barriers(steps)
        yield from self._forms(steps, is_general=True)

    def _forms(self, steps: Sequence[Step], *, is_general: bool) -> Iterator[Edit]:
        for remedy in REMEDIES:
            for step in steps:
                if step.node.op_type in remedy.op_types if remedy.op_types else is_general:
                    yield Edit(remedy.text, step.node.name, partial(self._reform, remedy, step))

    def _reform(self, remedy: Remedy, step: Step, editor: Editor) -> None:
        spec = self.types.get(step.node.inputs[0]) if step.node.inputs else None
        remedy.edit(Site(editor, editor.nodes[step.node.name], step, spec.shape if spec else None))

    def _barriers(self, steps: Sequence[Step]) -> Iterator[Edit]:
        written = {name for step in steps for name in step.node.writes}
        edges = [
            (step.node.name, slot, count_bytes(step.operands[slot]))
            for step in steps
            for slot, name in enumerate(step.node.inputs)
            if name in written
        ]
        options = [(x, *edge) for x in BARRIERS for edge in sorted(edges, key=lambda x: x[2])]
        for barrier, name, slot, _ in sorted(options, key=lambda x: x[0].passes * x[3]):
            text = f"the fusion broken by {barrier.text}"
            yield Edit(text, name, partial(_interpose, barrier, name, slot))

    def _is_equivalent(self, graph: Graph) -> bool:
        """On the inputs that showed the fault, on other values, and on other sizes."""
        for values in (self.evidence.feeds, *map(self._other_feeds, range(_OTHER_SIZES + 1))):
            got, expected = (
                outputs_of(self._subject(x, values)) for x in (graph, self.evidence.piece)
            )
            for name, right in expected.items():
                allowed = min(_ROUNDINGS * roundoff(right.dtype), 0.02) if is_float(right) else 0
                if name not in got or not furthest(got[name], right).error <= allowed:
                    return False
        return True

    def _other_feeds(self, growth: int) -> Values:
        """Each axis that the model leaves open is this much longer."""
        rng, feeds = np.random.default_rng(growth), dict(self.evidence.feeds)
        for name, x in feeds.items():
            dims = self.types[name].shape if name in self.types else None
            for axis in range(x.ndim if isinstance(x, np.ndarray) and x.size else 0):
                if not (dims and isinstance(dims[axis], int)) and (is_float(x) or x.size > 8):
                    x = x.take(range(x.shape[axis] + growth), axis, mode="wrap")
            feeds[name] = np.asarray(rng.standard_normal(x.shape), x.dtype) if is_float(x) else x
        return feeds

    def _is_right(self, graph: Graph) -> bool:
        feeds, expected, left = self.evidence.feeds, self.evidence.expected, self.trials.clock.left
        try:  # One run shows most failures, far sooner than an audit.
            error = output_error(self.trials.backend.run(graph, feeds), expected)
            if error > 0 and error >= self.culprit.error / 2:
                return False
            report = audit(to_proto(graph), dict(feeds), backend=self.backend, time_limit=left)
        except (BackendError, ModelError):
            return False
        return (
            report.ok
            and not report.partial
            and all(x.status != "unchecked" for x in report.outputs)
        )

    def _subject(self, graph: Graph, feeds: Values) -> OnnxSubject:
        backend = self.trials.backend
        return OnnxSubject(graph, feeds, Reference(Runner("exact"), backend), backend)


def _interpose(barrier: Barrier, name: str, slot: int, editor: Editor) -> None:
    node = editor.nodes[name]
    node.replace_input_with(slot, barrier.wrap(editor.before(node), given(node.inputs[slot])))
