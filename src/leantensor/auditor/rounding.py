"""What rounding can explain at one node.

With `eps` the unit roundoff, `w` the reference, and `d` how far `w` moves when each float input is
scaled by 1 ± eps at random, an element's unit of error is

    eps * (|w| + median |w|) + d + rms(d)

and a node is right if no element is off by more than `limit` units.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, DType
from leantensor.auditor.freedom import attribute
from leantensor.auditor.numerics.deviation import (
    Allowance,
    distance,
    is_float,
    root_mean_square,
    roundoff,
    typical_size,
    underflow,
)
from leantensor.auditor.reference import Step
from leantensor.graph.operators import Arithmetic
from leantensor.graph.structure import Value

# Correct float32 kernels reach about 30 units, and bfloat16 ones posing as float32 over 10,000.
WIDE_LIMIT = 128.0
# Half-precision kernels compute in float32 and round once, and 128 of their units would be 6%.
NARROW_LIMIT = 8.0

# Each element is one operation on its own inputs, so its neighbours' sizes excuse nothing.
POINTWISE = frozenset(
    ["Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "Exp", "Pow", "LeakyRelu", "PRelu"]
)
# Their usual formulas add to 1 or take from it, so even a tiny result carries the rounding of 1.
_ROUNDS_NEAR_ONE = frozenset(
    "Sigmoid Tanh Erf Gelu Softplus Elu Selu Celu Mish Swish HardSigmoid HardSwish LogSoftmax "  # noqa: SIM905
    "Sin Cos Sinh Asinh Acosh Atanh Acos Log ReduceLogSum ReduceLogSumExp LSTM GRU RNN "
    "SoftmaxCrossEntropyLoss".split()
)
# They round a coordinate or a running total, whose error grows with the length of an axis.
_ROUNDS_POSITIONS = frozenset(["Resize", "Upsample", "RoiAlign", "Range", "DFT", "STFT"])
# ONNX defines them with float32 constants, whatever their type.
_HAS_FLOAT32_CONSTANTS = frozenset(["HardSwish", "Gelu"])
_SUMS_AN_AXIS = frozenset(["Softmax", "LogSoftmax", "CumSum", "LpNormalization"])
_SUMS_PLANES = frozenset(
    "InstanceNormalization GroupNormalization LayerNormalization RMSNormalization "  # noqa: SIM905
    "MeanVarianceNormalization".split()
)


def arithmetic_of(step: Step) -> Arithmetic:
    return step.operator.arithmetic if step.operator else Arithmetic.ROUNDS


def limit(step: Step, result: Array) -> float:
    """How many units a correct kernel may be off. Long sums earn more."""
    if result.itemsize < 4:
        return NARROW_LIMIT
    op_type = step.node.op_type
    if op_type in _ROUNDS_POSITIONS:
        return max(WIDE_LIMIT, 4.0 * max((*result.shape, *step.operands[0].shape), default=1))
    arrays = [x for x in step.operands if isinstance(x, np.ndarray)]
    if not (arrays and result.size):
        return WIDE_LIMIT
    if op_type in _SUMS_AN_AXIS:
        terms = float(max(result.shape, default=1))
    elif op_type in _SUMS_PLANES:
        terms = math.prod(arrays[0].shape[2:]) or 1
    elif op_type in ("MatMul", "Gemm"):
        return max(WIDE_LIMIT, (arrays[0].size * arrays[1].size / result.size) ** 0.25)
    elif op_type in ("AveragePool", "LpPool"):
        terms = float(np.prod(np.asarray(attribute(step, "kernel_shape", 1))))
    else:
        terms = arrays[0].size / result.size
    # Equal terms, as in a blank image, all round the same way, so their errors do not cancel.
    drift = terms * _share_of_commonest(arrays[0]) / 8 if terms > WIDE_LIMIT else 0
    return max(WIDE_LIMIT, math.sqrt(terms) + drift)


def _share_of_commonest(array: Array) -> float:
    """Of the elements that change a sum: neither 0 nor infinite."""
    if not (is_float(array) and array.size):
        return 0.0
    sample = array.flat[np.random.default_rng(0).choice(array.size, min(array.size, 4096), False)]
    counts = np.unique(sample[(sample != 0) & np.isfinite(sample)], return_counts=True)[1]
    return float(counts.max(initial=1) - 1) / sample.size


def unit(step: Step, result: Array, dtype: DType, moved: Array | None = None) -> Allowance:
    """One unit of error for a result computed in `dtype`; `moved` is `d`, if it was measured."""
    eps, op_type = roundoff(dtype), step.node.op_type
    if op_type in _HAS_FLOAT32_CONSTANTS:
        eps = max(eps, roundoff(FLOAT32))
    absolute = underflow(dtype)
    if op_type not in POINTWISE:
        absolute += eps * (typical_size(result) + (op_type in _ROUNDS_NEAR_ONE))
        absolute += 0 if moved is None else root_mean_square(moved)
    return Allowance(eps, absolute, moved)


def jitter(array: Array, size: float, rng: np.random.Generator) -> Array:
    """A float64 copy with each element scaled by 1 ± size."""
    factors = np.where(rng.integers(2, size=array.shape, dtype=np.bool_), 1 + size, 1 - size)
    with np.errstate(all="ignore"):
        factors *= array.astype(FLOAT64, copy=False)
    return factors


def sensitivity(step: Step, dtype: DType) -> list[Array | None]:
    """`d` for each result, with inputs rounded as in `dtype`. None where it is not known."""
    if not step.operator:
        return [None] * len(step.node.outputs)
    # A float64 cannot be scaled by its own roundoff, so take a larger step and scale back.
    eps = roundoff(dtype)
    size = max(eps, 2.0**-40)
    moves: list[Array | None] = [None] * len(step.node.outputs)
    try:
        base = step.operator.run_wide(step.operands)[0]
        for shaken in _shaken_operands(step, size, _largest(base)):
            results = step.operator.run_wide(shaken, like=step.operands)[0]
            for position, (a, b) in enumerate(zip(results, base, strict=True)):
                if is_float(b) and a.shape == b.shape:
                    move, known = np.asarray(distance(a, b) * (eps / size)), moves[position]
                    moves[position] = move if known is None else np.fmax(known, move)
    except (ValueError, IndexError, NotImplementedError):
        pass  # the rounding of an input changed a shape, or only another reference can run it
    return [None if x is None else np.where(np.isinf(x), 0, x) for x in moves]


def _shaken_operands(step: Step, size: float, result_size: int) -> Iterator[list[Value]]:
    rng = np.random.default_rng(0)
    if step.node.op_type in POINTWISE:
        # One input at a time: scaling both sides of a - b alike would hide that they cancel.
        for chosen, operand in enumerate(step.operands):
            if is_float(operand):
                shaken = jitter(operand, size, rng)
                yield [shaken if at == chosen else x for at, x in enumerate(step.operands)]
        return
    # One draw can cancel by luck, which only a large result averages out.
    for _ in range(1 if result_size > 256 else 6):
        yield [jitter(x, size, rng) if is_float(x) else x for x in step.operands]


def _largest(values: Sequence[Value]) -> int:
    return max((x.size for x in values if isinstance(x, np.ndarray)), default=0)
