"""Pooling of any rank: one pass over the input for each kernel position."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.graph.operators.axes import spread
from leantensor.graph.operators.registry import operator
from leantensor.graph.operators.standard.reductions import reduce_max
from leantensor.graph.operators.standard.windows import WindowAxis, taps, window_axes
from leantensor.program.dtypes import as_type, value_range, widen
from leantensor.program.error_models import SELECTS, Call, reduced_terms, summing
from leantensor.program.manner import as_terms, total


def _pool(x: Array, axes: Sequence[WindowAxis], combine: np.ufunc, initial: Any) -> Array:
    result = np.full((*x.shape[:2], *(axis.count for axis in axes)), initial, x.dtype)
    for _, windows, inputs in taps(axes):
        combine(result[windows], x[inputs], out=result[windows])
    return result


@operator("MaxPool", SELECTS)
def max_pool(
    x: Array,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    output_count: int,
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Array | tuple[Array, Array]:
    axes = window_axes(
        x.shape[2:],
        kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    maxima = as_type(_pool(widen(x, FLOAT32), axes, np.maximum, value_range(x.dtype)[0]), x.dtype)
    if output_count == 1:
        return maxima
    return maxima, _locate_maxima(x, maxima, axes, column_major=bool(storage_order))


def _locate_maxima(
    x: Array, maxima: Array, axes: Sequence[WindowAxis], *, column_major: bool
) -> Array:
    """The flat index in `x` of the first maximum of each window."""
    plane = math.prod(x.shape[2:])
    offsets = np.arange(plane).reshape(x.shape[2:], order="F" if column_major else "C")
    indices = np.zeros(maxima.shape, np.int64)
    for _, windows, inputs in reversed(list(taps(axes))):
        values = x[inputs]
        is_maximum = (values == maxima[windows]) | np.isnan(values)
        np.copyto(indices[windows], offsets[inputs], where=is_maximum)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(axes))
    indices += planes * plane
    return indices


def _window_length(call: Call) -> float:
    return float(math.prod(call.attributes["kernel_shape"]))


@operator("AveragePool", summing(_window_length))
def average_pool(
    x: Array,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Array:
    axes = window_axes(
        x.shape[2:],
        kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    divisors = np.ones((), x.dtype)
    for index, axis in enumerate(axes):
        counts = _window_sizes(axis, include_padding=bool(count_include_pad))
        divisors = divisors * spread(counts.astype(x.dtype), index, len(axes))
    result = _pool(as_terms(x), axes, np.add, 0).astype(x.dtype, copy=False)
    result /= divisors
    return result


def _window_sizes(axis: WindowAxis, *, include_padding: bool) -> Array:
    """What `ceil_mode` lets hang over the padding never counts."""
    starts = np.arange(axis.count)[:, None] * axis.stride - axis.before
    positions = starts + np.arange(axis.kernel) * axis.dilation
    if include_padding:
        return np.asarray((positions < axis.length + axis.after).sum(1))
    return np.asarray(((positions >= 0) & (positions < axis.length)).sum(1))


@operator("LpPool", summing(_window_length, typical=32), since=2)
def lp_pool(
    x: Array,
    *,
    auto_pad: str,
    kernel_shape: Sequence[int],
    p: int,
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Any:
    axes = window_axes(
        x.shape[2:],
        kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    return _pool(as_terms(np.abs(x) ** p), axes, np.add, 0).astype(x.dtype) ** (1 / p)


def _spatial_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


@operator("GlobalAveragePool", summing(reduced_terms))
def global_average_pool(x: Array) -> Any:
    return total(x, _spatial_axes(x)) / math.prod(x.shape[2:])


@operator("GlobalMaxPool", SELECTS)
def global_max_pool(x: Array) -> Any:
    return reduce_max(x, _spatial_axes(x))


@operator("GlobalLpPool", summing(reduced_terms, typical=32), since=2)
def global_lp_pool(x: Array, *, p: int) -> Any:
    return total(np.abs(x) ** p, _spatial_axes(x)) ** (1 / p)
