"""What it takes to show a fault again."""

from leantensor.auditor.reference import Step, is_array
from leantensor.auditor.report.evidence import Evidence
from leantensor.graph.pieces import cut
from leantensor.graph.structure import Graph, Value


def evidence_of(graph: Graph, step: Step, got: list[Value] | None, backend: str) -> Evidence:
    values = step.values
    constants = {name: values[name] for name in step.constants if is_array(values[name])}
    piece = cut(graph, [step.node], values, constants=constants)
    feeds = {spec.name: values[spec.name] for spec in piece.inputs}
    results = (
        None if got is None else {n: x for n, x in zip(step.node.outputs, got, strict=True) if n}
    )
    return Evidence(piece, feeds, step.written, results, backend)
