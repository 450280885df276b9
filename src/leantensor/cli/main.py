"""The commands and their options. Each imports what it needs, so that `--help` is quick."""

import atexit
import gc
import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from leantensor.cli.audit_options import audit
from leantensor.cli.options import (
    FOUND,
    INTERRUPTED,
    NOTHING_FOUND,
    SPEC,
    TROUBLE,
    GroupedCommand,
    InputFiles,
    JsonFile,
)
from leantensor.cli.pipes import ignoring_closed_pipes
from leantensor.cli.repair_options import repair
from leantensor.cli.terminal import progress_bar, say

app = typer.Typer(
    help="Tensor work without the temporaries, and proof that it is right.",
    epilog="Exit status: 0 if nothing was found, 1 if something was, 2 if it could not be done.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_CHECKPOINT = "Safetensors, NumPy, PyTorch, ONNX, Keras, HDF5 or GGUF; a shard index; or a folder."
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # Imports make many, and none is garbage.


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


app.command(cls=GroupedCommand)(audit)
app.command(cls=GroupedCommand)(repair)


@app.command()
def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="The ONNX file to run.")],
    inputs: InputFiles = None,
    backend: Annotated[str, typer.Option(metavar="SPEC", help=SPEC)] = "numpy",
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
    from leantensor.backends.shell import command_line
    from leantensor.cli.demo_model import build_encoder

    folder = Path(tempfile.mkdtemp(prefix="leantensor-demo-"))  # kept, so the command can be rerun
    original, converted = folder / "original.onnx", folder / "converted.onnx"
    original.write_bytes(build_encoder(faulty=False).SerializeToString())
    converted.write_bytes(build_encoder(faulty=True).SerializeToString())
    status = audit(converted, original=str(original))
    say()
    say("That was a small transformer, and a copy in which one Softmax has the wrong axis:")
    command = ["leantensor", "audit", str(converted), "--original", str(original)]
    say(("  " + command_line(command), "bold"))
    if status != FOUND:
        return status
    mended = folder / "mended.onnx"
    command[1:2] = ["repair"]
    say()
    say("This mends the copy, and audits the result:")
    say(("  " + command_line([*command, "-o", str(mended)]), "bold"))
    say()
    return repair(converted, mended, original=str(original))


@app.command()
def warm() -> int:
    """Compile the common kernels now, for an image or a home that will be read-only."""
    from leantensor.cli.warm_command import warm_cache

    warm_cache()
    return NOTHING_FOUND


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
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status = run_command()
    limit = sys.modules.get("leantensor.auditor.time_limit")
    if limit and limit.is_work_left_running():  # Python would abort if it ended that thread in C++.
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # or Python would search every module for garbage as it ends
    sys.exit(status)
