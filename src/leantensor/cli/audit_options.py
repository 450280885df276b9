"""The options of `leantensor audit`. What does the work is imported only when it runs."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from leantensor.cli import options
from leantensor.cli.options import FILES, INPUTS, LIMITS, RUNTIME, option

_ORIGINAL = "What this one was made from: an ONNX file, a Hugging Face folder or id, or FILE.py:F."
_MODULE = (
    "Returns a PyTorch module and its arguments: the one that MODEL was exported from, or without "
    "MODEL a port of --original."
)


def audit(
    model: Annotated[
        Path | None,
        typer.Argument(
            metavar="MODEL", help="An .onnx, .gguf, .tflite or .pte file, or an exporter's folder."
        ),
    ] = None,
    original: Annotated[str | None, option("MODEL", _ORIGINAL)] = None,
    inputs: options.InputFiles = None,
    prompts: options.Prompts = None,
    text: options.Text = None,
    images: options.Images = None,
    audio: options.Audio = None,
    processor: options.Processor = None,
    steps: options.Steps = None,
    module: Annotated[str | None, option("FILE.py:FUNCTION", _MODULE, INPUTS)] = None,
    deep: options.Deep = None,
    explore: Annotated[
        int, option("N", "Try up to N more sets, made to be hard for the operators.", INPUTS)
    ] = 0,
    shape: options.Shapes = None,
    seed: Annotated[int, option("N", "The seed of generated inputs.", INPUTS)] = 0,
    backend: options.BackendSpec = None,
    reference: Annotated[
        str, option("SPEC", "The backend whose results count as right.", RUNTIME)
    ] = "exact",
    scheduler: Annotated[
        str | None, option("ADDRESS", "Spread the audit over this Dask cluster.", RUNTIME)
    ] = None,
    max_error: Annotated[
        float | None, option("E", "Fail if an output's relative L2 error is above this.", LIMITS)
    ] = None,
    max_kl: options.MaxKl = None,
    min_agreement: options.MinAgreement = None,
    min_cosine: options.MinCosine = None,
    gate_on: options.GateOn = None,
    expected: Annotated[
        list[Path] | None,
        option("F", "Fail unless the outputs are these. Formats as --inputs.", LIMITS),
    ] = None,
    accept: Annotated[
        Path | None,
        option("REPORT.json", "Pass what this earlier report found, and fail what is new.", LIMITS),
    ] = None,
    strict: Annotated[bool, option(None, "Fail an incomplete audit.", LIMITS, "--strict")] = False,
    time_limit: Annotated[
        float | None, option("S", "Stop after S seconds, with what was found.", LIMITS)
    ] = None,
    json: options.JsonFile = None,
    html: Annotated[Path | None, option("F", "Write a page that works offline.", FILES)] = None,
    junit: Annotated[Path | None, option("F", "Write JUnit XML.", FILES)] = None,
    markdown: Annotated[Path | None, option("F", "Write a summary in Markdown.", FILES)] = None,
    reproducers: Annotated[
        Path | None, option("DIR", "Write a model and a script that show each fault.", FILES)
    ] = None,
) -> int:
    """Name the nodes that a backend, a conversion, an export or a port gets wrong."""
    from leantensor.backends.worker.pool import starting_early

    with (
        starting_early(backend or "onnxruntime")
        if model and model.suffix not in (".gguf", ".pte", ".tflite") and not scheduler
        else nullcontext()
    ):
        from leantensor.auditor.gate import Gate
        from leantensor.cli.audit_command import AuditJob, write_and_show
        from leantensor.language.request import Request

        files, shapes = (inputs or None, expected or None), options.parse_shapes(shape)
        request = Request(prompts, text, images, audio, processor, steps)
        job = AuditJob(
            model, module, original, *files, backend, reference, shapes, seed, request, scheduler
        )
        reports = {"--json": json, "--html": html, "--junit": junit, "--markdown": markdown}
        job.check_destinations(reports, reproducers, accept)
        limits = min_agreement, min_cosine, None, gate_on or None
        gate = Gate(max_error, strict, time_limit, *limits, accept, deep, max_kl, explore)
    report, cut_short = job.run(gate, reports)
    write_and_show(report, reports, reproducers, job.replay)
    if cut_short or report.ok:
        return cut_short or options.NOTHING_FOUND
    return (
        options.TROUBLE if report.verdict == "incomplete" and not report.failures else options.FOUND
    )
