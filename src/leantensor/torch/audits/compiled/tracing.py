"""Find where Dynamo's graphs part from the eager run, by the values that each computes."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from leantensor.auditor.checks.conversion.original import Original
from leantensor.auditor.findings import Fault
from leantensor.auditor.numerics.deviation import Deviation, furthest
from leantensor.auditor.report.data import Culprit
from leantensor.auditor.walk import upstream
from leantensor.program.nodes import Place
from leantensor.torch.audits.compiled import graphs
from leantensor.torch.audits.compiled.compiler import DYNAMO, Captured
from leantensor.torch.audits.compiled.judging import Standard
from leantensor.torch.audits.places import Locator
from leantensor.torch.audits.values import tensors_in, to_array

_SAME = 1e-6  # both run the same kernels


class _Suspect(NamedTuple):
    name: str
    op_type: str
    place: Place
    text: str


def blame_tracing(
    standard: Standard, captured: list[Captured], wrong: dict[str, Deviation], locator: Locator
) -> Fault:
    subject = replace(standard.subject, is_exact=False, constants=frozenset())
    original, seen = Original(subject), set[str]()
    strays: list[_Suspect] = []
    traced_lines = set[str | None]()
    for graph in captured:
        for owner, call in zip(graph.owners, graph.calls, strict=True):

            def look(node: fx.Node, _: Any, run: Any, at: Any = (graph, owner)) -> Any:
                result, place = run(node), graphs.place_of(node, at[1], locator)
                traced_lines.add(place.source)
                for value in map(to_array, tensors_in(result)):
                    near = original.nearest(value, _SAME)
                    same = [x for x in near if furthest(value, original.value(x)).error <= _SAME]
                    seen.update(same)
                    if not same and node.op.startswith("call_"):
                        text = "its graph computes a value that the eager run does not"
                        name = graphs.name_of(at[0], node)
                        strays.append(_Suspect(name, graphs.plain_type(node), place, text))
                return result

            graphs.Observing(graph, look).observe(*call)

    behind = (subject.operations[x] for x in upstream(subject.nodes, wrong, seen))
    lost = [
        _Suspect(x.node.name, x.node.op_type, x.place, "its graph lacks this operation")
        for x in behind
        if x.call and seen.isdisjoint(x.node.writes)
    ]
    # All that follows the fault differs too, so prefer a line that only one of the two has run.
    eager_lines = {x.place.source for x in subject.operations.values()}
    suspects = [x for x in strays[:1] if x.place.source not in eager_lines]
    suspects += [x for x in lost[:1] if x.place.source not in traced_lines]
    unknown = _Suspect("compile", "Python", Place(), "Python's own part of the run differs")
    suspect = [*suspects, *strays, *lost, unknown][0]
    name, deviation = max(
        wrong.items(), key=lambda x: x[1].error, default=("", Deviation(math.inf))
    )
    culprit = Culprit(
        nodes=[suspect.name],
        kind="compile",
        op_types=[suspect.op_type],
        shapes="",
        error=deviation.error,
        message=f"the fault enters in {DYNAMO}: {suspect.text}, and {name} {deviation.describe()}",
        module=suspect.place.module,
        source=suspect.place.source,
    )
    return Fault(culprit, None)
