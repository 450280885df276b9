"""How much error a region's types explain."""

import math

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.auditor import rounding
from leantensor.auditor.conversion.region import Region, is_quantised
from leantensor.auditor.numerics.deviation import distance, is_float, roundoff, underflow
from leantensor.auditor.reference import Reference, Step
from leantensor.graph.operators import Arithmetic
from leantensor.graph.operators.dtypes import value_range
from leantensor.graph.structure import Value

# A whole step at random is already 3.5 times what rounding to the nearest costs on average.
_MARGIN = 4
# float32 rewrites, such as folding, round weights several times over.
_WIDE_STEPS = 32
# Where an operator takes quantised data, as opposed to zero points.
_QUANTISED_OPERANDS = {
    "DequantizeLinear": (0,),
    "MatMulInteger": (0, 1),
    "ConvInteger": (0, 1),
    "QLinearMatMul": (0, 3),
    "QLinearConv": (0, 3),
}


def types_explain(
    reference: Reference, region: Region, name: str, got: Array, expected: Array
) -> bool:
    """Whether moving each value in the region by one step of its type moves the result as far."""
    gap = _norm(distance(got, expected))
    if is_float(got):
        size = _norm(np.abs(expected.astype(FLOAT64)))
        gap -= _MARGIN * (2 * roundoff(got.dtype) * size + underflow(got.dtype) * got.size**0.5)
    # One draw can cancel by luck, which only a large result averages out.
    for seed in range(2 if got.size > 256 else 8):
        if gap <= 0:
            return True
        moved = _run_nudged(reference, region, name, np.random.default_rng(seed))
        if np.shape(moved) == got.shape and gap <= _MARGIN * _norm(distance(moved, got)):
            return True
    return False


def may_tip(step: Step, twin: Step) -> bool:
    """Whether this is the original's own discrete node, which any rounding before it can tip."""
    is_discrete = rounding.arithmetic_of(step) is Arithmetic.DISCRETE or not all(
        map(is_float, step.written.values())
    )
    ours, theirs = ({x.name: x for x in each.node.proto.attribute} for each in (step, twin))
    return is_discrete and step.node.op_type == twin.node.op_type and ours == theirs


def _norm(gaps: Array) -> float:
    return math.sqrt(np.square(gaps[np.isfinite(gaps)]).sum())


def _run_nudged(reference: Reference, region: Region, name: str, rng: np.random.Generator) -> Value:
    walk = reference.walk(*region.piece(name))
    for step in walk:
        if step.doubt:
            return None
        step.operands = [_nudge(step, position, rng) for position in range(len(step.operands))]
        reference.compute(region.graph, step)
        walk.live.update(step.written)
    return walk.live.get(name)


def _nudge(step: Step, position: int, rng: np.random.Generator) -> Value:
    value = step.operands[position]
    if is_quantised(value) and position in _QUANTISED_OPERANDS.get(step.node.op_type, ()):
        moved = value.astype(np.int32) + rng.choice([-1, 1], value.shape)
        return np.asarray(np.clip(moved, *value_range(value.dtype))).astype(value.dtype)
    # An exponent or a Resize's scales are settings, which no conversion rounds.
    if not is_float(value) or (position and step.node.op_type in ("Pow", "Resize")):
        return value
    size = 2 * roundoff(value.dtype) * (_WIDE_STEPS if value.itemsize >= 4 else 1)
    with np.errstate(all="ignore"):
        moved = rounding.jitter(value, size, rng)
        moved = np.asarray(moved + rng.choice([-1, 1], value.shape) * underflow(value.dtype))
        moved = moved.astype(value.dtype)
    return np.where(np.isfinite(moved), moved, value)
