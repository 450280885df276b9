"""Find the node at which a region starts to go wrong, and say how."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, float_info
from leantensor.auditor.freedom import attribute
from leantensor.auditor.numerics.deviation import is_float
from leantensor.auditor.reference import Step
from leantensor.graph.operators.dtypes import value_range
from leantensor.graph.structure import Node

# Converters clamp constants to 1e4 or to 65504, and a model may then scale a mask down.
_LEAST_CLAMPED, _LEAST_LEFT = 1e4, 1e3
_MASK = -1e9
# Calibration clips a few outliers on purpose.
_MOST_CLIPPED_SHARE, _FEW = 0.05, 2


class Cause(NamedTuple):
    node: Node
    kind: Literal["overflow", "nan", "saturation", "outliers", "change"]
    text: str


def out_of_range(got: Array, expected: Array) -> Array:
    """Where a huge value became infinite or was clamped. Only later nodes show if that matters."""
    with np.errstate(all="ignore"):
        huge = np.abs(expected) > _LEAST_CLAMPED
        if not huge.any():
            return np.asarray(huge)
        ours = got.astype(FLOAT64) * np.sign(expected)
        clamped = (ours >= _LEAST_LEFT) & (ours < 0.9 * np.abs(expected))
        return np.asarray(huge & (clamped | (ours == np.inf)) & (got != expected))


def is_mask(got: Array, expected: Array) -> bool:
    """Whether these out-of-range values only have to be very negative."""
    return bool(np.all((expected <= _MASK) | ((expected < 0) & np.isfinite(got))))


def first_not_finite(steps: Iterable[Step]) -> Cause | None:
    for step in steps:
        operands = {name: x for name, x in step.values.items() if is_float(x)}
        infinite = [name for name, x in operands.items() if np.isinf(x).any()]
        constant = next((name for name in infinite if name in step.constants), None)
        why = f": its constant {constant!r} is infinite" if constant else ""
        for result in filter(is_float, step.written.values() if operands else ()):
            if np.isnan(result).any() and not any(np.isnan(x).any() for x in operands.values()):
                why = why or (": it reads an infinity" if infinite else "")
                return Cause(step.node, "nan", f"NaN starts here{why}")
            if np.isinf(result).any() and constant:
                return Cause(step.node, "overflow", f"infinity starts here{why}")
            if np.isinf(result).any() and not infinite:
                largest = float(float_info(result.dtype).max)
                text = f"overflows {result.dtype}, which ends at {largest:.5g}"
                return Cause(step.node, "overflow", text)
    return None


def worst_clipping(steps: Iterable[Step], last: Node, expected: Array) -> Cause | None:
    """The first scale that saturates; failing that, one that clips a few outliers."""
    mild = None
    for step in steps:
        if step.node.op_type == "QuantizeLinear" and step.results:
            # Clipping that the original does too, in a Relu that was dropped, is no loss.
            is_last = last.op_type == "DequantizeLinear" and last.inputs[0] in step.node.writes
            clipped = _clipped(step, expected if is_last else step.operands[0])
        elif step.node.op_type.startswith("QLinear") and step.results:
            clipped = step.results[0] == value_range(step.results[0].dtype)[1]
        else:
            continue
        count = np.count_nonzero(clipped)
        if count > max(_MOST_CLIPPED_SHARE * clipped.size, _FEW):
            text = f"its scale saturates: {count / clipped.size:.0%} of the values are clipped"
            return Cause(step.node, "saturation", text)
        if count:
            mild = Cause(step.node, "outliers", "clips a few outliers")
    return mild


def _clipped(step: Step, values: Array) -> Array:
    assert step.results is not None
    dtype = step.results[0].dtype
    scale, zero = (_spread(step, x, values) for x in (*step.operands, None)[1:3])
    if is_float(step.results[0]):
        highest = float(float_info(dtype).max)
        lowest = -highest
    else:
        lowest, highest = value_range(dtype)
    with np.errstate(all="ignore"):
        levels = values.astype(FLOAT64) / scale + zero
    return np.asarray((levels > highest + 1) | (levels < lowest - 1))


def _spread(step: Step, parameter: Array | None, values: Array) -> Array:
    """A scale or a zero point, per tensor, axis or block, in a shape that fits the values."""
    if parameter is None or parameter.size == 1:
        return np.asarray(0 if parameter is None else parameter).astype(FLOAT64).reshape(())
    axis, block = (np.asarray(attribute(step, *x)).item() for x in (("axis", 1), ("block_size", 0)))
    wide = parameter.astype(FLOAT64)
    if block:
        return np.asarray(wide.take(np.arange(values.shape[axis]) // block, axis))
    return wide.reshape(-1, *[1] * (values.ndim - 1 - axis % values.ndim))
