"""The saved outputs that an audit holds a model to."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from leantensor.feeds.checks import check_values
from leantensor.feeds.files import InputSet, find_input_sets
from leantensor.feeds.sets import Feeds, Inputs, sources_in
from leantensor.files.input_paths import expand
from leantensor.files.polygraphy_format import decode_value, read_run_results
from leantensor.files.trouble import naming
from leantensor.program.errors import did_you_mean, list_names
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec


def saved_outputs(program: Program, expected: Inputs, count: int) -> list[Callable[[], Feeds]]:
    """A function that loads them for each of `count` sets of inputs."""
    loaders: list[Callable[[], Mapping[str, Any]]] = []
    for is_mapping, run in groupby(sources_in("expected", expected), _is_mapping):
        sources = list(run)
        loaders += (
            [partial(dict, x) for x in sources] if is_mapping else _from_files(program, sources)
        )
    if len(loaders) != count:
        raise ValueError(
            f"expected needs one set of outputs for each set of inputs: there are {count} "
            f"of inputs and {len(loaders)} of outputs"
        )
    return [partial(_checked, program, load) for load in loaders]


def _is_mapping(source: object) -> bool:
    return isinstance(source, Mapping)


def _from_files(program: Program, paths: list[Any]) -> list[Callable[[], Mapping[str, Any]]]:
    files = [file for path in paths for file in expand(Path(path), "output")]
    inputs = {spec.name for spec in program.inputs}.difference(program.output_names)
    files = [x for x in files if x.stem not in inputs] or files
    # The readers of inputs serve, for a model that takes what this one gives.
    mirror = replace(program, inputs=program.outputs, optional_inputs=())
    loaders: list[Callable[[], Mapping[str, Any]]] = []
    for runs, group in groupby(files, _run_results):
        alike = list(group)
        loaders += [partial(_decoded, file, run) for file in alike for run in runs]
        loaders += [partial(_read, x) for x in find_input_sets(mirror, () if runs else alike)]
    return loaders


def _run_results(file: Path) -> list[dict[str, Any]]:
    with naming(file):
        return read_run_results(file)


def _decoded(file: Path, run: Mapping[str, Any]) -> Feeds:
    with naming(file):
        return {name: decode_value(name, value) for name, value in run.items()}


def _read(source: InputSet) -> Feeds:
    return source.load().feeds


def _checked(program: Program, load: Callable[[], Mapping[str, Any]]) -> Feeds:
    """They keep their own types and shapes: a wrong shape is for the audit to report."""
    found, specs = load(), {spec.name: spec for spec in program.outputs}
    if missing := [name for name in specs if name not in found]:
        known = {spec.name for spec in program.inputs}.union(
            specs, program.weights, program.writers
        )
        for name in (x for x in found if x not in known):
            raise ValueError(
                f"expected holds {name!r}, but the model's outputs are "
                f"{list_names(specs)}{did_you_mean(str(name), missing)}"
            )
        if len(missing) == len(specs):
            raise ValueError(f"expected holds none of the model's outputs, {list_names(specs)}")
    saved = {name: found[name] for name in specs if name in found}
    try:
        return check_values({name: _loosened(specs[name], x) for name, x in saved.items()}, saved)
    except ValueError as error:
        raise ValueError(f"expected: {str(error).replace('input', 'output', 1)}") from error


def _loosened(spec: TensorSpec, value: Any) -> TensorSpec:
    """Only plain Python values, and strings, take the declared type."""
    is_typed = hasattr(value, "dtype") or spec.is_sequence
    return replace(
        spec, shape=None, dtype=None if is_typed and spec.dtype != np.object_ else spec.dtype
    )
