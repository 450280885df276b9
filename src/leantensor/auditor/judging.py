"""Decide whether one node's results are right."""

from dataclasses import dataclass

import numpy as np

from leantensor.arrays.dtypes import DType
from leantensor.auditor import rounding
from leantensor.auditor.freedom import in_canonical_order, integer_allowance, near_ties
from leantensor.auditor.numerics.deviation import (
    Allowance,
    Deviation,
    is_float,
    measure,
    tensor_pairs,
    underflow,
)
from leantensor.auditor.reference import Step
from leantensor.auditor.resizing import closest_resize
from leantensor.graph.operators import Arithmetic
from leantensor.graph.structure import Value


@dataclass(frozen=True)
class Judgement:
    deviation: Deviation  # of the worst result
    excess: float  # its score over the limit: above 1, rounding does not explain it

    @property
    def is_right(self) -> bool:
        return self.excess <= 1


def judge(step: Step, got: list[Value], computed_in: DType | None = None) -> Judgement:
    """Hold `got` to the step's results; `computed_in` allows a narrower type's rounding."""
    if step.node.op_type == "Constant" and not any(np.size(x) for x in step.results or ()):
        # It has no value to get wrong, and its readers check its shape. As a model's output,
        # which it seldom really is, OpenVINO makes it a scalar.
        return Judgement(Deviation(), 0.0)
    step = closest_resize(step, got)
    assert step.results is not None
    ours, theirs = in_canonical_order(step, step.results), in_canonical_order(step, got)
    judgements = [
        _judge_tensor(step, position, *pair, computed_in)
        for position, name in enumerate(step.node.outputs)
        if name
        for pair in tensor_pairs(theirs[position], ours[position])
    ]
    return max(
        judgements,
        key=lambda each: (each.excess, each.deviation.error),
        default=Judgement(Deviation(), 0.0),
    )


def _judge_tensor(
    step: Step, position: int, got: Value, expected: Value, computed_in: DType | None
) -> Judgement:
    exact = measure(got, expected, Allowance()) if not is_float(expected) else None
    if exact is not None:
        if exact.score and not exact.mismatch:
            exact = measure(got, expected, integer_allowance(step, position, got, expected))
        return Judgement(exact, exact.score)
    if is_float(got) and got.shape == expected.shape and np.array_equal(got, expected):
        return Judgement(Deviation(), 0.0)

    dtype, arithmetic = computed_in or expected.dtype, rounding.arithmetic_of(step)
    if arithmetic is Arithmetic.QUANTIZES and expected.itemsize == 1:  # to float8
        deviation = measure(got, expected, Allowance(each=near_ties(step, position, expected)))
        return Judgement(deviation, deviation.score)
    if arithmetic in (Arithmetic.MOVES, Arithmetic.DISCRETE) and computed_in is None:
        flushed = underflow(dtype) if dtype.itemsize >= 4 else 0.0
        deviation = measure(got, expected, Allowance(absolute=flushed))
        return Judgement(deviation, deviation.score)

    limit = rounding.NARROW_LIMIT if dtype.itemsize < 4 else rounding.limit(step, expected)
    deviation = measure(got, expected, rounding.unit(step, expected, dtype))
    # Measuring the sensitivity means computing the node again, so only suspects get that.
    if deviation.score > limit / 4 and not deviation.mismatch:
        moved = rounding.sensitivity(step, dtype)[position]
        if moved is not None and moved.shape == expected.shape:
            deviation = measure(got, expected, rounding.unit(step, expected, dtype, moved))
    return Judgement(deviation, deviation.score / limit)


def differs_only_through_nan(step: Step, got: list[Value]) -> bool:
    """Whether NaN inputs account for the difference. ONNX seldom says what they should give."""
    if not any(is_float(x) and np.isnan(x).any() for x in step.operands):
        return False
    assert step.results is not None
    patched = []
    for theirs, ours in zip(got, step.results, strict=True):
        if not is_float(ours):
            patched.append(ours)  # an index or a count: nothing shows which NaN reached it
        elif is_float(theirs) and theirs.shape == ours.shape:
            patched.append(np.where(np.isnan(ours) | np.isnan(theirs), ours, theirs))
        else:
            return False
    return judge(step, patched).is_right
