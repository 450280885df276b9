"""`repair`: from a model and its inputs to a mended file, and a fresh audit of it."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx import ModelProto

from leantensor.arrays.dtypes import named_dtype
from leantensor.auditor.checks.backend import Effort
from leantensor.auditor.driver import run_audit
from leantensor.auditor.findings import Progress
from leantensor.auditor.gate import Gate, MetricFunction
from leantensor.auditor.numerics.deviation import furthest, is_half
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.backends.provider_rules import lost_providers
from leantensor.backends.registry import is_installed
from leantensor.backends.runner import BackendFunction
from leantensor.entry.given import Given
from leantensor.feeds.sets import Inputs
from leantensor.files.onnx_models import files_of_model
from leantensor.formats.onnx.runtimes import NO_RUNTIME
from leantensor.graph.inferred_types import computed_types
from leantensor.graph.loader import ModelSource
from leantensor.graph.structure import Graph
from leantensor.language.request import File, Request
from leantensor.repairer import storage
from leantensor.repairer.budget import USUAL_BOUND, Budget
from leantensor.repairer.half.search import in_float32, mend_half, to_half
from leantensor.repairer.job import HALF_TYPES, Job
from leantensor.repairer.measures import measure
from leantensor.repairer.outcome import outcome
from leantensor.repairer.proof import Proof
from leantensor.repairer.quantised.search import mend_regions
from leantensor.repairer.report.data import Log, Measures
from leantensor.repairer.report.repair_report import RepairReport
from leantensor.repairer.runtime.search import work_round_faults
from leantensor.repairer.trials import MANY_SETS, Clock, TimedRunner, Trials

_DEEP_SETS = 2
_FIRST_OPSET_WITH_BFLOAT16 = 13
_QUANTISED_MARKS = ("Quantize", "QLinear", "Integer", "NBits", "Bnb4")


def repair(
    model: ModelSource,
    inputs: Inputs | None = None,
    *,
    output: str | os.PathLike[str],
    backend: str | BackendFunction | None = None,
    original: ModelSource | None = None,
    to: str | None = None,
    max_error: float | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    time_limit: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    metric: MetricFunction | None = None,
    gate_on: str | Sequence[str] | None = None,
    deep: int | None = None,
    prefer: str = "size",
    prompts: str | Sequence[str] | None = None,
    text: File | None = None,
    images: File | Sequence[File] | None = None,
    audio: File | Sequence[File] | None = None,
    processor: File | None = None,
    steps: int | None = None,
    max_kl: float | None = None,
) -> RepairReport:
    """Write a mended copy of a model, changed as little as possible, and audit it afresh.

    The best model that was found is written even if it does not pass; `ok` tells which.

    Args:
        model: An ONNX or GGUF file, or an `onnx.ModelProto`. It is never changed.
        inputs: As for `audit`. Of several sets, the last fifth is kept out of the search.
        output: The file to write. External data goes beside it, with ".data" added to its name.
        backend: The runtime on which the result must be right, as for `audit`.
        original: The model that this one was converted or quantised from.
        to: "float16" or "bfloat16", to convert a float32 model.
        max_error: The bound on the worst output's relative L2 error. For half precision it is 0.01
            by default. A quantised model without it has only its breaks mended.
        shapes: Shapes for generated inputs whose size the model leaves open.
        time_limit: In seconds. The search settles for what it has, so that the audit can finish.
        min_agreement, min_cosine, metric, gate_on: Further limits to meet, as for `audit`.
        deep: As for `audit`. From 9 sets of inputs on, it is 2 by default.
        prefer: What to seek in a quantised model within the limits: "size" or "speed".
        prompts, text, images, audio, processor, steps, max_kl: As for `audit`.
    """
    gate = Gate(
        max_error,
        False,
        time_limit,
        min_agreement,
        min_cosine,
        metric,
        gate_on,
        deep=deep,
        max_kl=max_kl,
    )
    request = Request(prompts, text, images, audio, processor, steps)
    given = Given(model, inputs, backend, original, shapes=shapes, request=request)
    job = Job(given, Path(output), to, gate, prefer)
    job.check_destinations({})
    return run_repair(job, lambda *_: None)


def run_repair(job: Job, progress: Progress) -> RepairReport:
    if job.given.is_gguf:
        from leantensor.repairer.gguf.repair import repair_gguf

        return repair_gguf(job, progress)
    clock, log = Clock(job.gate.time_limit), Log()
    graph, given = job.graph, job.given
    source = storage.open_model(given.files.main, graph)
    halves = [] if job.to or _is_quantised(graph) else sorted(_half_types(graph))
    rebuilt = None if halves else job.right(source)
    right = storage.as_graph(rebuilt) if rebuilt else job.original_graph() or graph
    sets = job.sets(right)
    feeds = [x for _, x in sets]
    if given.inputs is None and not given.request:
        log.notes.append("The inputs were generated. Real ones may reach other values: give some.")
    backend = _backend_for(job, graph, log)
    with TimedRunner(backend, clock) as runner, storage.staging(job.output) as staged:
        if halves and given.original_files is None:
            right = in_float32(source, named_dtype(halves[0]))
        seen = len(feeds) - max(len(feeds) // 5, len(feeds) > 1)
        gate = replace(job.gate, gate_on=job.gate.gate_on or job.logits)
        budget = Budget(gate, seen < len(feeds) or bool(job.logits), job.logits)
        trials = Trials(
            graph, right, feeds[:seen], runner, clock, progress, budget, job.prefer == "speed"
        )
        held_out = replace(trials, sets=feeds[seen:], _expected={}) if feeds[seen:] else None
        if rebuilt and _is_quantised(graph):
            job.check_rebuilt(trials.expected(0), feeds[0])
        is_strict = bool(job.to or halves)
        mending = _Mending(job, backend, trials, staged, log, is_half=is_strict)
        model, report = mending.run(source)
        report = (
            mending.audit_on_all() if held_out and not (report.partial or job.logits) else report
        )
        progress("measuring the cost", 0, 1)
        problem = storage.checker_problem(staged)
        size = sum(x.stat().st_size for x in staged.parent.iterdir())
        before = measure(
            graph, _size_of(given.files.main, graph), trials, held_out, is_strict=is_strict
        )
        mended = storage.as_graph(model)
        log.notes += lost_providers(graph, mended)
        unconverted = before if job.to else None
        if given.original is not None and (given.original_files or rebuilt):
            theirs = given.original_files.main if given.original_files else rebuilt
            unconverted = Measures(
                size=_size_of(theirs, right), error=0.0, seconds=trials.seconds(right)
            )
        if not (job.to or log.changes) and (names := _changed_nodes(graph, mended)):
            log.record("converted afresh from float32", *names)
        after = measure(mended, size, trials, held_out, is_strict=is_strict)
        log.trade = [
            replace(x, seconds=x.seconds or after.seconds) if x.is_chosen else x for x in log.trade
        ]
        storage.publish(staged, job.output)
    kept_out = [label for label, _ in sets[seen:]]
    ends = " to ".join(dict.fromkeys(kept_out[:1] + kept_out[-1:])) or None
    return outcome(job, mending.gate, clock, log, report, before, after, unconverted, ends, problem)


class _Mending:
    """First the model's own numbers, then what the runtime gets wrong in the result."""

    def __init__(
        self,
        job: Job,
        backend: str | BackendFunction,
        trials: Trials,
        staged: Path,
        log: Log,
        *,
        is_half: bool,
    ) -> None:
        self._job, self._graph, self._backend = job, trials.model, backend
        self._trials, self._staged, self._log = trials, staged, log
        self.is_half = is_half
        self.gate, self.bound = job.gate, trials.budget.bound
        if self.bound is None and self.is_half and (job.to or job.given.original is not None):
            self.gate, self.bound = replace(job.gate, max_error=USUAL_BOUND), USUAL_BOUND
        if self.gate.deep is None and len(trials.sets) >= MANY_SETS and not job.logits:
            self.gate = replace(self.gate, deep=_DEEP_SETS)

    def run(self, model: ir.Model) -> tuple[ir.Model, AuditReport]:
        job, trials, log = self._job, self._trials, self._log
        bound = USUAL_BOUND if self.bound is None else self.bound
        if job.to:
            _check_convertible(self._graph, job.to)
            model = to_half(model, named_dtype(job.to), bound, trials, log)
        elif job.given.original is not None and not self.is_half:
            model = mend_regions(model, self.bound, trials, log, prefer=job.prefer)
        elif self.is_half:
            is_off = job.given.original is not None and trials.strictly(self._graph).loss > bound
            report = None if is_off else self._audit(model)
            if report and not any(x.kind in ("model", "conversion") for x in report.culprits):
                return work_round_faults(model, report, self._audit, self._backend, trials, log)
            files = job.given.original_files
            original = storage.open_model(files.main, trials.right) if files else None
            model = mend_half(model, original, bound, trials, log, self._mend_wide)
        report = self._audit(model)
        blamed = [x.nodes[0] for x in report.culprits if x.kind == "conversion"]
        if blamed and job.given.original is not None and not trials.clock.has_used(0.7):
            model, before = mend_regions(model, None, trials, log, blamed), model
            report = report if model is before else self._audit(model)
        return work_round_faults(model, report, self._audit, self._backend, trials, log)

    def _mend_wide(self, wide: ir.Model) -> ir.Model:
        """What the wider type alone does not cure was changed by the converter."""
        if self._job.given.original_files is None or self.bound is None:
            return wide
        is_near = self._trials.strictly(storage.as_graph(wide)).loss <= self.bound / 2
        return wide if is_near else mend_regions(wide, None, self._trials, self._log)

    def _audit(self, model: ir.Model) -> AuditReport:
        """On the sets of inputs that the search may see."""
        job, count = self._job, len(self._trials.sets)
        self._trials.progress("writing the model", 0, 1)
        storage.save(model, self._staged)
        given = job.given
        inputs = (
            self._trials.sets[0] if given.inputs is None and not given.request else given.inputs
        )
        written = given.about(
            self._staged, inputs, self._backend, given.model if job.to else given.original
        )
        # The passages of a language model are not the search's sets, so its audit has them all.
        audit = written.audit(self.gate)
        audit.effort = Effort(ranks_losses=not (job.to or job.logits))  # The search has done that.
        self._proof = Proof(audit, None if given.is_generation else count)
        return self._run_proof()

    def audit_on_all(self) -> AuditReport:
        """Of the model that was audited last."""
        self._proof.count = None
        return self._run_proof()

    def _run_proof(self) -> AuditReport:
        trials = self._trials
        trials.backend.rest()
        return run_audit(
            self._proof,
            replace(self.gate, time_limit=trials.clock.left, start=time.monotonic()),
            progress=lambda activity, *counts: trials.progress(f"audit: {activity}", *counts),
        )


def _backend_for(job: Job, graph: Graph, log: Log) -> str | BackendFunction:
    if job.given.backend is not None:
        return job.given.backend
    if job.to == "bfloat16" or "bfloat16" in _half_types(graph):
        log.notes.append(
            "No runtime was tested: ONNX Runtime lacks most bfloat16 kernels on a CPU."
        )
    elif is_installed("onnxruntime"):
        return "onnxruntime"
    else:
        log.notes.append(NO_RUNTIME)
    return "numpy"


def _is_quantised(graph: Graph) -> bool:
    return any(mark in x.op_type for x in graph.nodes for mark in _QUANTISED_MARKS)


def _half_types(graph: Graph) -> set[str]:
    specs = (*graph.inputs, *computed_types(graph).values())
    found = {x.dtype.name for x in specs if x.dtype is not None}
    found.update(x.dtype.name for x in graph.weights.values() if is_half(x))
    return found.intersection(HALF_TYPES)


def _check_convertible(graph: Graph, to: str) -> None:
    opset = graph.opsets.get("", 0)
    if to == "bfloat16" and opset < _FIRST_OPSET_WITH_BFLOAT16:
        raise ValueError(f"to is 'bfloat16', which needs opset 13 or later; the model has {opset}")


def _changed_nodes(old: Graph, new: Graph) -> list[str]:
    """Those that are gone, or that read other tensors or other weights."""
    kept = {(x.name, x.op_type, x.inputs) for x in new.nodes}
    weights = {
        name
        for name, x in old.weights.items()
        if name not in new.weights or furthest(new.weights[name], x).error
    }
    return [
        x.name
        for x in old.nodes
        if (x.name, x.op_type, x.inputs) not in kept or not weights.isdisjoint(x.reads)
    ]


def _size_of(model: Any, graph: Graph) -> int:
    if graph.path and graph.external_data == "none":
        return graph.path.stat().st_size
    if isinstance(model, ir.Model):
        return storage.size_of(model)
    if isinstance(model, ModelProto):
        return int(model.ByteSize())
    return sum(x.stat().st_size for x in files_of_model(Path(model)))
