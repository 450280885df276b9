"""The inputs of an ONNX model: given or generated, and in its own declared types."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import kind_of
from leantensor.auditor.align.ends import pair_inputs
from leantensor.auditor.explore.space import Axes, declared_axes
from leantensor.auditor.findings import Fault, Finding
from leantensor.auditor.numerics.deviation import is_float
from leantensor.feeds.checks import check_inputs, input_specs
from leantensor.feeds.sets import Feeds, Inputs, given_sets
from leantensor.graph.free_axes import derived_axes
from leantensor.graph.generated_inputs import generate_inputs, guessed_axes, uses_of
from leantensor.graph.structure import Graph
from leantensor.program.errors import list_names
from leantensor.program.values import TensorSpec, Value


def input_sets(
    graph: Graph,
    original: Graph | None,
    inputs: Inputs | None,
    shapes: Mapping[str, Sequence[int]] | None,
    seed: int,
) -> list[tuple[str, Callable[[], Feeds]]]:
    """Given floats may be as wide as the original takes them."""
    if inputs is None:
        feeds = generate_inputs(as_both_take(graph, original), shapes, seed)
        return [("generated", lambda: feeds)]
    if shapes:
        raise ValueError("shapes are for generated inputs; they cannot be given with inputs")
    return given_sets(_with_wider_inputs(graph, original) if original else graph, inputs)


def as_both_take(copy: Graph, original: Graph | None) -> Graph:
    """With those of its open sizes fixed that the original fixes."""
    if original is None:
        return copy
    pairs, theirs = paired_inputs(copy, original), input_specs(original)

    def fixed(spec: TensorSpec) -> TensorSpec:
        other = theirs[pairs[spec.name]].shape if spec.name in pairs else None
        if spec.shape is None or other is None or len(other) != len(spec.shape):
            return spec
        sizes = zip(spec.shape, other, strict=True)
        return replace(
            spec,
            shape=tuple(a if isinstance(a, int) or not isinstance(b, int) else b for a, b in sizes),
        )

    return replace(copy, inputs=tuple(map(fixed, copy.inputs)))


def axes_and_uses(
    graph: Graph, example: Feeds, *, is_generated: bool
) -> tuple[Axes, dict[str, Any]]:
    """For the search. Generated floats may be anything, and given integers only what they are."""
    fixed = derived_axes(graph)
    declared = declared_axes(graph.inputs, example).items()
    axes = {dim: places for dim, places in declared if fixed.keys().isdisjoint(places)}
    known = ("lengths", "order", "ids", *["integers"] * is_generated)
    uses = {name: x for name, x in uses_of(graph, example).items() if x in known}
    return axes, {name: x for name, x in uses.items() if example[name].size}


def unless_guessed(
    findings: Iterable[Finding], graph: Graph, shapes: Mapping[str, Sequence[int]] | None
) -> Iterator[Finding]:
    """For generated inputs. A node that cannot run is no culprit if a size of ours reaches it."""
    for finding in findings:
        if isinstance(finding, Fault) and finding.culprit.cause == "cannot_run":
            culprit = finding.culprit
            # A node in a body is named after its container.
            blamed = [
                node
                for node in graph.nodes
                if any(f"{name}/".startswith(f"{node.name}/") for name in culprit.nodes)
            ]
            written = [name for node in blamed for name in node.writes]
            read = {name for node in graph.upstream(written) for name in node.reads}
            guesses = {n: x for n, x in guessed_axes(graph, shapes).items() if n in read}
            if guesses:
                sizes = ", ".join(dict.fromkeys(x for each in guesses.values() for x in each))
                raise ValueError(
                    f"the model leaves sizes open, and node {culprit.nodes[0]!r} cannot run on "
                    f"those that were guessed ({sizes}); give the shape of {list_names(guesses)} "
                    f"with --shape NAME=AxB (in Python, shapes=), or give inputs of your own"
                )
        yield finding


def paired_inputs(copy: Graph, original: Graph) -> dict[str, str]:
    """The original's name for each input. One that has a default goes only by its name."""
    pairs = {name: name for name in input_specs(copy) if name in input_specs(original)}
    pairs |= pair_inputs(
        *([x for x in each.inputs if x.name not in pairs] for each in (copy, original))
    )
    for name in (x.name for x in original.inputs if x.name not in pairs.values()):
        raise ValueError(f"the original takes the input {name!r}, which the model lacks")
    return pairs


def _with_wider_inputs(copy: Graph, original: Graph) -> Graph:
    pairs, theirs = paired_inputs(copy, original), input_specs(original)

    def widen(spec: TensorSpec) -> TensorSpec:
        dtype = theirs[pairs[spec.name]].dtype if spec.name in pairs else None
        if dtype is None or spec.dtype is None or dtype.itemsize <= spec.dtype.itemsize:
            return spec
        both_floats = kind_of(dtype) == kind_of(spec.dtype) == "float"
        return replace(spec, dtype=dtype) if both_floats else spec

    return replace(copy, inputs=tuple(map(widen, copy.inputs)))


def feeds_for(graph: Graph, feeds: Mapping[str, Value]) -> dict[str, Value]:
    """The same inputs in this model's own declared types."""
    rounded = dict(feeds)
    for name, spec in input_specs(graph).items():
        if is_float(feeds.get(name)) and spec.dtype is not None and kind_of(spec.dtype) == "float":
            with np.errstate(all="ignore"):
                rounded[name] = feeds[name].astype(spec.dtype, copy=False)
    return check_inputs(graph, rounded)
