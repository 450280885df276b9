"""Products with 8-bit weights, fused with their scaling."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, DType
from leantensor.graph.operators.microsoft.activations import biased
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.standard.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
)
from leantensor.graph.operators.standard.recurrent import RECURRENT, lstm
from leantensor.program.dtypes import round_to, widen
from leantensor.program.error_models import ARITHMETIC, QUANTIZES
from leantensor.program.manner import to_steps


@microsoft(
    "MatMulIntegerToFloat",
    ARITHMETIC.but(pointwise=False, levels=(0, 1), multiplies=True),
    result_types=lambda inputs, _: [inputs[2].dtype],
)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    result = matmul_integer(a, b, a_zero, b_zero).astype(a_scale.dtype)
    result *= a_scale * b_scale
    return biased(result, bias)


# This is the graph that it replaces. Some kernels give each row a scale instead, or none.
@microsoft(
    "DynamicQuantizeMatMul",
    QUANTIZES.but(pointwise=False, levels=(1,), multiplies=True, quantises=(0,)),
)
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    levels, a_scale, a_zero = dynamic_quantize_linear(a)
    a_scale, b_scale = widen(a_scale, FLOAT64), widen(b_scale, FLOAT64)
    result = matmul_integer_to_float(levels, b, a_scale, b_scale, a_zero, b_zero, bias)
    return round_to(result, a.dtype)


@microsoft("QGemm", QUANTIZES.but(levels=(0, 3), multiplies=True))
def quantized_gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array | None = None,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    result = biased(sums.astype(FLOAT64), c)
    result *= alpha * a_scale.item() * b_scale.astype(FLOAT64)
    if y_scale is None:
        return round_to(result, a_scale.dtype)
    y_zero = np.zeros((), a.dtype) if y_zero is None else y_zero
    return to_steps(result / y_scale.item(), y_zero, y_zero.dtype)


def _recurrent_weights(levels: Array, scale: Array, zero: Array, work: DType) -> Array:
    """From (direction, input, gate) to LSTM's (direction, gate, input)."""
    scale, zero = (x.astype(work).reshape(len(levels), 1, -1) for x in (scale, zero))
    return np.asarray((levels.astype(work) - zero) * scale).swapaxes(-1, -2)


def _through_8_bits(x: Array) -> Array:
    return dequantize_linear(*dynamic_quantize_linear(x), work=x.dtype)


# Both of its products are DynamicQuantizeMatMul's, and leave a kernel the same choice.
@microsoft("DynamicQuantizeLSTM", RECURRENT.but(levels=(1, 2), quantises=(0,)))
def dynamic_quantize_lstm(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None,
    lengths: Array | None,
    initial_hidden: Array | None,
    initial_cell: Array | None,
    peepholes: Array | None,
    weight_scale: Array,
    weight_zero: Array,
    recurrence_scale: Array,
    recurrence_zero: Array,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh") * 2,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> Any:
    return lstm(
        _through_8_bits(x),
        _recurrent_weights(weights, weight_scale, weight_zero, x.dtype),
        _recurrent_weights(recurrence, recurrence_scale, recurrence_zero, x.dtype),
        bias,
        lengths,
        initial_hidden,
        initial_cell,
        peepholes,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        fed_back=_through_8_bits,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )
