"""Linear quantization, and products of quantized tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, DType
from leantensor.graph.operators.axes import spread
from leantensor.graph.operators.registry import operator
from leantensor.graph.operators.standard.casts import convert
from leantensor.graph.operators.standard.convolution import conv
from leantensor.graph.operators.standard.matrices import multiply_by_blocks
from leantensor.graph.structure import numpy_dtype
from leantensor.program.dtypes import is_float, round_to, widen
from leantensor.program.error_models import ARITHMETIC, DISCRETE, QUANTIZES, Attributes
from leantensor.program.manner import current, leaning, to_steps


def _aligned(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A per-tensor, per-axis or blocked scale or zero point, made to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return np.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    return spread(parameter, axis, x.ndim)


@operator("QuantizeLinear", QUANTIZES.but(converts=True, settings=(1, 2)))
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    if zero_point is None:
        zero_point = np.zeros((), numpy_dtype(output_dtype) if output_dtype else np.uint8)
    division = numpy_dtype(precision) if precision else scale.dtype
    if not is_float(division) or division.itemsize == 1:  # A quotient needs a mantissa.
        division = FLOAT32 if is_float(x.dtype) else FLOAT64
    divisor = _aligned(round_to(scale, division), x, axis, block_size)
    steps = widen(np.asarray(round_to(x, division) / divisor), FLOAT32)
    offset = _aligned(zero_point, x, axis, block_size)
    if not is_float(zero_point.dtype):
        # Dividing by a power of two is exact by any formula, so its ties must go to even.
        if (is_exact := np.frexp(widen(divisor, FLOAT32))[0] == 0.5).any():
            steps = np.where(is_exact & (np.abs(steps) % 1 == 0.5), np.rint(steps), steps)
        return to_steps(steps, offset, zero_point.dtype, division)
    steps, offset = leaning(steps, divided_in=division), offset.astype(steps.dtype)
    np.add(steps, offset, out=steps, where=offset != 0)  # Adding zero would turn -0 into 0.
    return convert(steps, zero_point.dtype, saturate=saturate)


def _dequantized_type(inputs: Sequence[Any], attributes: Attributes) -> list[DType]:
    declared = attributes.get("output_dtype")
    return [numpy_dtype(declared) if declared else inputs[1].dtype]


_DEQUANTISES = ARITHMETIC.but(settings=(0, 2), converts=True, levels=(0,))
_INTEGER_PRODUCT = DISCRETE.but(levels=(0, 1), multiplies=True)
_QUANTISED_PRODUCT = QUANTIZES.but(levels=(0, 3), multiplies=True)


@operator("DequantizeLinear", _DEQUANTISES, result_types=_dequantized_type)
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    work: DType,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    result = x.astype(work)
    if zero_point is not None:
        result -= _aligned(zero_point.astype(work), x, axis, block_size)
    result *= _aligned(scale.astype(work), x, axis, block_size)
    return result


@operator("DynamicQuantizeLinear", QUANTIZES)
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    uint8 = np.dtype(np.uint8)
    low, high = x.min(initial=0), x.max(initial=0)
    # The formula divides by zero for an input of zeros, which any scale represents.
    scale = np.asarray((high - low) / 255 if high != low else 1, x.dtype)
    zero_point = to_steps(np.asarray(-low / scale), np.zeros(()), uint8)
    return to_steps(np.asarray(x / scale), zero_point, uint8), scale, zero_point


def _exact_type(depth: int) -> DType:
    """The narrowest type in which BLAS sums `depth` products of 8-bit differences exactly."""
    return FLOAT32 if depth * 255 * 255 <= 2**24 else FLOAT64


def _centred(x: Array, zero_point: Array | None, work: DType) -> Array:
    result = x.astype(work)
    if zero_point is not None:
        result -= zero_point.astype(work)
    return result


def _per_row(parameter: Array, a: Array) -> Array:
    return _aligned(parameter, a, -2) if parameter.ndim <= 1 else parameter


def _matmul_sums(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Array:
    work = FLOAT64 if is_float(a.dtype) or is_float(b.dtype) else _exact_type(a.shape[-1])
    left = _centred(a, None if a_zero is None else _per_row(a_zero, a), work)
    if b.ndim != 2:
        return np.asarray(left @ _centred(b, b_zero, work))
    zeros = np.broadcast_to(0 if b_zero is None else b_zero.reshape(-1), b.shape[1])
    return multiply_by_blocks(left, b, lambda block, columns: _centred(block, zeros[columns], work))


def _wrapped_to_int32(sums: Array) -> Array:
    return sums if current().unrounded else sums.astype(np.int64).astype(np.int32)


@operator("MatMulInteger", _INTEGER_PRODUCT)
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    return _wrapped_to_int32(_matmul_sums(a, b, a_zero, b_zero))


@operator("QLinearMatMul", _QUANTISED_PRODUCT)
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    steps = _matmul_sums(a, b, a_zero, b_zero).astype(FLOAT64, copy=False)
    steps *= _per_row(a_scale, a).astype(FLOAT64) * b_scale.astype(FLOAT64)
    steps /= _per_row(y_scale, steps).astype(FLOAT64)
    offset = _per_row(y_zero, steps)
    if is_float(y_zero.dtype):
        return convert(leaning(steps) + offset.astype(FLOAT64), y_zero.dtype, saturate=1)
    return to_steps(steps, offset, y_zero.dtype)


@operator("ConvInteger", _INTEGER_PRODUCT)
def conv_integer(
    x: Array,
    weights: Array,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sequence[int] | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    work = _exact_type(weights[:1].size)
    sums = conv(
        _centred(x, x_zero, work if is_float(x.dtype) else np.dtype(np.int16)),
        _centred(weights, None if weight_zero is None else _aligned(weight_zero, weights, 0), work),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
        work=work,
    )
    return _wrapped_to_int32(sums)


@operator("QLinearConv", _QUANTISED_PRODUCT)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weights: Array,
    weight_scale: Array,
    weight_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sequence[int] | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    steps = conv_integer(
        x,
        weights,
        x_zero,
        weight_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    ).astype(FLOAT64)
    if bias is not None:
        steps += spread(bias, 1, steps.ndim)
    steps *= _aligned(weight_scale, steps, 1).astype(FLOAT64) * x_scale.item() / y_scale.item()
    return to_steps(steps, y_zero, y_zero.dtype)
