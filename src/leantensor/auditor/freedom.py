"""Where the ONNX specification allows more than one answer."""

import numpy as np
from onnx import helper

from leantensor.arrays.dtypes import FLOAT64, Array, kind_of
from leantensor.auditor.numerics.deviation import Allowance, distance, is_float, roundoff
from leantensor.auditor.reference import Step
from leantensor.graph.operators import Arithmetic
from leantensor.graph.operators.dtypes import value_range
from leantensor.graph.structure import Value

_TIE_WIDTH = 4  # roundings: x / scale, x * (1 / scale) and the zero point's addition all occur


def attribute(step: Step, name: str, default: object) -> object:
    found = (helper.get_attribute_value(x) for x in step.node.proto.attribute if x.name == name)
    return next(found, default)


def in_canonical_order(step: Step, results: list[Value]) -> list[Value]:
    """An unsorted TopK may list its elements in any order."""
    if step.node.op_type != "TopK" or attribute(step, "sorted", 1):
        return results
    axis = attribute(step, "axis", -1)
    return [x if x is None else np.sort(x, axis=axis) for x in results]  # type: ignore[call-overload]


def integer_allowance(step: Step, position: int, got: Array, expected: Array) -> Allowance:
    """How far each element of an integer result may be off. Usually not at all."""
    op_type = step.node.op_type
    if (
        op_type in ("Cast", "CastLike")
        and is_float(step.operands[0])
        and expected.dtype != np.bool_
    ):
        lowest, highest = value_range(expected.dtype)
        wide = step.operands[0].astype(FLOAT64)
        defined = (wide > lowest - 1.0) & (wide < highest + 1.0)
        return Allowance(each=np.where(defined, 0, np.inf))
    if expected.dtype == np.int64 and step.constants.issuperset(step.node.reads):
        # Exporters write "to the end" as int64's limit, and int32's means the same to Slice.
        endless = (expected >= 2**63 - 1) | (expected <= 1 - 2**63)
        if endless.any():
            saturated = endless & (got == np.clip(expected, -(2**31), 2**31 - 1))
            return Allowance(each=np.where(saturated, np.inf, 0))
    if op_type in ("Div", "Mod") and kind_of(expected.dtype) == "integer":
        return Allowance(
            each=np.where(np.broadcast_to(step.operands[1], expected.shape), 0, np.inf)
        )
    if op_type == "Resize" and attribute(step, "mode", b"nearest") != b"nearest":
        return Allowance(absolute=1)  # it does not say how to round
    if step.operator and step.operator.arithmetic is Arithmetic.QUANTIZES:
        return Allowance(each=near_ties(step, position, expected))
    return Allowance()


def near_ties(step: Step, position: int, expected: Array) -> Array:
    """The size of one step where a few roundings could tip a quantised element, and 0 elsewhere."""
    assert step.operator
    if step.node.op_type == "DynamicQuantizeLinear":
        return _dynamic_ties(step, position)
    # The scale of the result is the last float input but for a bias.
    scale_at = 1 if step.node.op_type == "QuantizeLinear" else 6
    scale = step.operands[scale_at]
    width = _TIE_WIDTH * roundoff(scale.dtype) * (1 if scale_at == 1 else 4)
    steps = np.zeros(expected.shape)
    for factor in (1 - width, 1 + width):
        operands = list(step.operands)
        operands[scale_at] = np.asarray(scale.astype(FLOAT64) * factor).astype(scale.dtype)
        steps = np.fmax(steps, distance(step.operator.run(operands)[position], expected))
    return steps


def _dynamic_ties(step: Step, position: int) -> Array:
    values = step.operands[0].astype(FLOAT64)
    lowest, highest = values.min(initial=0), values.max(initial=0)
    scale = (highest - lowest) / 255 or 1

    def tied(x: Array) -> Array:
        return np.asarray(np.abs(np.abs(x / scale) % 1 - 0.5) <= 256 * _TIE_WIDTH * 2.0**-24)

    shifted = tied(np.asarray(lowest)).astype(FLOAT64)  # a zero point that tips moves every element
    return shifted if position else np.asarray(tied(values) + shifted)
