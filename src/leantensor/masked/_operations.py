"""Each masked operation and its gradient, on ndarrays or on tensors that stay on their device.

All arrays have one rank: a reduced axis stays, with size 1. Arguments have been checked.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, INT64, DType, accumulator_of, kind_of, named_dtype
from leantensor.arrays.views import dtype_name
from leantensor.kernels import masked_formulas as formulas
from leantensor.masked import _either
from leantensor.masked._either import cast, divide, dtype_of, empty, empty_like, log, summed, where
from leantensor.masked._slices import (
    Array,
    Axes,
    Slices,
    group_axes,
    in_groups,
    reduced_dtype,
    reduced_shape,
)

quietly = np.errstate(all="ignore")


def _per_slice(x: Array, axes: Axes, dtype: DType | None = None) -> Array:
    return empty(x, reduced_shape(x.shape, axes), dtype)


def apply(x: Array, mask: Array, fill: float) -> Array:
    _copy_kept(out := empty_like(x), x, mask, fill)
    return out


def apply_into(out: Array, x: Array, mask: Array, fill: float) -> None:
    for name, other in (("x", x), ("mask", mask)):
        if _either.overlap_partly(out, other):
            raise ValueError(f"out overlaps {name}; it must be the same array or apart from it")
    steps = zip(out.shape, _either.byte_strides(out), strict=True)
    is_broadcast = 0 not in out.shape and any(size > 1 and not step for size, step in steps)
    if is_broadcast or (_either.is_numpy(out) and not out.flags.writeable):
        raise ValueError("out is read-only or a broadcast view; it must be writable")
    _copy_kept(out, x, mask, fill)


def _copy_kept(out: Array, x: Array, mask: Array, fill: float) -> None:
    shape, axes = tuple(x.shape), tuple(range(x.ndim))
    work = dtype_of(x) if kind_of(dtype_of(x)) != "float" else accumulator_of(dtype_of(x))
    _either.sweep(formulas.COPY, shape, axes, mask, x, out=out, fill=fill, work=work)


@quietly
def reduce(x: Array, mask: Array, axes: Axes, kind: str) -> Array:
    result = _per_slice(x, axes, named_dtype(reduced_dtype(dtype_name(x), kind)))
    for slices in in_groups(x.shape, axes, mask, most=2**17):  # it needs the fewest statistics
        if kind_of(dtype_of(result)) == "integer":
            (total,) = slices.total(formulas.INTEGER_SUM, x, work=INT64)
        elif kind in ("sum", "mean"):
            (total,) = slices.total(formulas.SUM, x)
            if kind == "mean":
                total /= slices.count().clip(min=1)
        else:
            (total,) = slices.total(
                formulas.LARGEST if kind == "max" else formulas.LARGEST_NEGATED, x
            )
            total = where(slices.count() != 0, total if kind == "max" else -total, 0)
        slices.part(result)[...] = total
    return result


@quietly
def spread(
    grad: Array, mask: Array, shape: Sequence[int], order: Sequence[int], axes: Axes, kind: str
) -> Array:
    """The gradient of a sum or a mean."""
    out = empty(grad, shape, order=order)
    for slices in in_groups(shape, axes, mask):
        share = slices.part(grad) / slices.count() if kind == "mean" else slices.part(grad)
        slices.fill(out, formulas.SPREAD, statistics=[share], work=accumulator_of(dtype_of(grad)))
    return out


@quietly
def extreme_gradient(grad: Array, x: Array, mask: Array, extremes: Array, axes: Axes) -> Array:
    """Ties share the gradient evenly."""
    out = empty_like(x)
    for slices in in_groups(x.shape, axes, mask):
        extreme = slices.part(extremes)
        (ties,) = slices.total(formulas.EXTREME_COUNT, x, statistics=[extreme, 1])
        slices.fill(out, formulas.AT_EXTREMES, x, statistics=[extreme, slices.part(grad) / ties])
    return out


def _mean_and_squares(slices: Slices, x: Array, count: Array) -> tuple[Array, Array]:
    """Two passes: in one, a mean that dwarfs the spread would cancel it."""
    rough = divide(slices.total(formulas.SUM, x)[0], count)
    drift, squares = slices.total(formulas.DEVIATIONS, x, statistics=[rough])
    shift = divide(drift, count)
    return where(abs(shift) < math.inf, rough + shift, rough), (squares - drift * shift).clip(min=0)


@quietly
def moments(x: Array, mask: Array, axes: Axes, correction: float) -> tuple[Array, Array]:
    means, variances = _per_slice(x, axes), _per_slice(x, axes)
    for slices in in_groups(x.shape, axes, mask):
        count = slices.count()
        slices.part(means)[...], squares = _mean_and_squares(slices, x, count)
        slices.part(variances)[...] = divide(squares, (count - correction).clip(min=0))
    return means, variances


@quietly
def moments_gradient(
    mean_grad: Array, variance_grad: Array, x: Array, mask: Array, axes: Axes, correction: float
) -> Array:
    out = empty_like(x)
    for slices in in_groups(x.shape, axes, mask):
        count = slices.count()
        mean = divide(slices.total(formulas.SUM, x)[0], count)
        slope = 2 * divide(slices.part(variance_grad), (count - correction).clip(min=0))
        slices.fill(
            out, formulas.AFFINE, x, statistics=[mean, slope, slices.part(mean_grad) / count]
        )
    return out


def _largest_and_powers(slices: Slices, x: Array, work: DType) -> tuple[Array, Array]:
    """Each slice's largest value, and the sum of the exponentials of what lies below that."""
    (largest,) = slices.total(formulas.LARGEST, x)
    return largest, slices.total(formulas.EXP_SUM, x, statistics=[largest], work=work)[0]


@quietly
def softmax(x: Array, mask: Array, axes: Axes) -> Array:
    out, work = empty_like(x), accumulator_of(dtype_of(x))
    for slices in in_groups(x.shape, axes, mask):
        largest, total = _largest_and_powers(slices, x, work)
        slices.fill(out, formulas.SOFTMAX, x, statistics=[largest, 1 / total], work=work)
    return out


@quietly
def softmax_gradient(grad: Array, result: Array, mask: Array, axes: Axes) -> Array:
    out = empty_like(result)
    for slices in in_groups(result.shape, axes, mask):
        dot = slices.total(formulas.DOT, result, grad)
        slices.fill(out, formulas.SOFTMAX_GRADIENT, result, grad, statistics=dot)
    return out


@quietly
def log_softmax(x: Array, mask: Array, axes: Axes, fill: float) -> Array:
    out, work = empty_like(x), accumulator_of(dtype_of(x))
    for slices in in_groups(x.shape, axes, mask):
        largest, total = _largest_and_powers(slices, x, work)
        statistics = [largest, 1, -log(total)]
        slices.fill(out, formulas.AFFINE, x, statistics=statistics, work=work, otherwise=fill)
        if fill and not (_either.is_numpy(total) and total.all()):  # empty slices give 0
            _copy_kept(slices.part(out), slices.part(out), total != 0, 0)
    return out


@quietly
def log_softmax_gradient(grad: Array, result: Array, mask: Array, axes: Axes) -> Array:
    out, work = empty_like(result), accumulator_of(dtype_of(result))
    for slices in in_groups(result.shape, axes, mask):
        total = slices.total(formulas.SUM, grad)
        slices.fill(out, formulas.LOG_SOFTMAX_GRADIENT, result, grad, statistics=total, work=work)
    return out


@quietly
def logsumexp(x: Array, mask: Array, axes: Axes) -> Array:
    result = _per_slice(x, axes)
    for slices in in_groups(x.shape, axes, mask):
        largest, total = _largest_and_powers(slices, x, accumulator_of(dtype_of(x)))
        value = where(abs(largest) == math.inf, largest, largest + log(total))
        slices.part(result)[...] = where(total != 0, value, 0)
    return result


@quietly
def logsumexp_gradient(grad: Array, x: Array, mask: Array, axes: Axes) -> Array:
    """From `x` again: the rounded result would spoil the exponentials of large values."""
    out, work = empty_like(x), accumulator_of(dtype_of(x))
    for slices in in_groups(x.shape, axes, mask):
        largest, total = _largest_and_powers(slices, x, work)
        statistics = [largest, slices.part(grad) / total]
        slices.fill(out, formulas.SOFTMAX, x, statistics=statistics, work=work)
    return out


def _groups_and_channels(x: Array, mask: Array, groups: int) -> Iterator[tuple[Slices, Slices]]:
    spanned, spatial = group_axes(x.ndim, groups)
    most = max(1, 2**15 // max(1, x.shape[groups + 1]))
    for slices in in_groups(x.shape, spanned, mask, most):
        yield slices, slices.over(spatial)


@quietly
def group_norm(
    x: Array, mask: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    """The result, then each group's mean and variance in float64. See `group_axes`."""
    out, spanned = empty_like(x), group_axes(x.ndim, groups)[0]
    means, variances = (_per_slice(x, spanned, FLOAT64) for _ in range(2))
    for slices, channels in _groups_and_channels(x, mask, groups):
        centre, spread, count = slices.part(means), slices.part(variances), slices.count()
        centre[...], squares = _mean_and_squares(slices, x, count)
        spread[...] = divide(squares, count)
        scale = (1 if weight is None else slices.part(weight)) / (spread + eps) ** 0.5
        shift = 0 if bias is None else slices.part(bias)
        channels.fill(out, formulas.AFFINE, x, statistics=[centre, scale, shift])
    return out, means, variances


@quietly
def group_norm_gradients(
    grad: Array, x: Array, mask: Array, weight: Array | None, mean: Array, variance: Array,
    groups: int, eps: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """For `x`, and in float64 for the weight and the bias."""
    out, shared = empty_like(x), [0, *group_axes(x.ndim, groups)[1]]
    weight_grad, bias_grad = _per_slice(x, shared, FLOAT64), _per_slice(x, shared, FLOAT64)
    weight_grad[...] = bias_grad[...] = 0
    for slices, channels in _groups_and_channels(x, mask, groups):
        centre, count = slices.part(mean), slices.count()
        inverse = where(count != 0, (slices.part(variance) + eps) ** -0.5, 0)
        total, dot = channels.total(formulas.CENTRED_DOT, x, grad, statistics=[centre])
        slices.part(weight_grad)[...] += summed(dot * inverse, 0)
        slices.part(bias_grad)[...] += summed(total, 0)
        scale = inverse if weight is None else inverse * slices.part(weight)
        slope = -summed(scale * dot, groups + 1) * inverse**2 / count
        statistics = [centre, slope, -summed(scale * total, groups + 1) / count, scale]
        channels.fill(out, formulas.AFFINE_PLUS_SCALED, x, grad, statistics=statistics)
    return out, weight_grad, bias_grad


@quietly
def batch_norm(
    x: Array, mask: Array, weight: Array | None, bias: Array | None,
    mean: Array | None, variance: Array | None, axes: Axes, eps: float,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """The result, then in float64 the mean, variance and count used: the batch's, unless given."""
    out = empty_like(x)
    means, variances, counts = (_per_slice(x, axes, FLOAT64) for _ in range(3))
    for slices in in_groups(x.shape, axes, mask):
        centre, spread, count = map(slices.part, (means, variances, counts))
        count[...] = slices.count()
        if mean is None or variance is None:
            centre[...], squares = _mean_and_squares(slices, x, count)
            spread[...] = divide(squares, count)
        else:
            centre[...], spread[...] = slices.part(mean), slices.part(variance)
        scale = (1 if weight is None else slices.part(weight)) / (spread + eps) ** 0.5
        shift = 0 if bias is None else slices.part(bias)
        slices.fill(out, formulas.AFFINE, x, statistics=[centre, scale, shift])
    return out, means, variances, counts


@quietly
def batch_norm_gradients(
    grad: Array, x: Array, mask: Array, weight: Array | None, mean: Array, variance: Array,
    axes: Axes, eps: float, from_batch: bool, for_x: bool,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """For `x` (empty unless `for_x`), and in float64 for the weight and the bias."""
    out = empty_like(x) if for_x else empty(x, (0,))
    weight_grad, bias_grad = _per_slice(x, axes, FLOAT64), _per_slice(x, axes, FLOAT64)
    for slices in in_groups(x.shape, axes, mask):
        centre, count = slices.part(mean), slices.count()
        inverse = where(count != 0, (slices.part(variance) + eps) ** -0.5, 0)
        total, dot = slices.total(formulas.CENTRED_DOT, x, grad, statistics=[centre])
        slices.part(weight_grad)[...], slices.part(bias_grad)[...] = dot * inverse, total
        scale = inverse if weight is None else inverse * slices.part(weight)
        if for_x and from_batch:
            statistics = [centre, -scale * inverse**2 * dot / count, -scale * total / count, scale]
            slices.fill(out, formulas.AFFINE_PLUS_SCALED, x, grad, statistics=statistics)
        elif for_x:
            slices.fill(out, formulas.SCALE, grad, statistics=[scale])
    return out, weight_grad, bias_grad


@quietly
def batch_statistics(x: Array, mask: Array, axes: Axes) -> tuple[Array, Array, Array]:
    """In float64: the mean, the sum of squares about it, and the count."""
    means, squares, counts = (_per_slice(x, axes, FLOAT64) for _ in range(3))
    for slices in in_groups(x.shape, axes, mask):
        slices.part(counts)[...] = count = slices.count()
        slices.part(means)[...], slices.part(squares)[...] = _mean_and_squares(slices, x, count)
    return means, squares, counts


@quietly
def batch_norm_input_gradient(
    grad: Array, x: Array, mask: Array, weight: Array | None, mean: Array, variance: Array,
    weight_share: Array, bias_share: Array, axes: Axes, eps: float,
) -> Array:  # fmt: skip
    """For an `x` that is part of a batch. A share is the batch's gradient divided by its count."""
    out = empty_like(x)
    for slices in in_groups(x.shape, axes, mask):
        inverse = (slices.part(variance) + eps) ** -0.5
        scale = inverse if weight is None else inverse * slices.part(weight)
        slope = -scale * inverse * slices.part(weight_share)
        statistics = [slices.part(mean), slope, -scale * slices.part(bias_share), scale]
        slices.fill(out, formulas.AFFINE_PLUS_SCALED, x, grad, statistics=statistics)
    return out


def _loss_and_divisor(
    values: Array, mask: Array, weights: Array, reduction: str
) -> tuple[Slices, Array, Array]:
    (whole,) = in_groups(values.shape, range(values.ndim), mask)
    divisor = whole.count() ** (0 if reduction == "sum" else 1)
    if reduction == "mean_with_sample_weight":
        (divisor,) = whole.total(formulas.SUM, weights)
    return whole, divide(whole.total(formulas.DOT, values, weights)[0], divisor), divisor


@quietly
def loss(values: Array, mask: Array, weights: Array, reduction: str) -> Array:
    if reduction != "none":
        result = _loss_and_divisor(values, mask, weights, reduction)[1]
        return cast(result, dtype_of(values)).reshape(())
    (whole,) = in_groups(values.shape, range(values.ndim), mask)
    whole.fill(out := empty_like(values), formulas.PRODUCT, values, weights)
    return out


@quietly
def loss_gradients(
    grad: Array, values: Array, mask: Array, weights: Array, reduction: str, for_weights: bool
) -> tuple[Array, Array]:
    out = empty_like(values)
    if reduction == "none":
        (whole,) = in_groups(values.shape, range(values.ndim), mask)
        whole.fill(out, formulas.PRODUCT, weights, grad)
    else:
        whole, result, divisor = _loss_and_divisor(values, mask, weights, reduction)
        factor = divide(cast(grad, FLOAT64), divisor)
        whole.fill(out, formulas.SCALE, weights, statistics=[factor])
    weights_grad = empty(weights, weights.shape if for_weights else (0,))
    shared = [axis for axis, size in enumerate(weights.shape) if size == 1]
    for slices in in_groups(values.shape, shared, mask) if for_weights else ():
        if reduction == "none":
            (total,) = slices.total(formulas.DOT, values, grad)
        else:
            centre = result if reduction == "mean_with_sample_weight" else 0
            total = (slices.total(formulas.SUM, values)[0] - centre * slices.count()) * factor
        slices.part(weights_grad)[...] = total
    return out, weights_grad


def confusion(
    truth: Array, scores: Array, mask: Array | None, weights: Array | None, thresholds: Array
) -> Array:
    """tp, fp, tn and fn, one row each, for flat float64 thresholds."""
    if (is_nan := thresholds != thresholds).any():
        raise ValueError(f"thresholds[{int((is_nan * 1).argmax())}] is nan; it must be a number")
    below, above = _either.counts_by_side(truth, scores, mask, weights, thresholds)
    counts = empty(below, (4, len(thresholds)))
    counts[0], counts[1], counts[2:] = above[1], above[0], below
    return counts
