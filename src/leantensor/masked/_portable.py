"""The masked operations in standard operations, which accumulate in float32 or the data's type.

What is masked is replaced before any arithmetic, so that a NaN there reaches no gradient either.
"""

import math
from typing import Any

from leantensor.arrays.views import dtype_name
from leantensor.dispatch.standard import Standard
from leantensor.masked._slices import Array, Axes, group_axes, reduced_dtype, reduced_shape


def _is_set(flags: Array) -> Array:
    return flags if dtype_name(flags) == "bool" else flags != 0


def _kept(xp: Standard, x: Array, mask: Array, otherwise: float = 0) -> Array:
    return xp.where(_is_set(mask), xp.widened(x), otherwise)


def _count(xp: Standard, model: Array, mask: Array, axes: Axes) -> Array:
    return xp.cast_like(xp.count(_is_set(mask), model.shape, axes), model)


def _largest(xp: Standard, x: Array, mask: Array, axes: Axes) -> Array:
    values = _kept(xp, x, mask, -math.inf)
    if any(x.shape[axis] == 0 for axis in axes):
        return xp.full(reduced_shape(x.shape, axes), -math.inf, values)
    return xp.max(values, axes)


def apply(xp: Standard, x: Array, mask: Array, fill: float) -> Array:
    keep = _is_set(mask)
    if dtype_name(x) == "bool":  # few runtimes can choose between two of these
        return x | ~keep if fill else x & keep
    return xp.where(keep, x, xp.full((), fill, x))


def apply_into(xp: Standard, out: Array, x: Array, mask: Array, fill: float) -> None:
    out[slice(None) if out.ndim else ()] = apply(xp, x, mask, fill)


def reduce(xp: Standard, x: Array, mask: Array, axes: Axes, kind: str) -> Array:
    x = xp.cast(x, reduced_dtype(dtype_name(x), kind))
    values = _kept(xp, x, mask)
    if kind == "sum":
        return xp.cast_like(xp.sum(values, axes), x)
    count = _count(xp, values, mask, axes)
    if kind == "mean":
        return xp.cast_like(xp.sum(values, axes) / xp.at_least(count, 1), x)
    extreme = _largest(xp, x, mask, axes) if kind == "max" else -_largest(xp, -x, mask, axes)
    nan_or_zero = xp.sum(xp.where(xp.isnan(values), xp.constant(values), 0), axes)
    return xp.cast_like(xp.where(count == 0, 0, extreme) + nan_or_zero, x)


def _statistics(xp: Standard, values: Array, mask: Array, axes: Axes) -> tuple[Array, Array, Array]:
    """The mean, the sum of squares about it, and the count."""
    count = _count(xp, values, mask, axes)
    mean = xp.sum(values, axes) / xp.at_least(count, 1)
    deviations = _kept(xp, values - mean, mask)
    return mean, xp.sum(deviations * deviations, axes), count


def moments(xp: Standard, x: Array, mask: Array, axes: Axes, correction: float) -> tuple[Any, Any]:
    mean, squares, count = _statistics(xp, _kept(xp, x, mask), mask, axes)
    variance = xp.divide(squares, xp.at_least(count - correction, 0))
    return xp.cast_like(mean, x), xp.cast_like(variance, x)


def _shifted(xp: Standard, x: Array, mask: Array, axes: Axes) -> tuple[Array, Array]:
    """Each slice's largest value, and how far below it each value lies: -inf if masked."""
    largest = _largest(xp, xp.constant(x), mask, axes)
    return largest, _kept(xp, xp.widened(x) - largest, mask, -math.inf)


def softmax(xp: Standard, x: Array, mask: Array, axes: Axes) -> Array:
    powers = xp.exp(_shifted(xp, x, mask, axes)[1])
    total = xp.sum(powers, axes)
    return xp.cast_like(_kept(xp, powers / xp.where(total == 0, 1, total), mask), x)


def log_softmax(xp: Standard, x: Array, mask: Array, axes: Axes, fill: float) -> Array:
    shifted = _shifted(xp, x, mask, axes)[1]
    total = xp.sum(xp.exp(shifted), axes)
    out = _kept(xp, shifted - xp.log(xp.where(total == 0, 1, total)), mask, fill)
    return xp.cast_like(xp.where(total == 0, 0, out), x)


def logsumexp(xp: Standard, x: Array, mask: Array, axes: Axes) -> Array:
    largest, shifted = _shifted(xp, x, mask, axes)
    total = xp.sum(xp.exp(shifted), axes)
    value = largest + xp.log(xp.where(total == 0, 1, total))
    nan_or_zero = xp.sum(xp.where(xp.isnan(kept := _kept(xp, xp.constant(x), mask)), kept, 0), axes)
    value = xp.where(abs(largest) == math.inf, largest + nan_or_zero, value)
    return xp.cast_like(xp.where(total == 0, 0, value), x)


def group_norm(
    xp: Standard, x: Array, mask: Array, weight: Array | None, bias: Array | None,
    groups: int, eps: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    return batch_norm(xp, x, mask, weight, bias, None, None, group_axes(x.ndim, groups)[0], eps)[:3]


def batch_norm(
    xp: Standard, x: Array, mask: Array, weight: Array | None, bias: Array | None,
    mean: Array, variance: Array, axes: Axes, eps: float,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    values = _kept(xp, x, mask)
    if mean is None or variance is None:
        mean, squares, count = _statistics(xp, values, mask, axes)
        variance = squares / xp.at_least(count, 1)
        spread = xp.where(count == 0, 1, variance + eps)
    else:
        mean, variance = xp.cast_like(mean, values), xp.cast_like(variance, values)
        count, spread = _count(xp, values, mask, axes), variance + eps
    scale = (1 if weight is None else xp.cast_like(weight, values)) / xp.sqrt(spread)
    out = (values - mean) * scale
    out = out if bias is None else out + xp.cast_like(bias, values)
    mean, variance, count = (xp.cast(xp.constant(z), "float64") for z in (mean, variance, count))
    return xp.cast_like(_kept(xp, out, mask), x), mean, variance, count


def loss(xp: Standard, values: Array, mask: Array, weights: Array, reduction: str) -> Array:
    kept, axes = _kept(xp, values, mask), range(values.ndim)
    factors = _kept(xp, xp.broadcast_to(xp.cast_like(weights, kept), kept.shape), mask)
    if reduction == "none":
        return xp.cast_like(kept * factors, values)
    total = xp.sum(kept * factors, axes)
    if reduction == "mean_with_sample_weight":
        total = xp.divide(total, xp.sum(factors, axes))
    elif reduction != "sum":
        total = xp.divide(total, _count(xp, kept, mask, axes))
    return xp.cast_like(total, values).reshape(())


def confusion(
    xp: Standard, truth: Array, scores: Array, mask: Array, weights: Array, thresholds: Array
) -> Array:
    shares = (
        xp.full((), 1, xp.arange(0, scores)) if weights is None else xp.cast(weights, "float64")
    )
    shares = shares if mask is None else xp.where(_is_set(mask), shares, 0)
    shares = xp.broadcast_to(shares, scores.shape).reshape(-1, 1)
    true = _is_set(truth).reshape(-1, 1)
    above = xp.cast_like(scores, thresholds).reshape(-1, 1) > thresholds
    cells = (true & above, ~true & above, ~true & ~above, true & ~above)
    return xp.concatenate([xp.sum(xp.where(cell, shares, 0), [0]) for cell in cells])
