"""`audit`: from a model and its inputs to a report."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from leantensor.auditor.conversion import Conversion
from leantensor.auditor.deviation import Allowance, measure, tensor_pairs
from leantensor.auditor.findings import Findings
from leantensor.auditor.outputs import compare_outputs
from leantensor.auditor.reference import Reference, Walk
from leantensor.auditor.replay import replay
from leantensor.auditor.report import AuditReport, OutputResult, Verdict
from leantensor.auditor.runner import Runner
from leantensor.files import read_tensors
from leantensor.graph.backends import is_installed, resolve_backend
from leantensor.graph.errors import BackendError
from leantensor.graph.inputs import check_inputs, generate_inputs
from leantensor.graph.loading import ModelSource, load_graph
from leantensor.graph.structure import Graph, Value, describe_value

Inputs = Mapping[str, Any] | str | os.PathLike[str]
# Told what is being done, how many nodes are done, and how many there are.
Progress = Callable[[str, int, int], None]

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
        inputs: Arrays by name, or an `.npz` or safetensors file. By default they are generated.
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
    feeds = _feeds(graph, inputs, shapes, seed)
    runner = Runner(resolve_backend(backend))
    oracle = Reference(Runner(resolve_backend(reference)), [runner])
    total = len(graph.nodes)

    progress("running the untouched model", 0, total)
    got: dict[str, Value] | BackendError
    try:
        got = runner.run(graph, feeds)
    except BackendError as error:
        got = error

    findings, walk = Findings(graph), oracle.walk(graph, feeds)
    for done, (step, outcome) in enumerate(replay(runner, graph, walk), start=1):
        findings.add_replay(step, outcome)
        progress("replaying nodes", done, total)

    progress("comparing outputs", total, total)
    explain = not findings.blames_backend
    outputs = _judge_outputs(oracle, runner, graph, feeds, got, walk, explain)
    if source is not None:
        conversion = Conversion(oracle, graph, source, check_inputs(source, feeds))
        if not conversion.shared:
            raise ValueError("the model and the original have no tensor name in common")
        counter = iter(range(1, total + 1))
        for change in conversion.changes(
            lambda: progress("comparing with the original", next(counter), total)
        ):
            findings.add_change(*change)
        if not isinstance(got, BackendError):
            outputs = [_against_original(x, got, conversion.original) for x in outputs]

    for option, used in runner.backend.ignored.items():
        asked = f"{option}={runner.backend.options[option]}"
        notes.append(f"{asked} was not tested: on this device {runner.backend.name} uses {used}.")
    nodes, culprits = findings.nodes(), findings.culprits()
    skipped = any(node.status == "unchecked" for node in nodes)
    verdict: Verdict = "clean"
    if culprits:
        verdict = "faulty"
    elif any(x.status == "differs" for x in outputs) or (
        isinstance(got, BackendError) and not skipped
    ):
        verdict = "unexplained"
    elif skipped or any(x.status == "unchecked" for x in outputs):
        verdict = "incomplete"
    return AuditReport(
        verdict=verdict,
        culprits=culprits,
        nodes=nodes,
        outputs=outputs,
        model=_label(model),
        original=None if original is None else _label(original),
        backend=runner.backend.spec,
        backend_version=runner.backend.version,
        reference=reference,
        inputs={name: describe_value(value) for name, value in feeds.items()},
        generated_inputs=inputs is None,
        seed=int(seed),
        notes=notes,
    )


def _label(model: ModelSource) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "<ModelProto>"


def _feeds(
    graph: Graph, inputs: Inputs | None, shapes: Mapping[str, Sequence[int]] | None, seed: int
) -> dict[str, Value]:
    if inputs is None:
        return generate_inputs(graph, shapes, seed)
    if shapes:
        raise ValueError("shapes are for generated inputs; they cannot be given with inputs")
    return check_inputs(
        graph, read_tensors(inputs) if isinstance(inputs, str | os.PathLike) else inputs
    )


def _judge_outputs(
    oracle: Reference,
    runner: Runner,
    graph: Graph,
    feeds: Mapping[str, Value],
    got: Mapping[str, Value] | BackendError,
    walk: Walk,
    explain: bool,
) -> list[OutputResult]:
    if isinstance(got, BackendError):
        return [
            OutputResult(name=n, status="unchecked", reason=str(got)) for n in graph.output_names
        ]
    known = {name: value for name, value in got.items() if name in walk.live}
    outcomes = compare_outputs(oracle, runner, graph, feeds, known, walk.live, explain=explain)
    results = []
    for name in got:
        agreement, deviation = outcomes.get(name, ("differs", None))
        if name in walk.doubtful and agreement != "matches":
            reason = f"it depends on {walk.doubtful[name]!r}, which is unchecked"
            results.append(OutputResult(name=name, status="unchecked", reason=reason))
        else:
            assert deviation is not None
            detail = deviation.describe() if agreement == "differs" else None
            results.append(
                OutputResult(name=name, status=agreement, error=deviation.error, reason=detail)
            )
    return results


def _against_original(
    output: OutputResult, got: Mapping[str, Value], original: Walk
) -> OutputResult:
    if output.name not in original.live or output.name in original.doubtful:
        return output
    pairs = tensor_pairs(got[output.name], original.live[output.name])
    error = max((measure(*pair, Allowance()).severity for pair in pairs), default=0.0)
    return replace(output, error_to_original=error)
