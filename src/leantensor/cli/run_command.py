"""The `run` command: run a model once, and write its outputs or all of its tensors."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from leantensor.backends.resolution import resolve_backend
from leantensor.cli.terminal import say
from leantensor.feeds.files import find_input_sets
from leantensor.files.destinations import check_destinations
from leantensor.files.dump_format import writing_dump
from leantensor.files.input_paths import files_of_inputs
from leantensor.files.numpy_writer import write_npz
from leantensor.files.onnx_models import files_of_model
from leantensor.graph.dump_file import FileRecorder
from leantensor.graph.generated_inputs import generate_inputs
from leantensor.graph.loader import load_graph
from leantensor.graph.recorder import matches
from leantensor.graph.structure import Graph
from leantensor.inference.requests import Server
from leantensor.program.errors import did_you_mean, list_names
from leantensor.program.plain_text import Piece, count_of, shorten
from leantensor.program.values import Value, describe_value

_MOST_OUTPUTS, _MOST_NOTES = 12, 3
_NAME_WIDTH = 60


def run_model(
    model: Path,
    inputs: Sequence[Path],
    backend: str,
    output: Path | None,
    dump: Path | None,
    keep: str | None,
) -> None:
    if keep is not None and dump is None:
        raise ValueError(f"--keep is {keep!r}, but it only narrows a dump; add --dump F")
    if output and output.suffix.lower() == ".npy":
        raise ValueError(f"--output is {str(output)!r}; it must be a .safetensors or .npz file")
    if dump and dump.suffix.lower() in (".npy", ".npz"):
        raise ValueError(f"--dump is {str(dump)!r}, but a dump is a .safetensors file")
    check_destinations(
        {"--output": output, "--dump": dump},
        {"MODEL": lambda: files_of_model(model), "--inputs": lambda: files_of_inputs(inputs)},
    )
    runner = Server(backend=resolve_backend(backend), graph=load_graph(model))
    feeds, notes = _read_inputs(inputs, runner.graph)
    lines: list[Sequence[Piece]] = list(map(_note, notes))
    # Nothing is printed until the files are written, so that a failure to print loses none.
    if dump:
        results = _run_dumping(runner, feeds, dump, "*" if keep is None else keep, lines)
    else:
        results = runner.run(feeds, None, None)
    for name, value in list(results.items())[:_MOST_OUTPUTS]:
        lines.append([(f"{shorten(name, _NAME_WIDTH)}: ", "bold"), describe_value(value)])
    if len(results) > _MOST_OUTPUTS:
        lines.append([f"and {count_of(len(results) - _MOST_OUTPUTS, 'more output')}"])
    if output:
        lines += _write_outputs(output, results, runner.backend.spec)
    for line in lines:
        say(*line)


def _read_inputs(paths: Sequence[Path], graph: Graph) -> tuple[dict[str, Value], list[str]]:
    """The feeds, and what the user should know about them."""
    if not paths:
        generated = generate_inputs(graph, None, 0)
        return generated, ["the inputs are generated; give your own with --inputs F"]
    first, *others = find_input_sets(graph, paths)
    feeds, left_out = first.load()
    notes = []
    if others:
        notes.append(f"of {len(others) + 1:,} sets of inputs, only the first is run: {first.label}")
    if left_out:
        notes.append(f"computed afresh, and not taken from the inputs: {list_names(left_out)}")
    return feeds, notes


def _run_dumping(
    runner: Server,
    feeds: Mapping[str, Value],
    path: Path,
    pattern: str,
    lines: list[Sequence[Piece]],
) -> dict[str, Value]:
    graph = runner.graph
    names = [*feeds, *graph.weights, *(name for node in graph.nodes for name in node.writes)]
    expected = [name for name in names if matches(name, [pattern])]
    with writing_dump(path, runner.backend.spec, expected) as writer:
        recorder = FileRecorder(writer, pattern)
        results = runner.run(feeds, None, recorder)
        if not (writer.kinds or writer.notes):
            hint = "" if expected else did_you_mean(pattern, names)
            raise ValueError(f"--keep {pattern!r} matches no tensor of this run{hint}")
    count = count_of(len(writer.kinds), "tensor")
    lines.append([f"dumped {count} ({_size(writer.file.size)}) to {_as_safetensors(path)}"])
    lines += _storage_notes(writer.notes)
    if runner.backend.records_itself:
        lines.append([f"peak of live tensors: {_size(recorder.peak_bytes)}, without the weights"])
    else:
        lines.append(_note("a dump switches fusions off, which can change the results"))
    return results


def _write_outputs(path: Path, results: Mapping[str, Value], backend: str) -> list[Sequence[Piece]]:
    wrote = f"wrote {count_of(len(results), 'output')} to"
    if path.suffix.lower() == ".npz":
        write_npz(path, results)
        return [[f"{wrote} {path}"]]
    with writing_dump(path, backend, results) as writer:
        for name, value in results.items():
            writer.add(name, "output", value)
    return [*_storage_notes(writer.notes), [f"{wrote} {_as_safetensors(path)}"]]


def _as_safetensors(path: Path) -> str:
    return str(path) if path.suffix.lower() == ".safetensors" else f"{path}, as safetensors"


def _storage_notes(notes: Mapping[str, str]) -> list[Sequence[Piece]]:
    texts = [f"{shorten(name, _NAME_WIDTH)}: {note}" for name, note in notes.items()][:_MOST_NOTES]
    if len(notes) > _MOST_NOTES:
        texts.append(f"the file's metadata has {len(notes) - _MOST_NOTES:,} more notes")
    return list(map(_note, texts))


def _note(text: str) -> Sequence[Piece]:
    return ("note: ", "yellow"), text


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return count_of(count, "byte")
