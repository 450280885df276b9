"""Referee one node of a real run, on the inputs that it really got."""

from collections.abc import Iterator
from typing import Any

from leantensor.auditor.findings import Checked, Fault, Finding, culprit_of
from leantensor.auditor.numerics.judgement import ONLY_THROUGH_NAN, differs_only_through_nan, judge
from leantensor.auditor.report.data import NodeResult
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.subject import Results, Step


def referee(
    step: Step, got: Results, when: str, advice: str, shapes: str | None = None
) -> Iterator[Finding]:
    """`when` tells the call, as the start of a message. `shapes` are for a step that is a part."""
    node, shapes = step.node, shapes or step.shapes

    def result(status: str, **fields: Any) -> Checked:
        known: dict[str, Any] = {"name": node.name, "op_type": node.op_type, "shapes": shapes}
        return Checked(NodeResult(status=status, reference_source=step.source, **known, **fields))

    if step.results is None:
        yield result("unchecked", reason=step.doubt)
        return
    judged = judge(step, got)
    figures = {"error": judged.deviation.error, "score": judged.excess}
    if judged.is_right:
        yield result("ok", **figures)
    elif differs_only_through_nan(step, got):
        yield result("unchecked", reason=ONLY_THROUGH_NAN)
    else:
        text = f"{when}, it {judged.deviation.describe()}"
        yield result("faulty", reason=text, **figures)
        fields = {"shapes": shapes, "error": figures["error"], "message": text, "advice": advice}
        evidence = Evidence(step.written, dict(zip(node.outputs, got, strict=True)))
        yield Fault(culprit_of([node], "op", "wrong_result", **fields), evidence)
