"""The options of `leantensor repair`. What does the work is imported only when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from leantensor.cli import options
from leantensor.cli.options import FILES, LIMITS, option


def repair(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The ONNX or GGUF file to mend.")],
    output: Annotated[Path, option("F", "The new model.", None, "-o", "--output")],
    original: Annotated[
        str | None, option("MODEL", "The model that this one was made from.")
    ] = None,
    inputs: options.InputFiles = None,
    prompts: options.Prompts = None,
    text: options.Text = None,
    images: options.Images = None,
    audio: options.Audio = None,
    processor: options.Processor = None,
    steps: options.Steps = None,
    to: Annotated[str | None, option("TYPE", "Convert to float16 or bfloat16.")] = None,
    deep: options.Deep = None,
    shape: options.Shapes = None,
    backend: options.BackendSpec = None,
    max_error: Annotated[
        float | None,
        option("E", "The bound on relative L2 error. [default: 0.01 in 16 bits]", LIMITS),
    ] = None,
    max_kl: options.MaxKl = None,
    min_agreement: options.MinAgreement = None,
    min_cosine: options.MinCosine = None,
    gate_on: options.GateOn = None,
    prefer: Annotated[
        str, option("size|speed", "What to seek within those limits.", LIMITS)
    ] = "size",
    time_limit: Annotated[
        float | None, option("S", "Settle for the best found in S seconds.", LIMITS)
    ] = None,
    json: options.JsonFile = None,
    html: Annotated[
        Path | None, option("F", "Write a page that plots size and time against error.", FILES)
    ] = None,
) -> int:
    """Write a mended model, changed as little as possible, and audit it afresh."""
    from leantensor.auditor.gate import Gate
    from leantensor.cli.repair_command import repair_and_show
    from leantensor.entry.given import Given
    from leantensor.language.request import Request
    from leantensor.repairer.job import Job

    limits = min_agreement, min_cosine, None, gate_on or None
    gate, shapes = (
        Gate(max_error, False, time_limit, *limits, deep=deep, max_kl=max_kl),
        options.parse_shapes(shape),
    )
    request = Request(prompts, text, images, audio, processor, steps)
    given = Given(model, inputs or None, backend, original, shapes=shapes, request=request)
    job = Job(given, output, to, gate, prefer)
    return options.NOTHING_FOUND if repair_and_show(job, json, html) else options.FOUND
