"""The `run` command: run a model once, and write its outputs or all of its tensors."""

from collections.abc import Mapping
from pathlib import Path

from leantensor.backends import resolve_backend
from leantensor.cli.terminal import count_of, say, shorten
from leantensor.files import read_tensors
from leantensor.files.dump_format import writing_dump
from leantensor.files.numpy_writing import write_npz
from leantensor.files.writing import check_writable
from leantensor.graph.dump_file import FileRecorder
from leantensor.graph.errors import did_you_mean
from leantensor.graph.inputs import generate_inputs
from leantensor.graph.loading import load_graph
from leantensor.graph.recording import matches
from leantensor.graph.structure import Graph, Value, describe_value
from leantensor.inference.running import Runner

_MOST_OUTPUTS, _MOST_NOTES = 12, 3
_NAME_WIDTH = 60


def run_model(
    model: Path,
    inputs: Path | None,
    backend: str,
    output: Path | None,
    dump: Path | None,
    keep: str | None,
) -> None:
    if keep is not None and dump is None:
        raise ValueError(f"--keep is {keep!r}, but it only narrows a dump; add --dump F")
    if output and output.suffix == ".npy":
        raise ValueError(f"--output is {str(output)!r}; it must be a .safetensors or .npz file")
    _check_targets({"MODEL": model, "--inputs": inputs}, {"--output": output, "--dump": dump})
    runner = Runner(backend=resolve_backend(backend), graph=load_graph(model))
    feeds = _read_inputs(inputs, runner.graph) if inputs else generate_inputs(runner.graph, None, 0)
    if not inputs:
        say(("note: ", "yellow"), "the inputs are generated; give your own with --inputs F")

    if dump:
        results = _run_dumping(runner, feeds, dump, "*" if keep is None else keep)
    else:
        results = runner.run(feeds, None, None)
    for name, value in list(results.items())[:_MOST_OUTPUTS]:
        say((f"{shorten(name, _NAME_WIDTH)}: ", "bold"), describe_value(value))
    if len(results) > _MOST_OUTPUTS:
        say(f"and {count_of(len(results) - _MOST_OUTPUTS, 'more output')}")
    if output:
        _write_outputs(output, results, runner.backend.spec)


def _check_targets(read: dict[str, Path | None], written: dict[str, Path | None]) -> None:
    roles = {path.resolve(): role for role, path in read.items() if path}
    for option, path in written.items():
        if path:
            check_writable(path)
            if (role := roles.setdefault(path.resolve(), option)) != option:
                raise ValueError(f"{option} would overwrite {path}, which is also {role}")


def _read_inputs(path: Path, graph: Graph) -> dict[str, Value]:
    tensors = read_tensors(path)
    # A bare array has only its file's name, so it goes to a lone input of any name.
    if path.suffix == ".npy" and len(tensors) == len(graph.inputs) == 1:
        return {graph.inputs[0].name: tensors.popitem()[1]}
    return tensors


def _run_dumping(
    runner: Runner, feeds: Mapping[str, Value], path: Path, pattern: str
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
    say(f"dumped {count_of(len(writer.kinds), 'tensor')} ({_size(writer.file.size)}) to {path}")
    _show_notes(writer.notes)
    if runner.backend.records_itself:
        say(f"peak of live tensors: {_size(recorder.peak_bytes)}, without the weights")
    else:
        say(("note: ", "yellow"), "a dump switches fusions off, which can change the results")
    return results


def _write_outputs(path: Path, results: Mapping[str, Value], backend: str) -> None:
    if path.suffix == ".npz":
        write_npz(path, results)
    else:
        with writing_dump(path, backend, results) as writer:
            for name, value in results.items():
                writer.add(name, "output", value)
        _show_notes(writer.notes)
    say(f"wrote {count_of(len(results), 'output')} to {path}")


def _show_notes(notes: Mapping[str, str]) -> None:
    for name, note in list(notes.items())[:_MOST_NOTES]:
        say(("note: ", "yellow"), f"{shorten(name, _NAME_WIDTH)}: {note}")
    if len(notes) > _MOST_NOTES:
        say(
            ("note: ", "yellow"), f"the file's metadata has {len(notes) - _MOST_NOTES:,} more notes"
        )


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.1f} {unit}"
    return count_of(count, "byte")
