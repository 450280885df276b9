"""Operators on quantised tensors. Each means: dequantise, apply the float operator, quantise."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, DType
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.microsoft.layouts import with_channels_first
from leantensor.graph.operators.standard import activations, pools, quantization
from leantensor.program.error_models import ARITHMETIC, MOVES, QUANTIZES
from leantensor.program.manner import leaning, to_steps

_UNARY = QUANTIZES.but(levels=(0,))
_BINARY = QUANTIZES.but(levels=(0, 3))
_MOST_CONCATENATED = 256


def _real(levels: Array, scale: Array, zero: Array | None) -> Array:
    return quantization.dequantize_linear(levels, scale, zero, work=FLOAT64)


def _size(levels: Array, scale: Array, zero: Array | None) -> Array:
    """How large the terms are for a kernel that scales the level and the zero point apart."""
    offset = 0 if zero is None else abs(zero.item())
    return np.asarray((np.abs(levels.astype(FLOAT64)) + offset) * abs(scale.item()))


def _levels(
    x: Array, scale: Array, zero: Array | None, dtype: DType, terms: Array | None = None
) -> Array:
    """`terms` is the size of what was added to give `x`: its rounding can tip a near-tie too."""
    steps = np.asarray(x / scale.item())
    if terms is not None:
        steps += leaning(np.zeros_like(steps), terms / scale.item()) - leaning(np.zeros(()))
    return to_steps(steps, np.zeros(()) if zero is None else zero.reshape(()), dtype)


@microsoft("QuantizeLinear", QUANTIZES.but(converts=True, settings=(1, 2)))
def quantize_linear(x: Array, scale: Array, zero: Array | None = None, *, axis: int = 1) -> Array:
    return quantization.quantize_linear(x, scale, zero, axis=axis)


@microsoft(
    "DequantizeLinear",
    ARITHMETIC.but(settings=(0, 2), converts=True, levels=(0,)),
    result_types=lambda inputs, _: [inputs[1].dtype],
)
def dequantize_linear(
    x: Array, scale: Array, zero: Array | None = None, *, work: DType, axis: int = 1
) -> Array:
    return quantization.dequantize_linear(x, scale, zero, work=work, axis=axis)


@microsoft("QLinearAdd", _BINARY)
def qlinear_add(
    a: Array,
    a_scale: Array,
    a_zero: Array | None,
    b: Array,
    b_scale: Array,
    b_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
) -> Array:
    left, right = (a, a_scale, a_zero), (b, b_scale, b_zero)
    return _levels(_real(*left) + _real(*right), scale, zero, a.dtype, _size(*left) + _size(*right))


@microsoft("QLinearMul", _BINARY)
def qlinear_mul(
    a: Array,
    a_scale: Array,
    a_zero: Array | None,
    b: Array,
    b_scale: Array,
    b_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
) -> Array:
    return _levels(_real(a, a_scale, a_zero) * _real(b, b_scale, b_zero), scale, zero, a.dtype)


@microsoft("QLinearWhere", QUANTIZES.but(levels=(1, 4)))
def qlinear_where(
    condition: Array,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    chosen = np.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _levels(chosen, scale, zero, a.dtype)


@microsoft("QLinearConcat", QUANTIZES.but(levels=tuple(range(2, 3 * _MOST_CONCATENATED, 3))))
def qlinear_concat(scale: Array, zero: Array, *triples: Array, axis: int) -> Array:
    parts = [_real(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _levels(np.concatenate(parts, axis), scale, zero, zero.dtype)


@microsoft("QLinearLeakyRelu", _UNARY)
def qlinear_leaky_relu(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    alpha: float = float(np.float32(0.01)),
) -> Array:
    result = activations.leaky_relu(_real(x, x_scale, x_zero), alpha=alpha)
    return _levels(result, scale, zero, x.dtype)


@microsoft("QLinearSigmoid", _UNARY)
def qlinear_sigmoid(
    x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array | None = None
) -> Array:
    result = activations.sigmoid(_real(x, x_scale, x_zero))
    return _levels(result, scale, zero, x.dtype, terms=np.ones(()))  # its formulas pass through 1


@microsoft("QLinearSoftmax", _UNARY.but(tabulates=True))
def qlinear_softmax(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array,
    *,
    opset: int,
    axis: int = -1,
) -> Array:
    real = _real(x, x_scale, x_zero)
    if opset < 13:  # every axis from `axis` on counts as one
        real, axis = real.reshape(*x.shape[:axis], np.prod(x.shape[axis:], dtype=int)), -1
    result = activations.softmax(real, axis=axis)
    terms = result * np.sqrt(real.shape[axis])
    return _levels(result, scale, zero, x.dtype, terms).reshape(x.shape)


def _averaged(
    average: Callable[[Array], Array],
    x: tuple[Array, Array, Array | None],
    scale: Array,
    zero: Array | None,
) -> Array:
    return _levels(average(_real(*x)), scale, zero, x[0].dtype, average(_size(*x)))


@microsoft("QLinearAveragePool", _UNARY)
def qlinear_average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    pool = functools.partial(
        pools.average_pool,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return with_channels_first(
        lambda x: _averaged(pool, (x, x_scale, x_zero), scale, zero), x, channels_last
    )


@microsoft("QLinearGlobalAveragePool", _UNARY)
def qlinear_global_average_pool(
    x: Array, x_scale: Array, x_zero: Array, scale: Array, zero: Array, *, channels_last: int = 0
) -> Array:
    axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return qlinear_reduce_mean(x, x_scale, x_zero, scale, zero, axes=axes, keepdims=1)


@microsoft("QLinearReduceMean", _UNARY)
def qlinear_reduce_mean(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Array:
    def mean(x: Array) -> Array:
        return np.asarray(np.mean(x, tuple(axes) or None, keepdims=bool(keepdims)))

    return _averaged(mean, (x, x_scale, x_zero), scale, zero)


@microsoft("QLinearConv", _BINARY.but(multiplies=True))
def qlinear_conv(
    x: Array,
    *parameters: Array,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads}

    def convolve(x: Array) -> Array:
        return quantization.qlinear_conv(
            x, *parameters, auto_pad=auto_pad, group=group, strides=strides, **window
        )

    return with_channels_first(convolve, x, channels_last)


@microsoft("NhwcMaxPool", MOVES)
def nhwc_max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    window: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}

    def pool(x: Array) -> Any:
        return pools.max_pool(
            x,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            kernel_shape=kernel_shape,
            output_count=1,
            **window,
        )

    return with_channels_first(pool, x, channels_last=1)
