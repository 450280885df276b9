"""The sets of inputs that an audit runs on."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from leantensor.files.trouble import naming
from leantensor.graph.input_files import InputSet, find_input_sets
from leantensor.graph.inputs import check_inputs, generate_inputs
from leantensor.graph.structure import Graph, Value

Source = Mapping[str, Any] | str | os.PathLike[str]
Inputs = Source | Sequence[Source]
Feeds = dict[str, Value]


def batches(
    graph: Graph, inputs: Inputs | None, shapes: Mapping[str, Sequence[int]] | None, seed: int
) -> list[tuple[str, Callable[[], Feeds]]]:
    """Each set's label and a function that loads it. All are checked before the audit starts."""
    if inputs is None:
        feeds = generate_inputs(graph, shapes, seed)
        return [("generated", lambda: feeds)]
    if shapes:
        raise ValueError("shapes are for generated inputs; they cannot be given with inputs")
    given = sources_in("inputs", inputs)
    if not given:
        raise ValueError("inputs is empty; leave it out to have inputs generated")
    sets: list[tuple[str, Callable[[], Feeds]]] = []
    # Paths that follow each other may hold one value each, and make a set together.
    for is_mapping, run in groupby(given, lambda x: isinstance(x, Mapping)):
        if is_mapping:
            for mapping in run:
                sets.append((f"inputs[{len(sets)}]", partial(check_inputs, graph, mapping)))
        else:
            found = find_input_sets(graph, map(Path, run))
            sets += [(x.label, partial(_load, graph, x)) for x in found]
    for _, load in sets[1:]:
        load()
    return sets


def sources_in(argument: str, given: object) -> list[Any]:
    kinds = Mapping, str, os.PathLike
    is_many = isinstance(given, Iterable) and not isinstance(given, kinds)
    sources = list(given) if is_many else [given]  # type: ignore[call-overload]
    for kind in (type(x).__name__ for x in sources if not isinstance(x, kinds)):
        raise TypeError(f"{argument} holds a {kind}; allowed are mappings and paths")
    return sources


def _load(graph: Graph, source: InputSet) -> Feeds:
    feeds = source.load().feeds
    with naming(source.label):
        return check_inputs(graph, feeds)
