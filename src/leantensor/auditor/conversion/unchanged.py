"""Judge a node that has the same operator, inputs and types in both models."""

from dataclasses import replace

from leantensor.auditor.judging import Judgement, judge
from leantensor.auditor.numerics.deviation import Allowance, is_float, measure, roundoff, underflow
from leantensor.auditor.reference import Step

# Both sides are exact, so a node with the same wiring has no rounding of its own to plead.
_SAME_WIRING_EXCESS = 1 / 32
_WEIGHT_ROUNDINGS = 8


def has_same_wiring(step: Step, twin: Step) -> bool:
    def wiring(x: Step) -> tuple[object, ...]:
        types = [str(getattr(value, "dtype", "")) for value in (*x.operands, *x.written.values())]
        return x.node.op_type, x.node.inputs, x.node.outputs, types

    return wiring(step) == wiring(twin)


def judge_unchanged(step: Step, twin: Step) -> Judgement:
    assert step.results is not None
    judgement = judge(twin, step.results)
    judgement = replace(judgement, excess=judgement.excess / _SAME_WIRING_EXCESS)
    return _changed_weight(step, twin) or judgement if judgement.is_right else judgement


def _changed_weight(step: Step, twin: Step) -> Judgement | None:
    """A change that these inputs do not reach: an embedding row, the weights of a dead channel."""
    for name in sorted(step.constants & twin.constants):
        ours, theirs = step.values[name], twin.values[name]
        if is_float(theirs) and is_float(ours) and ours.dtype == theirs.dtype:
            allowed = Allowance(_WEIGHT_ROUNDINGS * roundoff(ours.dtype), underflow(ours.dtype))
            deviation = measure(ours, theirs, allowed)
            if deviation.score > 1 and not deviation.mismatch:
                text = f"its weight {name!r} {deviation.describe()}, unseen on these inputs"
                return Judgement(replace(deviation, note=text), deviation.score)
    return None
