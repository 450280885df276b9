"""`audit`: from a model and its inputs to a report."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from leantensor.auditor.driver import run_audit
from leantensor.auditor.gate import Gate, MetricFunction
from leantensor.auditor.report.audit_report import AuditReport
from leantensor.backends.runner import BackendFunction
from leantensor.entry.given import Given
from leantensor.feeds.sets import Inputs
from leantensor.graph.loader import ModelSource
from leantensor.language.request import File, Request

if TYPE_CHECKING:
    from distributed import Client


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
    prompts: str | Sequence[str] | None = None,
    text: File | None = None,
    images: File | Sequence[File] | None = None,
    audio: File | Sequence[File] | None = None,
    processor: File | None = None,
    steps: int | None = None,
    max_kl: float | None = None,
    explore: int = 0,
    scheduler: "str | Client | None" = None,
) -> AuditReport:
    """Name the nodes of a model that a backend or a conversion gets wrong.

    Every node is run on the reference's inputs and held to what rounding can explain, so a fault
    is blamed on its own node, and on none after it.

    Args:
        model: An ONNX or GGUF file, an `onnx.ModelProto`, or the folder that an exporter wrote.
        inputs: Arrays by name, or an `.npz` or safetensors file; or a list or a folder of those,
            for each node's worst case. By default they are generated.
        backend: `name[:key=value,...]`, or a function from a model's path and its inputs by name
            to its outputs by name. By default "onnxruntime" if installed, else "numpy".
        reference: The backend whose results count as right; "exact" computes in float64.
        original: The model that this one was made from, to find what the conversion changed. It
            may also be the folder or the id of a model for transformers.
        shapes: Shapes for generated inputs whose size the model leaves open.
        seed: The seed of generated inputs, and of `explore`.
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
        prompts: In place of `inputs`. A language model continues each, through its chat template.
        text: A file or a string. A language model is scored at each of its positions.
        images, audio: Files, for the model's processor.
        processor: The folder or id with the tokenizer or processor. By default it is the
            original's, and then the model's own.
        steps: For how many tokens a prompt is continued; 32 by default.
        max_kl: The most that the mean KL(original ‖ model) of a language model may be, in nats.
        explore: Try up to this many more sets, made from the first to be hard for the operators.
        scheduler: The address of a Dask scheduler, or a `Client`, whose workers run the backend.

    Raises:
        KeyboardInterrupt: On Ctrl-C. Once the checks have begun, its `report` is a partial one.
    """
    limits = min_agreement, min_cosine, metric, gate_on, accept, deep, max_kl, explore
    gate = Gate(max_error, strict, time_limit, *limits)
    request = Request(prompts, text, images, audio, processor, steps)
    given = Given(model, inputs, backend, original, reference, shapes, seed, request, scheduler)
    return run_audit(given.audit(gate, expected), gate, expected)
