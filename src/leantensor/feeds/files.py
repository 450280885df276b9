"""Sets of inputs from files and folders, alike for `run` and `audit`."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from leantensor.feeds.checks import input_specs
from leantensor.files.checkpoint import open_checkpoint
from leantensor.files.detection import detect_format
from leantensor.files.input_paths import expand
from leantensor.files.polygraphy_format import decode_value, read_json_sets
from leantensor.files.trouble import naming
from leantensor.files.whole_tensors import read_entry, read_tensors
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, Value


class LoadedSet(NamedTuple):
    feeds: dict[str, Value]  # not yet checked against the model
    left_out: list[str]  # what the file recorded of a run, such as the expected outputs


class InputSet(NamedTuple):
    label: str
    load: Callable[[], LoadedSet]


@dataclass
class _Group:
    """Files of one value each, which together make a set."""

    files: dict[str, Path] = field(default_factory=dict)
    readers: dict[str, Callable[[], Value]] = field(default_factory=dict)


def find_input_sets(program: Program, paths: Iterable[Path]) -> list[InputSet]:
    """Files of one value fill a set until an input's name comes up again."""
    files = [file for path in paths for file in expand(path)]
    specs = input_specs(program)
    sets: list[InputSet | _Group] = []
    for file in files:
        with naming(file):
            kind = detect_format(file)
            if kind == "sharded":
                sets += _json_sets(program, file)
                continue
            single = _onnx_value(program, file) if kind == "onnx" else None
        if kind in ("npy", "pytorch"):
            single = _bare_array(program, file, is_alone=len(files) == 1)
        if single is None:
            sets.append(InputSet(str(file), partial(_load_file, program, file)))
            continue
        name, read = single
        group = sets[-1] if sets else None
        if not isinstance(group, _Group) or (name in group.files and name in specs):
            sets.append(group := _Group())
        group.files[name], group.readers[name] = file, read
    return [_as_set(program, x) if isinstance(x, _Group) else x for x in sets]


def _as_set(program: Program, group: _Group) -> InputSet:
    def load() -> LoadedSet:
        kept = _select(program, group.files)
        feeds = {name: group.readers[name]() for name in kept}
        return LoadedSet(feeds, [name for name in group.files if name not in feeds])

    return InputSet(" + ".join(map(str, group.files.values())), load)


def _select(program: Program, names: Iterable[str], is_dump: bool = False) -> list[str]:
    """Never an output, which would come back as the result. Nor, if every input is there,
    anything else that the model computes."""
    given, specs = list(names), input_specs(program)
    recorded = set(program.output_names)
    if all(spec.name in given or spec.is_optional for spec in program.inputs):
        recorded.update(given if is_dump else (x for node in program.nodes for x in node.writes))
    return [name for name in given if name in specs or name not in recorded]


def _json_sets(program: Program, file: Path) -> Iterator[InputSet]:
    def load(encoded: dict[str, Any]) -> LoadedSet:
        with naming(file):
            feeds = {name: decode_value(name, encoded[name]) for name in _select(program, encoded)}
        return LoadedSet(feeds, [name for name in encoded if name not in feeds])

    sets = read_json_sets(file)
    for n, encoded in enumerate(sets):
        yield InputSet(f"{file}[{n}]" if len(sets) > 1 else str(file), partial(load, encoded))


def _load_file(program: Program, file: Path) -> LoadedSet:
    with open_checkpoint(file) as checkpoint, naming(file):
        kinds = checkpoint.kinds or {}
        # A dump's weights would replace those of a model that lets them be overridden.
        entries = {k: x for k, x in checkpoint.entries.items() if kinds.get(k) != "weight"}
        if checkpoint.format == "pytorch":
            entries = _name_positions(program, entries)
        entries = _gather_sequences(program, entries)
        feeds = {
            name: list(map(read_entry, x))
            if isinstance(x := entries[name], list)
            else read_entry(x)
            for name in _select(program, entries, is_dump=bool(kinds))
        }
    return LoadedSet(feeds, [name for name in entries if name not in feeds])


def _name_positions(program: Program, entries: dict[str, Any]) -> dict[str, Any]:
    """A saved tuple holds the arguments in order."""
    names = [spec.name for spec in program.inputs]
    is_tuple = list(entries) == list(map(str, range(len(names)))) and set(entries) != set(names)
    return dict(zip(names, entries.values(), strict=True)) if is_tuple else entries


def _gather_sequences(program: Program, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The items of a sequence `s` are stored as `s.0` or `s/0`, and so on."""
    gathered = dict(entries)
    for spec in (*program.inputs, *program.outputs):
        for separator in "./" if spec.is_sequence else "":
            items: list[Any] = []
            while item := gathered.pop(f"{spec.name}{separator}{len(items)}", None):
                items.append(item)
            if items:
                gathered[spec.name] = items
    return gathered


def _bare_array(
    program: Program, file: Path, is_alone: bool
) -> tuple[str, Callable[[], Value]] | None:
    with open_checkpoint(file) as checkpoint:
        if not checkpoint.is_bare:
            return None
    # It has only its file's name, so it goes to a lone input unless that name means something.
    stem = file.stem
    if stem in input_specs(program) or (not is_alone and stem in program.output_names):
        spec = None
    else:
        spec = (None if is_alone else _named_output(program, file)) or _unnamed_input(program, file)
    return spec.name if spec else stem, lambda: read_tensors(file)[stem]


def _onnx_value(program: Program, file: Path) -> tuple[str, Callable[[], Value]]:
    from leantensor.feeds.onnx_files import onnx_value  # only such a file needs onnx

    specs = {spec.name: spec for spec in program.outputs} | input_specs(program)
    by_name = specs.get(file.stem) if _position(file) is None else None
    return onnx_value(
        file, specs, by_name or _named_output(program, file) or _unnamed_input(program, file)
    )


def _position(file: Path) -> int | None:
    match = re.fullmatch(r"input_(\d+)\.pb", file.name, re.IGNORECASE)
    return int(match[1]) if match else None


def _named_output(program: Program, file: Path) -> TensorSpec | None:
    match = re.fullmatch(r"(?:output|expected|actual)(?:_(\d+))?", file.stem, re.IGNORECASE)
    return program.outputs[min(int(match[1] or 0), len(program.outputs) - 1)] if match else None


def _unnamed_input(program: Program, file: Path) -> TensorSpec | None:
    position = _position(file)
    if position is None:
        return program.inputs[0] if len(program.inputs) == 1 else None
    return program.inputs[position] if position < len(program.inputs) else None
