"""`audit`: from a model and its inputs to a report."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from leantensor.auditor.backend_check import Progress, check_backend
from leantensor.auditor.conversion.check import ConversionCheck
from leantensor.auditor.conversion.feeding import feeds_for, with_wider_inputs
from leantensor.auditor.findings import Findings
from leantensor.auditor.impact import backend_impacts
from leantensor.auditor.inputs import Inputs, batches
from leantensor.auditor.reference import Reference
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.report.data import NodeResult, OutputResult, Verdict
from leantensor.backends import is_installed
from leantensor.backends.runner import Runner
from leantensor.graph.loading import ModelSource, load_graph
from leantensor.graph.structure import describe_value

_WORSE = ("matches", "rounding", "unchecked", "differs")
_MOST_NARROWED_SUSPECTS = 6  # each costs the backend one more compilation
NO_RUNTIME = (
    "No runtime was tested, only the built-in numpy backend. To test one: pip install onnxruntime"
)


def audit(
    model: ModelSource,
    inputs: Inputs | None = None,
    *,
    backend: str | None = None,
    reference: str = "exact",
    original: ModelSource | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    seed: int = 0,
) -> AuditReport:
    """Name the nodes of an ONNX model that a backend or a conversion gets wrong.

    Every node is run on the reference's inputs and held to what rounding can explain, so a fault
    is blamed on its own node, and on none after it.

    Args:
        model: An ONNX file or `onnx.ModelProto`.
        inputs: Arrays by name, or an `.npz` or safetensors file; or a list or a folder of those,
            for each node's worst case. By default they are generated.
        backend: `name[:key=value,...]`. By default "onnxruntime" if installed, else "numpy".
        reference: The backend whose results count as right; "exact" computes in float64.
        original: The model that this one was made from, to find what the conversion changed.
        shapes: Shapes for generated inputs whose size the model leaves open.
        seed: The seed of generated inputs.
    """
    return run_audit(model, inputs, backend, reference, original, shapes, seed, lambda *_: None)


def run_audit(
    model: ModelSource,
    inputs: Inputs | None,
    backend: str | None,
    reference: str,
    original: ModelSource | None,
    shapes: Mapping[str, Sequence[int]] | None,
    seed: int,
    progress: Progress,
) -> AuditReport:
    notes = []
    if backend is None:
        backend = "onnxruntime" if is_installed("onnxruntime") else "numpy"
        notes += [NO_RUNTIME] if backend == "numpy" else []
    graph = load_graph(model)
    source = None if original is None else load_graph(original)
    accepting = graph if source is None or inputs is None else with_wider_inputs(graph, source)
    sets = batches(accepting, inputs, shapes, seed)
    described = {name: describe_value(value) for name, value in sets[0][1]().items()}
    results: list[OutputResult] = []
    unexplained = False
    with ExitStack() as stack:
        runner, exact = (stack.enter_context(Runner(x)) for x in (backend, reference))
        oracle = Reference(exact, [runner])
        findings = Findings(graph, runner.spec)
        conversion = None if source is None else ConversionCheck(oracle, graph, source, findings)
        for findings.batch, (_, load) in enumerate(sets):
            feeds = load()
            checked = check_backend(
                oracle, runner, graph, feeds_for(graph, feeds), findings, progress
            )
            unexplained |= checked.unexplained
            results += conversion.check(feeds, checked, progress) if conversion else checked.outputs
        for finding in findings.merged():
            if finding.culprit.kind == "precision":
                progress("measuring impact", 0, 1)
                feeds = feeds_for(graph, sets[finding.batch][1]())
                leading = finding.culprit.nodes[:_MOST_NARROWED_SUSPECTS]
                findings.add_impacts("op", backend_impacts(oracle, runner, graph, feeds, leading))
        found = findings.merged()
        notes += runner.notes()

    notes += conversion.notes() if conversion else []
    if found and unexplained:
        notes.append("The culprits do not account for all that is wrong with the outputs.")
    culprits = [x.culprit for x in found]
    if len(sets) > 1:
        culprits = [
            replace(x.culprit, message=f"{x.culprit.message} (on {sets[x.batch][0]})")
            for x in found
        ]
    nodes, outputs = findings.nodes(), _worst_outputs(results)
    mostly_unmatched = conversion is not None and not conversion.is_mostly_matched
    verdict: Verdict = "incomplete" if mostly_unmatched else _without_findings(nodes, outputs)
    if found or unexplained:
        verdict = "faulty" if found else "unexplained"
    return AuditReport(
        verdict=verdict,
        culprits=culprits,
        nodes=nodes,
        outputs=outputs,
        model=_label(model),
        original=None if original is None else _label(original),
        backend=runner.spec,
        backend_version=runner.version,
        reference=reference,
        inputs=described,
        generated_inputs=inputs is None,
        seed=int(seed),
        notes=notes,
        input_sets=[label for label, _ in sets],
        _evidence=[x.evidence for x in found],
        conversion=conversion.result() if conversion else None,
    )


def _label(model: ModelSource) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "<ModelProto>"


def _worst_outputs(results: list[OutputResult]) -> list[OutputResult]:
    ranked = sorted(
        results, key=lambda x: (_WORSE.index(x.status), x.error_to_original or 0, x.error or 0)
    )
    worst = {output.name: output for output in ranked}
    return [worst[name] for name in dict.fromkeys(output.name for output in results)]


def _without_findings(nodes: list[NodeResult], outputs: list[OutputResult]) -> Verdict:
    statuses = {node.status for node in nodes} | {output.status for output in outputs}
    return "incomplete" if "unchecked" in statuses else "clean"
