"""Convolutions of any rank, as matrix products."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from leantensor.arrays.dtypes import FLOAT32, Array, DType
from leantensor.graph.operators.axes import spread
from leantensor.graph.operators.registry import operator
from leantensor.graph.operators.standard.windows import (
    WindowAxis,
    padding_before,
    pads_automatically,
    per_axis,
    taps,
    window_axes,
)
from leantensor.kernels.cpu.products import Stack, stacked_product
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Call, summing
from leantensor.program.manner import product, suits_our_product

BLOCK_ELEMENTS = 1 << 20
"""The size aimed at for a block of unfolded windows; one row of the output is the least."""
_DEEP = 1024


def _depth(call: Call) -> float:
    return float(math.prod(call.inputs[1].shape[1:]))


def _transposed_depth(call: Call) -> float:
    weights = call.inputs[1]
    return float(len(weights) // call.attributes["group"] * math.prod(weights.shape[2:]))


# Winograd's and Fourier's methods lose a few more digits than a direct sum.
@operator("Conv", summing(_depth, typical=16, multiplies=True))
def conv(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    auto_pad: str,
    group: int,
    work: DType,
    rounded: DType | None = None,
    dilations: Sequence[int] | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    _check_weights(x, weights, kernel_shape, group, channels=weights.shape[1] * group)
    axes = window_axes(
        x.shape[2:],
        weights.shape[2:],
        auto_pad=auto_pad,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    places = math.prod(axis.count for axis in axes)
    if suits_our_product(x, weights, len(x) * weights.size * places, places):
        return _by_kernel(x, weights, bias, axes, work, work if rounded is None else rounded)
    x, depth = widen(x, FLOAT32), math.prod(weights.shape[1:])
    filters = widen(weights, work).reshape(group, len(weights) // group, depth)
    first, *others = axes
    row = math.prod(axis.count for axis in others)
    result = np.empty((len(x), *filters.shape[:2], first.count * row), work)

    # A block ought to stay in the cache, but BLAS packs deep filters anew for each.
    block = 2 * BLOCK_ELEMENTS if depth > _DEEP else BLOCK_ELEMENTS // 2
    rows = max(block // max(group * depth * row, 1), 1)
    samples = max(rows // max(first.count, 1), 1)
    for sample in range(0, len(x), samples):
        batch = slice(sample, sample + samples)
        for start in range(0, first.count, rows):
            part = first.part(start, min(rows, first.count - start))
            target = result[batch, ..., start * row : (start + part.count) * row]
            columns = np.ascontiguousarray(_windows(x[batch], [part, *others], work))
            columns = columns.reshape(len(target), group, depth, part.count * row)
            product(filters, columns, out=target)

    return _add_bias(result.reshape(len(x), len(weights), *(axis.count for axis in axes)), bias)


def _by_kernel(
    x: Array,
    weights: Array,
    bias: Array | None,
    axes: Sequence[WindowAxis],
    work: DType,
    dtype: DType,
) -> Array:
    """Without ever unfolding the windows."""
    windows, groups = _windows(x, axes, x.dtype), (len(x), x.shape[1] // weights.shape[1])
    filters = weights.reshape(groups[1], -1, *weights.shape[1:])
    left = Stack(np.broadcast_to(filters, (len(x), *filters.shape)), 2, weights.ndim - 1)
    right = Stack(windows.reshape(*groups, weights.shape[1], *windows.shape[2:]), 2, len(axes))
    if bias is not None:
        bias = np.broadcast_to(bias.ravel(), (len(x), len(weights))).reshape(math.prod(groups), -1)
    result = stacked_product(left, right, work, dtype, bias)
    return result.reshape(len(x), len(weights), *(axis.count for axis in axes))


def _windows(x: Array, axes: Sequence[WindowAxis], work: DType) -> Array:
    """What each kernel position sees in each window: (sample, channel, *position, *windows)."""
    if all(a.kernel == a.stride == 1 and a.before == 0 and a.count == a.length for a in axes):
        return np.expand_dims(x.astype(work, copy=False), tuple(range(2, x.ndim)))
    spans = [max((a.count - 1) * a.stride + (a.kernel - 1) * a.dilation + 1, 0) for a in axes]
    padded = np.zeros((*x.shape[:2], *spans), work)
    inputs, places = [slice(None)] * 2, [slice(None)] * 2
    for a, span in zip(axes, spans, strict=True):
        first = max(-a.before, 0)
        last = max(min(span - a.before, a.length), first)
        inputs.append(slice(first, last))
        places.append(slice(first + a.before, last + a.before))
    padded[tuple(places)] = x[tuple(inputs)]
    pairs = list(zip(axes, padded.strides[2:], strict=True))
    shape = *x.shape[:2], *(a.kernel for a in axes), *(a.count for a in axes)
    steps = *(a.dilation * n for a, n in pairs), *(a.stride * n for a, n in pairs)
    return as_strided(padded, shape, (*padded.strides[:2], *steps))


@operator("ConvTranspose", summing(_transposed_depth, typical=16, multiplies=True))
def conv_transpose(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sequence[int] | None = None,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    _check_weights(x, weights, kernel_shape, group, channels=len(weights))
    rank = x.ndim - 2
    dilations = per_axis("dilations", dilations, rank, 1)
    strides = per_axis("strides", strides, rank, 1)
    output_padding = per_axis("output_padding", output_padding, rank, 0)
    pads = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)

    # These are the axes of the convolution being transposed: its windows are our input.
    axes = []
    for i, (count, kernel) in enumerate(zip(x.shape[2:], weights.shape[2:], strict=True)):
        full = strides[i] * (count - 1) + (kernel - 1) * dilations[i] + 1 + output_padding[i]
        if output_shape or pads_automatically(auto_pad):
            length = output_shape[i - rank] if output_shape else count * strides[i]
            before = padding_before(max(full - length, 0), auto_pad)
        else:
            length, before = full - pads[i] - pads[i + rank], pads[i]
        after = full - length - before
        axes.append(WindowAxis(length, kernel, strides[i], dilations[i], before, after, count))

    inner, outer = len(weights) // group, weights.shape[1]
    filters = weights.reshape(group, inner, outer, math.prod(weights.shape[2:]))
    filters = np.ascontiguousarray(filters.transpose(3, 0, 2, 1))
    sources = x.reshape(len(x), group, inner, math.prod(x.shape[2:]))
    result = np.zeros((len(x), group * outer, *(axis.length for axis in axes)), x.dtype)
    for position, windows, outputs in taps(axes):
        for source, target in zip(sources, result, strict=True):
            products = product(filters[position], source).reshape(group * outer, *x.shape[2:])
            target[outputs] += products[windows]
    return _add_bias(result, bias)


def _add_bias(result: Array, bias: Array | None) -> Array:
    if bias is not None:
        result += spread(bias.astype(result.dtype, copy=False), 1, result.ndim)
    return result


def _check_weights(
    x: Array, weights: Array, kernel_shape: Sequence[int] | None, group: int, channels: int
) -> None:
    if x.ndim != weights.ndim or x.ndim < 3 or x.shape[1] != channels or len(weights) % group:
        raise ValueError(
            f"weights of shape {weights.shape} in {group} group(s) "
            f"do not fit an input of shape {x.shape}"
        )
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise ValueError(
            f"kernel_shape is {list(kernel_shape)}, but the weights have shape {weights.shape}"
        )
