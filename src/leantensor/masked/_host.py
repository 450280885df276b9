"""Each masked operation and its gradient, on NumPy arrays.

All arrays have one rank: a reduced axis stays, with size 1. Arguments have been checked.
"""

from collections.abc import Sequence

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, DType, accumulator_of, native
from leantensor.arrays.layout import empty_in_order, empty_like
from leantensor.kernels import masked_formulas as formulas
from leantensor.kernels.cpu.histogram import class_histograms
from leantensor.kernels.cpu.masked import sweep
from leantensor.masked._slices import Axes, Slices, divide, in_groups, reduced_shape

quietly = np.errstate(all="ignore")


def _per_slice(x: Array, axes: Axes, dtype: DType) -> Array:
    return np.empty(reduced_shape(x.shape, axes), native(dtype))


def apply(x: Array, mask: Array, fill: float) -> Array:
    apply_into(out := empty_like(x), x, mask, fill)
    return out


def apply_into(out: Array, x: Array, mask: Array, fill: float) -> None:
    for name, other in (("x", x), ("mask", mask)):
        same = (other.ctypes.data, other.strides, other.shape, other.itemsize) == (
            out.ctypes.data,
            out.strides,
            out.shape,
            out.itemsize,
        )
        if not same and np.shares_memory(out, other):
            raise ValueError(f"out overlaps {name}; it must be the same array or apart from it")
    if not out.flags.writeable or (
        out.size and any(n > 1 and not step for n, step in zip(out.shape, out.strides, strict=True))
    ):
        raise ValueError("out is read-only or a broadcast view; it must be writable")
    sweep(
        formulas.COPY,
        x.shape,
        tuple(range(x.ndim)),
        mask,
        x,
        out=out,
        fill=fill,
        work=native(x.dtype),
    )


@quietly
def reduce(x: Array, mask: Array, axes: Axes, kind: str) -> Array:
    result = _per_slice(x, axes, x.dtype)
    for slices in in_groups(x.shape, axes, mask, most=2**17):  # it needs the fewest statistics
        if kind in ("sum", "mean"):
            (total,) = slices.total(formulas.SUM, x)
            if kind == "mean":
                total /= np.maximum(slices.count(), 1)
        else:
            (total,) = slices.total(
                formulas.LARGEST if kind == "max" else formulas.LARGEST_NEGATED, x
            )
            total = np.where(slices.count(), total if kind == "max" else -total, 0)
        slices.part(result)[...] = total
    return result


@quietly
def spread(
    grad: Array, mask: Array, shape: Sequence[int], order: Sequence[int], axes: Axes, kind: str
) -> Array:
    """The gradient of a sum or a mean."""
    out = empty_in_order(shape, order, grad.dtype)
    for slices in in_groups(shape, axes, mask):
        share = slices.part(grad) / slices.count() if kind == "mean" else slices.part(grad)
        slices.fill(out, formulas.SPREAD, statistics=[share], work=accumulator_of(grad.dtype))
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
    return np.where(np.isfinite(shift), rough + shift, rough), np.maximum(
        squares - drift * shift, 0
    )


@quietly
def moments(x: Array, mask: Array, axes: Axes, correction: float) -> tuple[Array, Array]:
    means, variances = _per_slice(x, axes, x.dtype), _per_slice(x, axes, x.dtype)
    for slices in in_groups(x.shape, axes, mask):
        count = slices.count()
        slices.part(means)[...], squares = _mean_and_squares(slices, x, count)
        slices.part(variances)[...] = divide(squares, np.maximum(count - correction, 0))
    return means, variances


@quietly
def moments_gradient(
    mean_grad: Array, variance_grad: Array, x: Array, mask: Array, axes: Axes, correction: float
) -> Array:
    out = empty_like(x)
    for slices in in_groups(x.shape, axes, mask):
        count = slices.count()
        mean = divide(slices.total(formulas.SUM, x)[0], count)
        slope = 2 * divide(slices.part(variance_grad), np.maximum(count - correction, 0))
        slices.fill(
            out, formulas.AFFINE, x, statistics=[mean, slope, slices.part(mean_grad) / count]
        )
    return out


@quietly
def softmax(x: Array, mask: Array, axes: Axes) -> Array:
    out, work = empty_like(x), accumulator_of(x.dtype)
    for slices in in_groups(x.shape, axes, mask):
        (largest,) = slices.total(formulas.LARGEST, x)
        (total,) = slices.total(formulas.EXP_SUM, x, statistics=[largest], work=work)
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
        scale = (1 if weight is None else slices.part(weight)) / np.sqrt(spread + eps)
        shift = 0 if bias is None else slices.part(bias)
        slices.fill(out, formulas.AFFINE, x, statistics=[centre, scale, shift])
    return out, means, variances, counts


@quietly
def batch_norm_gradients(
    grad: Array, x: Array, mask: Array, weight: Array | None, mean: Array, variance: Array,
    axes: Axes, eps: float, from_batch: bool, for_x: bool,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """For `x` (empty unless `for_x`), and in float64 for the weight and the bias."""
    out = empty_like(x) if for_x else np.empty(0, x.dtype)
    weight_grad, bias_grad = _per_slice(x, axes, FLOAT64), _per_slice(x, axes, FLOAT64)
    for slices in in_groups(x.shape, axes, mask):
        centre, count = slices.part(mean), slices.count()
        inverse = np.where(count, 1 / np.sqrt(slices.part(variance) + eps), 0)
        total, dot = slices.total(formulas.CENTRED_DOT, x, grad, statistics=[centre])
        slices.part(weight_grad)[...], slices.part(bias_grad)[...] = dot * inverse, total
        scale = inverse if weight is None else inverse * slices.part(weight)
        if for_x and from_batch:
            statistics = [centre, -scale * inverse**2 * dot / count, -scale * total / count, scale]
            slices.fill(out, formulas.AFFINE_PLUS_SCALED, x, grad, statistics=statistics)
        elif for_x:
            slices.fill(out, formulas.SCALE, grad, statistics=[scale])
    return out, weight_grad, bias_grad


def _loss_and_divisor(
    values: Array, mask: Array, weights: Array, reduction: str
) -> tuple[Slices, Array, Array]:
    (whole,) = in_groups(values.shape, range(values.ndim), mask)
    divisor = np.ones((1,) * values.ndim) if reduction == "sum" else whole.count()
    if reduction == "mean_with_sample_weight":
        (divisor,) = whole.total(formulas.SUM, weights)
    return whole, divide(whole.total(formulas.DOT, values, weights)[0], divisor), divisor


@quietly
def loss(values: Array, mask: Array, weights: Array, reduction: str) -> Array:
    if reduction != "none":
        result = _loss_and_divisor(values, mask, weights, reduction)[1]
        return result.astype(native(values.dtype)).reshape(())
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
        factor = divide(grad.astype(FLOAT64), divisor)
        whole.fill(out, formulas.SCALE, weights, statistics=[factor])
    weights_grad = np.empty(weights.shape if for_weights else 0, weights.dtype)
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
    if np.isnan(thresholds).any():
        raise ValueError(f"thresholds[{np.isnan(thresholds).argmax()}] is nan; it must be a number")
    distinct, places = np.unique(thresholds, return_inverse=True)
    histograms = class_histograms(truth, scores, mask, weights, distinct)
    # Summed from each end: taking one from the total would cancel.
    tn, fn = histograms.cumsum(axis=1)[:, places]
    fp, tp = histograms[:, ::-1].cumsum(axis=1)[:, ::-1][:, places + 1]
    return np.stack([tp, fp, tn, fn])
