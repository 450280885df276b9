"""What it takes to show a fault again."""

from collections.abc import Mapping
from dataclasses import dataclass

from leantensor.auditor.reference import Step, is_array
from leantensor.graph.pieces import cut
from leantensor.graph.structure import Graph, Value


@dataclass(frozen=True)
class Evidence:
    piece: Graph  # only the culprit's nodes
    feeds: Mapping[str, Value]
    expected: Mapping[str, Value]
    got: Mapping[str, Value] | None  # None if the backend failed, crashed or hung
    backend: str  # the spec on which the piece gives `got`


def evidence_of(graph: Graph, step: Step, got: list[Value] | None, backend: str) -> Evidence:
    values = step.values
    constants = {name: values[name] for name in step.constants if is_array(values[name])}
    piece = cut(graph, [step.node], values, constants=constants)
    feeds = {spec.name: values[spec.name] for spec in piece.inputs}
    results = (
        None if got is None else {n: x for n, x in zip(step.node.outputs, got, strict=True) if n}
    )
    return Evidence(piece, feeds, step.written, results, backend)
