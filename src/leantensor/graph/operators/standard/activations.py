"""Activation functions, and the Softmax family."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from leantensor.arrays.axes import normalize_axis_index
from leantensor.arrays.dtypes import FLOAT32, Array, DType
from leantensor.graph.operators.attributes import choose
from leantensor.graph.operators.registry import operator
from leantensor.kernels.cpu import error_function
from leantensor.kernels.cpu.row_softmax import row_softmax
from leantensor.program.dtypes import as_type, widen
from leantensor.program.error_models import ARITHMETIC, DISCRETE, MOVES, NEAR_ONE, Call, normalising
from leantensor.program.manner import sums_plainly, total


@operator("Relu", MOVES)
def relu(x: Array) -> Any:
    wide = widen(x, FLOAT32)  # NumPy is slow in float16.
    return as_type(np.maximum(wide, np.zeros((), wide.dtype)), x.dtype)


@operator("LeakyRelu", ARITHMETIC)
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return prelu(x, np.asarray(alpha, x.dtype))


@operator("PRelu", ARITHMETIC, since=7)
def prelu(x: Array, slope: Array) -> Array:
    result = np.where(x < 0, slope, np.ones((), x.dtype))
    result *= x
    return result


@operator("ThresholdedRelu", DISCRETE)
def thresholded_relu(x: Array, *, alpha: float) -> Array:
    return np.where(widen(x, FLOAT32) > alpha, x, np.zeros((), x.dtype))


@operator("Shrink", ARITHMETIC.but(settings=(0,)))
def shrink(x: Array, *, bias: float, lambd: float) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


@operator("Elu", NEAR_ONE)
def elu(x: Array, *, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@operator("Selu", NEAR_ONE)
def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * elu(x, alpha=alpha)


@operator("Celu", NEAR_ONE)
def celu(x: Array, *, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@operator("Sigmoid", NEAR_ONE)
def sigmoid(x: Array) -> Array:
    # Where exp overflows, the result is below the smallest normal number anyway.
    result: Array = np.negative(x, out=np.empty_like(x))
    np.exp(result, out=result)
    result += 1
    np.reciprocal(result, out=result)
    return result


@operator("HardSigmoid", NEAR_ONE)
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    result: Array = np.multiply(x, alpha, out=np.empty_like(x))
    result += beta
    return np.clip(result, 0, 1, out=result)


@operator("HardSwish", NEAR_ONE.but(float32_constants=True))
def hard_swish(x: Array) -> Array:
    result = hard_sigmoid(x, alpha=1 / 6, beta=0.5)
    result *= x
    return result


@operator("Swish", NEAR_ONE)
def swish(x: Array, *, alpha: float) -> Array:
    result = sigmoid(x if alpha == 1 else np.asarray(alpha * x))
    result *= x
    return result


@operator("SwiGLU", NEAR_ONE)
def swiglu(gate: Array, value: Array, *, alpha: float) -> Any:
    return swish(gate, alpha=alpha) * value


@operator("Softplus", NEAR_ONE)
def softplus(x: Array) -> Any:
    return np.logaddexp(x, 0)


@operator("Softsign", ARITHMETIC)
def softsign(x: Array) -> Any:
    return x / (1 + np.abs(x))


@operator("Mish", NEAR_ONE)
def mish(x: Array) -> Any:
    return x * np.tanh(softplus(x))


@operator("Erf", NEAR_ONE)
def erf(x: Array, *, work: DType, rounded: DType | None = None) -> Array:
    return error_function.erf(x, work if rounded is None else rounded)


@operator("Gelu", NEAR_ONE.but(float32_constants=True))
def gelu(x: Array, *, approximate: str) -> Any:
    if choose("approximate", approximate, tanh=True, none=False):
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        return x * sigmoid(np.asarray(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))
    return error_function.gelu(x)


@operator("GeGLU", NEAR_ONE.but(float32_constants=True))
def geglu(gate: Array, value: Array, *, approximate: str) -> Any:
    return gelu(gate, approximate=approximate) * value


def _axis_length(call: Call) -> float:
    return float(call.inputs[0].shape[call.attributes["axis"]])


def _trailing_length(call: Call) -> float:
    return float(math.prod(call.inputs[0].shape[call.attributes["axis"] :]))


_LEAST_FOR_A_KERNEL = 2**16  # elements
# Its exponentials are approximated.
_SOFTMAX = {"typical": 16, "tabulates": True}
_LOG_SOFTMAX = {"typical": 16, "near_one": True}


@operator("Softmax", normalising(_axis_length, **_SOFTMAX), since=13)
def softmax_node(x: Array, *, axis: int, work: DType, rounded: DType | None = None) -> Array:
    """Attention's scores are a model's largest tensors, so they are not widened first."""
    is_rows = x.size >= _LEAST_FOR_A_KERNEL and axis in (-1, x.ndim - 1)
    if is_rows and x.dtype in (FLOAT32, work) and not sums_plainly():
        return row_softmax(x, work, rounded)
    return softmax(widen(x, work), axis=axis)


def softmax(x: Array, *, axis: int) -> Array:
    result: Array = x - x.max(axis, keepdims=True, initial=-np.inf)
    np.exp(result, out=result)
    result /= total(result, [axis])
    return result


@operator("LogSoftmax", normalising(_axis_length, **_LOG_SOFTMAX), since=13)
def log_softmax(x: Array, *, axis: int) -> Array:
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    result: Array = x - peak
    sums = total(np.exp(result, out=result), [axis])
    np.subtract(x, peak, out=result)
    result -= np.log(sums)
    return result


@operator("Hardmax", DISCRETE, since=13)
def hardmax(x: Array, *, axis: int) -> Array:
    result = np.zeros(x.shape, x.dtype)
    if x.size:
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def _as_rows(x: Array, axis: int) -> Array:
    """Before opset 13 the family treats every axis from `axis` on as one."""
    axis = normalize_axis_index(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _over_trailing_axes(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *, axis: function(_as_rows(x, axis), axis=1).reshape(x.shape)


@operator("Softmax", normalising(_trailing_length, **_SOFTMAX))
def old_softmax(x: Array, *, axis: int, work: DType, rounded: DType | None = None) -> Array:
    return softmax_node(_as_rows(x, axis), axis=1, work=work, rounded=rounded).reshape(x.shape)


operator("LogSoftmax", normalising(_trailing_length, **_LOG_SOFTMAX))(
    _over_trailing_axes(log_softmax)
)
operator("Hardmax", DISCRETE)(_over_trailing_axes(hardmax))
