"""The sets of inputs that an audit runs on."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from leantensor.files import read_tensors
from leantensor.graph.inputs import check_inputs, generate_inputs
from leantensor.graph.structure import Graph, Value

Source = Mapping[str, Any] | str | os.PathLike[str]
Inputs = Source | Sequence[Source]
Feeds = dict[str, Value]

_SUFFIXES = (".npz", ".safetensors", ".npy")


def batches(
    graph: Graph, inputs: Inputs | None, shapes: Mapping[str, Sequence[int]] | None, seed: int
) -> list[tuple[str, Callable[[], Feeds]]]:
    """Each set's label and a function that loads it. All are checked before the audit starts."""
    if inputs is None:
        feeds = generate_inputs(graph, shapes, seed)
        return [("generated", lambda: feeds)]
    if shapes:
        raise ValueError("shapes are for generated inputs; they cannot be given with inputs")
    given = [inputs] if isinstance(inputs, Mapping | str | os.PathLike) else list(inputs)
    if not given:
        raise ValueError("inputs is empty; leave it out to have inputs generated")
    sources = [each for source in given for each in _expand(source)]
    labels = [f"inputs[{n}]" if isinstance(x, Mapping) else str(x) for n, x in enumerate(sources)]
    loaders = [partial(_load, graph, source) for source in sources]
    for load in loaders[1:]:
        load()
    return list(zip(labels, loaders, strict=True))


def _expand(source: Source) -> Sequence[Source]:
    if isinstance(source, Mapping):
        return [source]
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"inputs holds a {type(source).__name__}; allowed are mappings and paths")
    if not Path(source).is_dir():
        return [source]
    files = sorted(
        x for x in Path(source).iterdir() if x.suffix.lower() in _SUFFIXES and x.name[0] != "."
    )
    if not files:
        raise ValueError(f"{source}: the folder holds no .npz or .safetensors file")
    return files


def _load(graph: Graph, source: Source) -> Feeds:
    if isinstance(source, Mapping):
        return check_inputs(graph, source)
    tensors = read_tensors(source)
    try:
        return check_inputs(graph, tensors)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
