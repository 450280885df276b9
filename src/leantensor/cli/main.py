"""The commands and their options. Each imports what it needs, so that `--help` is quick."""

import atexit
import gc
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from leantensor.cli.pipes import ignoring_closed_pipes
from leantensor.cli.terminal import progress_bar, say

NOTHING_FOUND, FOUND, TROUBLE, INTERRUPTED = 0, 1, 2, 130

app = typer.Typer(
    help="Tensor work without the temporaries, and proof that it is right.",
    epilog="Exit status: 0 if nothing was found, 1 if something was, 2 if it could not be done.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_SPEC = "onnxruntime, openvino, numpy or exact, with options as in openvino:precision=f32."
_CHECKPOINT = "Safetensors, NumPy, PyTorch, ONNX, Keras, HDF5 or GGUF; a shard index; or a folder."
_INPUTS = (
    "An .npz, .npy, safetensors, torch.save, ONNX .pb or Polygraphy JSON file, or a folder of "
    "them. Repeatable. [default: generated]"
)
InputFiles = Annotated[list[Path] | None, typer.Option(metavar="F", help=_INPUTS)]
JsonFile = Annotated[Path | None, typer.Option("--json", metavar="F", help="Write it all as JSON.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        from leantensor.cli.version import show_version

        show_version()
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, help="List backends and devices found."),
    ] = False,
) -> None:
    pass


@app.command()
def audit(
    model: Annotated[
        Path | None,
        typer.Argument(metavar="MODEL", help="The ONNX file to audit. A port has none."),
    ] = None,
    inputs: InputFiles = None,
    backend: Annotated[
        str | None, typer.Option(metavar="SPEC", help=f"{_SPEC} [default: onnxruntime]")
    ] = None,
    reference: Annotated[
        str, typer.Option(metavar="SPEC", help="The backend whose results count as right.")
    ] = "exact",
    original: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="What this one was made from: an ONNX file or FILE.py:FUNCTION."
        ),
    ] = None,
    module: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:FUNCTION",
            help="Returns a PyTorch module and its arguments: the one that MODEL was exported "
            "from, or without MODEL a port of --original.",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=2x128", help="The shape of a generated input. Repeatable."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of generated inputs.")] = 0,
    json: JsonFile = None,
    html: Annotated[
        Path | None, typer.Option(metavar="F", help="Write a page that works offline.")
    ] = None,
    reproducers: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write a model and a script that show each fault."),
    ] = None,
    expected: Annotated[
        list[Path] | None,
        typer.Option(metavar="F", help="Fail unless the outputs are these. Formats as --inputs."),
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(metavar="E", help="Fail if an output's relative L2 error is above this."),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail an incomplete audit.")] = False,
    time_limit: Annotated[
        float | None, typer.Option(metavar="S", help="Stop after S seconds, with what was found.")
    ] = None,
) -> int:
    """Name the nodes that a backend, a conversion, an export or a port gets wrong."""
    from leantensor.backends.worker.pool import starting_early

    with starting_early(backend or "onnxruntime") if model else nullcontext():
        from leantensor.auditor.gate import Gate
        from leantensor.cli.audit_command import AuditJob, write_and_show

        shapes = dict(map(_parse_shape, shape or ()))
        files = inputs or None, expected or None
        job = AuditJob(model, module, original, *files, backend, reference, shapes, seed)
        job.check_destinations({"--json": json, "--html": html}, reproducers)
        gate = Gate(max_error, strict, time_limit)
    report, was_interrupted = job.run(gate)
    write_and_show(report, json, html, reproducers)
    if was_interrupted or report.ok:
        return INTERRUPTED if was_interrupted else NOTHING_FOUND
    return TROUBLE if report.verdict == "incomplete" and not report.failures else FOUND


@app.command()
def repair(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The ONNX file to mend.")],
    output: Annotated[Path, typer.Option("-o", "--output", metavar="F", help="The new model.")],
    inputs: InputFiles = None,
    backend: Annotated[
        str | None, typer.Option(metavar="SPEC", help=f"{_SPEC} [default: onnxruntime]")
    ] = None,
    original: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="The model that this one was made from.")
    ] = None,
    to: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Convert to float16 or bfloat16.")
    ] = None,
    max_error: Annotated[
        float | None,
        typer.Option(
            metavar="E", help="The bound on relative L2 error. [default: 0.01 in 16 bits]"
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=2x128", help="The shape of a generated input. Repeatable."),
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(metavar="S", help="Settle for the best found in S seconds.")
    ] = None,
    json: JsonFile = None,
    html: Annotated[
        Path | None, typer.Option(metavar="F", help="Write a page that plots size against error.")
    ] = None,
) -> int:
    """Write a mended model, changed as little as possible, and audit it afresh."""
    from leantensor.cli.repair_command import repair_and_show
    from leantensor.repairer.api import Job

    shapes = dict(map(_parse_shape, shape or ()))
    job = Job(model, inputs or None, output, backend, original, to, max_error, shapes, time_limit)
    return NOTHING_FOUND if repair_and_show(job, json, html) else FOUND


@app.command()
def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The ONNX file to run.")],
    inputs: InputFiles = None,
    backend: Annotated[str, typer.Option(metavar="SPEC", help=_SPEC)] = "numpy",
    output: Annotated[
        Path | None, typer.Option(metavar="F", help="Write the outputs: safetensors, or .npz.")
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="F", help="Stream every tensor to a safetensors file.")
    ] = None,
    keep: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Dump only these names. [default: *]")
    ] = None,
) -> int:
    """Run a model once, and save its outputs or all of its tensors."""
    from leantensor.cli.run_command import run_model

    run_model(model, inputs or (), backend, output, dump, keep)
    return NOTHING_FOUND


@app.command()
def diff(
    a: Annotated[Path, typer.Argument(metavar="A", help=_CHECKPOINT)],
    b: Annotated[Path, typer.Argument(metavar="B", help="The same; errors are relative to it.")],
    rtol: Annotated[
        float | None, typer.Option(metavar="R", help="Relative tolerance. [default: by dtype]")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(metavar="T", help="Absolute tolerance; goes with --rtol.")
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Only these names. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Not these names. Repeatable.")
    ] = None,
    strip_prefix: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Drop this from the start of names. Repeatable."),
    ] = None,
    json: JsonFile = None,
) -> int:
    """Compare two checkpoints or dumps, tensor by tensor."""
    from leantensor.cli.diff_view import show_diff
    from leantensor.comparison.checkpoints.names import Selection
    from leantensor.comparison.checkpoints.pairs import diff_checkpoints
    from leantensor.files.destinations import check_destinations, to_strict_json, write_text

    def check_sources(of_a: Iterable[Path], of_b: Iterable[Path]) -> None:
        check_destinations({"--json": json}, {"A": lambda: of_a, "B": lambda: of_b})

    check_sources([a], [b])
    selection = Selection(include or (), exclude or (), strip_prefix or ())
    with progress_bar() as progress:
        report = diff_checkpoints(a, b, selection, rtol, atol, progress, check_sources)
    try:
        if json:
            write_text(json, to_strict_json(report.to_dict()))
    finally:
        show_diff(report)
    return {"same": NOTHING_FOUND, "different": FOUND, "incomplete": TROUBLE}[report.verdict]


@app.command()
def demo() -> int:
    """Build a small model and a copy with one fault; audit the copy, and repair it."""
    from leantensor.cli.demo_model import build_encoder

    folder = Path(tempfile.mkdtemp(prefix="leantensor-demo-"))  # kept, so the command can be rerun
    original, converted = folder / "original.onnx", folder / "converted.onnx"
    original.write_bytes(build_encoder(faulty=False).SerializeToString())
    converted.write_bytes(build_encoder(faulty=True).SerializeToString())
    status = audit(converted, original=str(original))
    say()
    say("That was a small transformer, and a copy in which one Softmax has the wrong axis:")
    command = ["leantensor", "audit", str(converted), "--original", str(original)]
    say(("  " + shlex.join(command), "bold"))
    if status != FOUND:
        return status
    mended = folder / "mended.onnx"
    command[1:2] = ["repair"]
    say()
    say("This mends the copy, and audits the result:")
    say(("  " + shlex.join([*command, "-o", str(mended)]), "bold"))
    say()
    return repair(converted, mended, original=original)


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not (name and re.fullmatch(r"(\d+([xX,]\d+)*)?", sizes)):
        raise ValueError(f"--shape is {text!r}; it must look like input_ids=2x128")
    return name, tuple(map(int, re.findall(r"\d+", sizes)))


def run_command(arguments: list[str] | None = None) -> int:
    """The exit status. Trouble of any kind is one line, never a traceback."""
    with ignoring_closed_pipes():
        return _run_explaining(arguments)


def _run_explaining(arguments: list[str] | None) -> int:
    try:
        return int(app(arguments, prog_name="leantensor", standalone_mode=False) or 0)
    except (typer.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except Exception as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            print(error.format_message(), file=sys.stderr)  # type: ignore[attr-defined]
        else:
            say(("error: ", "bold red"), _explain(error), error=True)
        return TROUBLE


def _explain(error: Exception) -> str:
    if hasattr(error, "format_message"):  # a usage error
        return str(error.format_message())
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    message = " ".join(str(error).split())
    expected = ValueError | TypeError | OSError | ImportError | RuntimeError
    return message if isinstance(error, expected) else f"{type(error).__name__}: {message}"


def main() -> None:
    # By default idle BLAS threads spin for milliseconds, on cores that a runtime's worker needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    if sys.argv[1:2] == ["audit"]:
        from leantensor.arrays.heap import keep_freed_memory

        keep_freed_memory()
    status = run_command()
    limit = sys.modules.get("leantensor.auditor.time_limit")
    if limit and limit.is_work_left_running():  # Python would abort if it ended that thread in C++.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # or Python would search every module for garbage as it ends
    sys.exit(status)
