"""`audit`: from a model and its inputs to a report."""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from leantensor.auditor.checks.backend import check_backend
from leantensor.auditor.checks.conversion.check import check_conversion
from leantensor.auditor.checks.conversion.pairing import feeds_for, pair_inputs, with_wider_inputs
from leantensor.auditor.findings import Fault, Finding, Progress, Remark
from leantensor.auditor.inputs import Inputs, batches
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.auditor.subjects.interface import Values
from leantensor.auditor.subjects.onnx_model import OnnxSubject
from leantensor.auditor.subjects.reference import Reference
from leantensor.auditor.verdict import collect, decide
from leantensor.backends.resolving import is_installed
from leantensor.backends.runner import BackendFunction, Runner
from leantensor.graph.loading import ModelSource, load_graph
from leantensor.graph.structure import Graph, describe_value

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
    """
    return run_audit(model, inputs, backend, reference, original, shapes, seed, lambda *_: None)


def run_audit(
    model: ModelSource,
    inputs: Inputs | None,
    backend: str | BackendFunction | None,
    reference: str,
    original: ModelSource | None,
    shapes: Mapping[str, Sequence[int]] | None,
    seed: int,
    progress: Progress,
) -> AuditReport:
    findings: list[Finding] = []
    if backend is None:
        backend = "onnxruntime" if is_installed("onnxruntime") else "numpy"
        findings += [Remark(NO_RUNTIME)] * (backend == "numpy")
    with ExitStack() as stack:
        # A runtime's worker starts while the model loads.
        runner, oracle = (stack.enter_context(Runner(x)) for x in (backend, reference))
        if oracle.kernels == runner.kernels and oracle.name != "exact":
            text = f"{reference} computes each node as the backend does, so exact is the reference."
            findings.append(Remark(text, "incomplete" if oracle.spec == runner.spec else "clean"))
            oracle = stack.enter_context(Runner(reference := "exact"))
        graph = load_graph(model)
        source = None if original is None else load_graph(original)
        accepting = graph if source is None or inputs is None else with_wider_inputs(graph, source)
        sets = batches(accepting, inputs, shapes, seed)
        described = {name: describe_value(value) for name, value in sets[0][1]().items()}
        judge = Reference(oracle, runner)
        for label, load in sets:
            feeds = load()
            subject = OnnxSubject(graph, feeds_for(graph, feeds), judge, runner)
            found = _check(subject, source, feeds, progress)
            labelled = (replace(x, input_set=label) if isinstance(x, Fault) else x for x in found)
            collect(labelled, findings)
        findings += map(Remark, runner.notes())
    return decide(
        findings,
        graph.nodes,
        model=_label(model),
        original=None if original is None else _label(original),
        backend=runner.spec,
        backend_version=runner.version,
        reference=reference,
        inputs=described,
        generated_inputs=inputs is None,
        seed=int(seed),
        input_sets=[label for label, _ in sets],
    )


def _check(
    subject: OnnxSubject, source: Graph | None, feeds: Values, progress: Progress
) -> Iterator[Finding]:
    if source is None:
        yield from check_backend(subject, progress)
        return
    names = pair_inputs(subject.graph, source)
    theirs = feeds_for(source, {names[name]: x for name, x in feeds.items() if name in names})
    original = OnnxSubject(source, theirs, subject.reference, subject.runner)
    # Only the comparison can tell whether the model's own faults came with the conversion.
    own_faults: list[Fault] = []
    got = yield from _setting_aside(check_backend(subject, progress), own_faults)
    yield from check_conversion(subject, original, names, got, own_faults, progress)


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


def _label(model: ModelSource) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "<ModelProto>"
