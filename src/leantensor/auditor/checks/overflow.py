"""Find where a model leaves the range of its own half-precision types, and whether that matters."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import float_info
from leantensor.auditor.findings import Diagnosis, Fault, Finding, Progress, Remark, culprit_of
from leantensor.auditor.numerics.deviation import is_float, is_half, output_error
from leantensor.auditor.numerics.headroom import Headroom
from leantensor.auditor.numerics.limits import LARGE_ERROR
from leantensor.auditor.report.data import Cause
from leantensor.auditor.subject import Step, Subject
from leantensor.auditor.walk import Walk, outputs_of
from leantensor.program.nodes import Node
from leantensor.program.values import Value, Values


class Span(NamedTuple):
    """A node that overflows on inputs that fit, and all that follows until the values fit again."""

    start: Step
    wide: Values  # its true results
    nodes: list[Node]


def find_spans(subject: Subject) -> tuple[list[Span], Values]:
    """The spans, and the outputs that the model would have if none of them overflowed."""
    spans: list[Span] = []
    reaching: dict[str, list[Span]] = {}
    walk = Walk(subject, rule := Headroom(subject))
    for step in walk:
        inherited = {id(x): x for name in step.node.reads for x in reaching.get(name, ())}
        over = {name: x for name, x in step.written.items() if name in rule.held}
        if over and not inherited:
            start = subject.start(step.node, step.operands, step.constants)
            subject.compute(start)
            spans.append(Span(start, over, []))
        own = list(inherited.values()) or spans[-1:] * bool(over)
        for span in own:
            span.nodes.append(step.node)
        reaching.update(dict.fromkeys(over, own))
    return spans, walk.known(name for name in subject.outputs if name not in walk.doubtful)


def check_overflow(
    subject: Subject, strict: Values, got: Values | None, progress: Progress
) -> Iterator[Finding]:
    """`strict` has the outputs as the model is written, and `got` as the backend gave them."""
    spans, roomy = find_spans(subject)
    total = output_error(strict, roomy)
    harmful = []
    for done, span in enumerate(spans if total > LARGE_ERROR else ()):
        progress("following overflows", done, len(spans))
        name, is_final = span.start.node.name, len(span.nodes) == 1
        if (
            is_final
            and span.start.model.converts
            and span.start.values.keys() <= subject.given.keys()
        ):
            continue  # a cast of an input to an output does just what it says
        alone = output_error(outputs_of(subject, Headroom(subject, strict=[name])), roomy)
        if alone > LARGE_ERROR:
            harmful.append(name)
            yield _overflow(subject, span, 1.0 if alone >= total else alone / total)
    if not harmful and not all(map(_is_finite, strict.values())):
        roomy = outputs_of(subject, Headroom(subject, always=True))
        found = first_not_finite(Walk(subject)) if all(map(_is_finite, roomy.values())) else None
        if found and found.node and not subject.model_of(found.node).converts:
            shapes = next(x for x in Walk(subject) if x.node is found.node).shapes
            fields = {"shapes": shapes, "error": math.inf, "message": found.text, "impact": 1.0}
            yield Fault(culprit_of([found.node], "model", found.cause, **fields), None)
    if harmful and got and output_error(got, roomy) < total / 10:
        yield Remark(
            f"The backend hides the overflow at {harmful[0]!r} by computing in a wider type. "
            "A device that computes in the declared type, such as a GPU, would hit it."
        )


def _overflow(subject: Subject, span: Span, impact: float) -> Fault:
    step = span.start
    name, wide = next(iter(span.wide.items()))
    dtype, peak = step.written[name].dtype, np.abs(wide[np.isfinite(wide)]).max()
    largest = float(float_info(dtype).max)
    text = f"overflows {dtype}: it reaches {peak:.3g}, and the type ends at {largest:.5g}"
    if len(span.nodes) > 1:
        text += f"; that lasts for {len(span.nodes)} nodes, up to {span.nodes[-1].name!r}"
    culprit = culprit_of(
        [step.node],
        "model",
        "overflow",
        shapes=step.shapes,
        error=math.inf,
        message=text,
        reference_source=step.source,
        impact=impact,
        span=[node.name for node in span.nodes],
    )
    return Fault(culprit, subject.alone(step).evidence(span.wide, step.written, strictly=True))


def first_not_finite(steps: Iterable[Step]) -> Diagnosis | None:
    """The first step to make NaN, or failing that an infinity."""
    first_infinite = None
    for step in steps:
        operands = {name: x for name, x in step.values.items() if is_float(x)}
        infinite = [name for name, x in operands.items() if np.isinf(x).any()]
        constant = next((name for name in infinite if name in step.constants), None)
        why = f": its constant {constant!r} is infinite" if constant else ""
        for result in filter(is_float, step.written.values() if operands else ()):
            if np.isnan(result).any() and not any(np.isnan(x).any() for x in operands.values()):
                why = why or (": it reads an infinity" if infinite else f" in {result.dtype}")
                cause: Cause = "infinite_constant" if constant else "not_finite"
                return Diagnosis(cause, f"NaN starts here{why}", step.node)
            if np.isinf(result).any() and (constant or not infinite):
                text = f"infinity starts here{why or f' in {result.dtype}'}"
                cause = (
                    "infinite_constant"
                    if constant
                    else "overflow"
                    if is_half(result)
                    else "not_finite"
                )
                first_infinite = first_infinite or Diagnosis(cause, text, step.node)
    return first_infinite


def _is_finite(value: Value) -> bool:
    return not is_float(value) or bool(np.isfinite(value).all())
