"""Normalizations. `stash_type` is the least precision for statistics; we never use less."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from leantensor.arrays.axes import normalize_axis_index
from leantensor.arrays.dtypes import Array, DType
from leantensor.graph.operators.axes import spread
from leantensor.graph.operators.registry import Declaration, operator
from leantensor.graph.structure import numpy_dtype
from leantensor.kernels.cpu.instance_norm import instance_norm
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Attributes, Call, Count, ErrorModel, normalising
from leantensor.program.manner import sums_plainly, total

_LEAST_FOR_A_KERNEL = 2**18  # elements


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    """Unlike NumPy's, it does not warn of an empty input."""
    return np.asarray(total(x, axes, stashed=True) / math.prod(x.shape[axis] for axis in axes))


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = _mean(x, axes)
    deviations = x - mean
    return mean, _mean(np.square(deviations, out=deviations), axes)


def _mean_square(x: Array, axis: int) -> Array:
    """The mean of x² over every axis from `axis` on, without an array of squares."""
    axis = normalize_axis_index(axis, x.ndim)
    if sums_plainly():
        return _mean(np.square(x), tuple(range(axis, x.ndim)))
    count = math.prod(x.shape[axis:])
    rows = x.reshape(*x.shape[:axis], count)
    squares = rows[..., None, :] @ rows[..., :, None]
    return np.reshape(squares / count, x.shape[:axis] + (1,) * (x.ndim - axis))


def _standardize(x: Array, axis: int, epsilon: float) -> tuple[Array, Array, Array]:
    """Over every axis from `axis` on. Also gives the mean and the inverse standard deviation."""
    axes = tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))
    mean = _mean(x, axes)
    result = x - mean
    inverse_deviation = 1 / np.sqrt(_mean_square(result, axis) + epsilon)
    result *= inverse_deviation
    return result, mean, inverse_deviation


def _layer_types(inputs: Sequence[Any], attributes: Attributes) -> list[DType]:
    return [inputs[0].dtype, *[numpy_dtype(attributes["stash_type"])] * 2]


def _trailing_length(call: Call) -> float:
    return float(math.prod(call.inputs[0].shape[call.attributes["axis"] :]))


def _group_length(call: Call) -> float:
    x = call.inputs[0]
    return float(math.prod(x.shape[1:]) / max(call.attributes.get("num_groups", x.shape[1]), 1))


def _batch_length(call: Call) -> float:
    is_training = call.attributes.get("training_mode") or len(call.results) > 1
    return float(call.inputs[0].size / max(call.inputs[1].size, 1)) if is_training else 1


def _axes_length(call: Call) -> float:
    x, attributes = call.inputs[0], call.attributes
    axes = [attributes["axis"]] if "axis" in attributes else attributes["axes"] or range(x.ndim)
    return float(math.prod(x.shape[axis] for axis in axes))


def _stashing(terms: Count) -> Declaration:
    """Even on float64 input, a right kernel may keep its statistics in `stash_type`."""
    return lambda attributes: normalising(
        terms, float32_constants=attributes.get("stash_type") != TensorProto.DOUBLE
    )


@operator("LayerNormalization", _stashing(_trailing_length), result_types=_layer_types)
def layer_normalization(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Array, Array, Array]:
    result, mean, inverse_deviation = _standardize(x, axis, epsilon)
    result *= scale
    if bias is not None:
        result += bias
    return result, mean, inverse_deviation


@operator(
    "RMSNormalization",
    _stashing(_trailing_length),
    result_types=lambda inputs, _: [inputs[1].dtype],
)
def rms_normalization(
    x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int
) -> Array:
    result: Array = x / np.sqrt(_mean_square(x, axis) + epsilon)
    result *= scale
    return result


@operator("InstanceNormalization", normalising(_group_length))
def instance_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    epsilon: float,
    work: DType,
    rounded: DType | None = None,
) -> Array:
    is_usual = scale.shape == bias.shape == x.shape[1:2] and not sums_plainly()
    if rounded is not None and x.size >= _LEAST_FOR_A_KERNEL and is_usual:
        return instance_norm(x, scale, bias, epsilon)
    x, scale, bias = (widen(values, work) for values in (x, scale, bias))
    return group_normalization(x, scale, bias, epsilon=epsilon, num_groups=x.shape[1])


@operator("GroupNormalization", _stashing(_group_length), since=21)
def group_normalization(
    x: Array, scale: Array, bias: Array, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Array:
    if x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not divide into {num_groups} groups")
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    result = _standardize(groups, 2, epsilon)[0].reshape(x.shape)
    result *= spread(scale, 1, x.ndim)
    result += spread(bias, 1, x.ndim)
    return result


@operator("GroupNormalization", normalising(_group_length))
def group_normalization_scaled_by_group(
    x: Array, scale: Array, bias: Array, *, epsilon: float, num_groups: int
) -> Array:
    scale, bias = (np.repeat(values, x.shape[1] // num_groups) for values in (scale, bias))
    return group_normalization(x, scale, bias, epsilon=epsilon, num_groups=num_groups)


def _batch_types(inputs: Sequence[Any], attributes: Attributes) -> list[DType]:
    return [inputs[0].dtype, *[inputs[3].dtype] * 4]


@operator("BatchNormalization", normalising(_batch_length), since=14, result_types=_batch_types)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> tuple[Array, ...]:
    statistics: tuple[Array, ...] = ()
    if training_mode:
        axes = (0, *range(1 + mean.ndim, x.ndim))
        batch_mean, batch_variance = (moment.squeeze(axes) for moment in _moments(x, axes))
        running_mean = mean * momentum + batch_mean * (1 - momentum)
        running_variance = variance * momentum + batch_variance * (1 - momentum)
        statistics = running_mean, running_variance, batch_mean, batch_variance
        mean, variance = batch_mean, batch_variance
    shape = scale.shape + (1,) * (x.ndim - 1 - scale.ndim)
    result = x - mean.reshape(shape)
    result *= (scale / np.sqrt(variance + epsilon)).reshape(shape)
    result += bias.reshape(shape)
    return result, *statistics


@operator("BatchNormalization", normalising(_batch_length), since=7, result_types=_batch_types)
def batch_normalization_by_outputs(
    *inputs: Array, epsilon: float, momentum: float, output_count: int, spatial: int = 1
) -> tuple[Array, ...]:
    """Asking for statistics means training. `spatial` shows in the shape of the parameters."""
    training = output_count > 1
    return batch_normalization(*inputs, epsilon=epsilon, momentum=momentum, training_mode=training)


@operator("LRN", ErrorModel())
def local_response_normalization(
    x: Array, *, alpha: float, beta: float, bias: float, size: int
) -> Array:
    squares = np.square(x)
    sums: Array = squares.copy()
    for shift in range(1, (size - 1) // 2 + 1):
        sums[:, shift:] += squares[:, :-shift]
    for shift in range(1, size // 2 + 1):
        sums[:, :-shift] += squares[:, shift:]
    sums *= alpha / size
    sums += bias
    sums **= -beta
    sums *= x
    return sums


@operator("LpNormalization", normalising(_axes_length))
def lp_normalization(x: Array, *, axis: int, p: int) -> Any:
    norm = total(np.abs(x) ** p, [axis]) ** (1 / p)
    return x / np.where(norm == 0, 1, norm)


@operator("MeanVarianceNormalization", normalising(_axes_length))
def mean_variance_normalization(x: Array, *, axes: tuple[int, ...], epsilon: float = 1e-9) -> Any:
    mean, variance = _moments(x, axes or tuple(range(x.ndim)))
    return (x - mean) / (np.sqrt(variance) + epsilon)
