"""The sets of inputs that an audit runs on."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from leantensor.feeds.checks import check_inputs
from leantensor.feeds.files import InputSet, find_input_sets
from leantensor.files.trouble import naming
from leantensor.program.nodes import Program
from leantensor.program.values import Value

Source = Mapping[str, Any] | str | os.PathLike[str]
Inputs = Source | Sequence[Source]
Feeds = dict[str, Value]


def given_sets(program: Program, inputs: Inputs) -> list[tuple[str, Callable[[], Feeds]]]:
    """Each set's label and a function that loads it. All are checked before the audit starts."""
    given = sources_in("inputs", inputs)
    if not given:
        raise ValueError("inputs is empty; leave it out to have inputs generated")
    sets: list[tuple[str, Callable[[], Feeds]]] = []
    # Paths that follow each other may hold one value each, and make a set together.
    for is_mapping, run in groupby(given, lambda x: isinstance(x, Mapping)):
        if is_mapping:
            for mapping in run:
                sets.append((f"inputs[{len(sets)}]", partial(check_inputs, program, mapping)))
        else:
            found = find_input_sets(program, map(Path, run))
            sets += [(x.label, partial(_load, program, x)) for x in found]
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


def _load(program: Program, source: InputSet) -> Feeds:
    feeds = source.load().feeds
    with naming(source.label):
        return check_inputs(program, feeds)
