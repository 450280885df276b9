"""`audit`: from a model and its inputs to a report."""

import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from leantensor.auditor.checks.backend import check_backend
from leantensor.auditor.checks.conversion.check import check_conversion
from leantensor.auditor.checks.conversion.pairing import pair_inputs
from leantensor.auditor.checks.levels import check_levels
from leantensor.auditor.findings import Checked, Compared, Fault, Finding, Progress, Remark, Stopped
from leantensor.auditor.gate import NO_GATE, Gate, compare_saved
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.report.data import NodeResult, OutputResult
from leantensor.auditor.time_limit import end_if_abandoned, finishes_by
from leantensor.auditor.verdict import collect, decide
from leantensor.backends.registry import is_installed
from leantensor.backends.runner import BackendFunction, Runner
from leantensor.feeds.expected import saved_outputs
from leantensor.feeds.sets import Inputs
from leantensor.formats.onnx.inputs import feeds_for, input_sets
from leantensor.formats.onnx.reference import Reference
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.loader import ModelSource, load_graph
from leantensor.graph.structure import Graph
from leantensor.program.values import Values, copy_value, describe_value

NO_RUNTIME = (
    "No runtime was tested, only the built-in numpy backend. To test one: pip install onnxruntime"
)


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

    Raises:
        KeyboardInterrupt: On Ctrl-C. Once the checks have begun, its `report` is a partial one.
    """
    gate = Gate(max_error, strict, time_limit)
    return run_audit(
        model, inputs, backend, reference, original, shapes, seed, lambda *_: None, expected, gate
    )


def run_audit(
    model: ModelSource,
    inputs: Inputs | None,
    backend: str | BackendFunction | None,
    reference: str,
    original: ModelSource | None,
    shapes: Mapping[str, Sequence[int]] | None,
    seed: int,
    progress: Progress,
    expected: Inputs | None = None,
    gate: Gate = NO_GATE,
) -> AuditReport:
    deadline = None if gate.time_limit is None else time.monotonic() + gate.time_limit
    findings: list[Finding] = []
    own_faults: list[Fault] = []
    if backend is None:
        backend = "onnxruntime" if is_installed("onnxruntime") else "numpy"
        findings += [Remark(NO_RUNTIME)] * (backend == "numpy")
    with ExitStack() as stack:
        runner, oracle = (stack.enter_context(Runner(x)) for x in (backend, reference))
        if oracle.kernels == runner.kernels and oracle.name != "exact":
            text = f"{reference} computes each node as the backend does, so exact is the reference."
            findings.append(Remark(text, "incomplete" if oracle.spec == runner.spec else "clean"))
            oracle = stack.enter_context(Runner(reference := "exact"))
        graph = load_graph(model)
        source = None if original is None else load_graph(original)
        sets = input_sets(graph, source, inputs, shapes, seed)
        described = {name: describe_value(value) for name, value in sets[0][1]().items()}
        saved = (
            [dict] * len(sets) if expected is None else saved_outputs(graph, expected, len(sets))
        )
        # Outputs that a set has not yet been held to. Loading them all also checks them.
        waiting = [list(load()) for load in saved]
        judge, version = Reference(oracle, runner), runner.version
        runners = stack.pop_all()

    def check_all() -> None:
        with runners:  # on the thread that uses them, which may outlast the time limit
            for at, (label, load) in enumerate(sets):
                progress("replaying nodes", 0, len(graph.nodes))
                # Copied, since the report keeps some of them as evidence.
                feeds = {name: copy_value(x) for name, x in load().items()}
                subject = OnnxSubject(graph, feeds_for(graph, feeds), judge, runner)
                found = _check(subject, source, feeds, saved[at], waiting[at], own_faults, progress)
                collect((_labelled(x, label) for x in found), findings)
                culprits = (x.culprit for x in findings if isinstance(x, Fault))
                if levels := {x.optimization_level for x in culprits if x.optimization_level}:
                    findings.extend(check_levels(subject, levels, progress))

    def cancel() -> None:
        runner.cancel()
        oracle.cancel()

    def report(stop: str | None) -> AuditReport:
        found = [*findings, *map(Remark, runner.notes())]
        found += [Compared(name, math.nan) for names in waiting for name in names]
        found += _unfinished(graph, found, own_faults, stop) if stop else ()
        return decide(
            found,
            graph.nodes,
            gate=gate,
            original_graph=source.nodes if source else (),
            model=label_of(model),
            original=None if original is None else label_of(original),
            backend=runner.spec,
            backend_version=version,
            reference=reference,
            inputs=described,
            generated_inputs=inputs is None,
            seed=int(seed),
            input_sets=[label for label, _ in sets],
        )

    try:
        has_finished = finishes_by(deadline, check_all, cancel)
    except KeyboardInterrupt as interrupt:
        interrupt.report = report("it was interrupted")  # type: ignore[attr-defined]
        raise
    return report(None if has_finished else f"its {gate.time_limit:g} s ran out")


def _check(
    subject: OnnxSubject,
    source: Graph | None,
    feeds: Values,
    saved: Callable[[], Values],
    waiting: list[str],
    own_faults: list[Fault],
    progress: Progress,
) -> Iterator[Finding]:
    names = pair_inputs(subject.graph, source) if source else {}
    theirs = {names[name]: x for name, x in feeds.items() if name in names}
    original = source and replace(subject, graph=source, feeds=feeds_for(source, theirs))
    found = check_backend(subject, progress)
    # Only the comparison can tell whether the model's own faults came with the conversion.
    got = yield from (_setting_aside(found, own_faults) if original else found)
    for compared in compare_saved(got or {}, saved()):
        yield compared
        waiting.remove(compared.name)
    if original:
        yield from check_conversion(subject, original, names, got, own_faults, progress)
        own_faults.clear()


def _labelled(finding: Finding, input_set: str) -> Finding:
    end_if_abandoned()  # or a worker that was cancelled could pass for one that crashed
    return replace(finding, input_set=input_set) if isinstance(finding, Fault) else finding


def _unfinished(
    graph: Graph, found: Sequence[Finding], set_aside: Sequence[Fault], why: str
) -> list[Finding]:
    """What the checks had not reached, or not yet reported, when they were stopped."""
    checked = {x.result.name for x in found if isinstance(x, Checked)}
    described = {x.name for x in found if isinstance(x, OutputResult)}
    blamed = {x.culprit.nodes[0] for x in found if isinstance(x, Fault)}
    missed: dict[str, Any] = {"status": "unchecked", "reason": "the audit stopped before it"}
    nodes = (x for x in graph.nodes if x.name not in checked)
    return [
        Stopped(why),
        *(x for x in set_aside if x.culprit.nodes[0] not in blamed),
        *(Checked(NodeResult(name=x.name, op_type=x.op_type, **missed)) for x in nodes),
        *(OutputResult(name=x, **missed) for x in graph.output_names if x not in described),
    ]


def _setting_aside(
    findings: Generator[Finding, None, Values | None], model_faults: list[Fault]
) -> Generator[Finding, None, Values | None]:
    while True:
        try:
            finding = next(findings)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        if isinstance(finding, Fault) and finding.culprit.kind == "model":
            model_faults.append(finding)
        else:
            yield finding


def label_of(model: ModelSource) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "<ModelProto>"
