"""Masked losses and classification counts."""

from typing import Any, NamedTuple

from leantensor.arrays.checks import FLOATS
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.front_ends import as_kind_of, standard_for
from leantensor.masked._arguments import (
    NUMBERS,
    as_broadcasting,
    as_data,
    as_mask,
    of_dtype,
    without_gradient,
)
from leantensor.masked._declarations import CONFUSION, LOSS

_REDUCTIONS = ("sum", "mean", "sum_over_batch_size", "mean_with_sample_weight", "none")


def reduce_loss(
    values: Any,
    mask: Any = None,
    sample_weight: Any = None,
    reduction: str | None = "sum_over_batch_size",
) -> Any:
    """Reduce the kept losses, each multiplied by its weight, as Keras does.

    Args:
        sample_weight: A number, or an array that broadcasts as a mask does.
        reduction: "sum"; "mean" or "sum_over_batch_size", which divide it by the number kept;
            "mean_with_sample_weight", which divides it by the kept weights' sum; or "none" (or
            None) for the products, with 0 where masked. Dividing by 0 gives 0.
    """
    reduction = "none" if reduction is None else reduction
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}; it must be one of {_REDUCTIONS}")
    values = as_data(values, "values", beside=[mask, sample_weight])
    given = 1.0 if sample_weight is None else sample_weight
    weights = as_broadcasting(given, "sample_weight", values, or_scalar=True)
    return standard_for(values).squeeze(LOSS(values, as_mask(mask, values), weights, reduction), [])


class ConfusionCounts(NamedTuple):
    """True and false positives, and true and false negatives, each shaped like the thresholds."""

    tp: Any
    fp: Any
    tn: Any
    fn: Any


def confusion_counts(
    y_true: Any, y_pred: Any, thresholds: Any, sample_weight: Any = None, mask: Any = None
) -> ConfusionCounts:
    """Count, for each threshold and in one pass, how `y_pred > threshold` meets `y_true != 0`.

    Thresholds may come in any order. Python numbers are rounded to float32 if the predictions are
    float32 or narrower, so that 0.3 ties with 0.3; an array's are taken exactly. A NaN prediction
    is negative. Counts are int64, or float64 with `sample_weight`.
    """
    scores = without_gradient(
        as_data(y_pred, "y_pred", NUMBERS, beside=[y_true, thresholds, sample_weight, mask])
    )
    truth = of_dtype(as_kind_of(scores, without_gradient(y_true), "y_true"), "y_true", NUMBERS)
    if truth.shape != scores.shape:
        raise ValueError(
            f"y_true has shape {tuple(truth.shape)}; it must be y_pred's, {tuple(scores.shape)}"
        )
    mask = None if mask is None else as_mask(mask, scores)
    weights = without_gradient(sample_weight)
    if weights is not None:
        weights = as_broadcasting(weights, "sample_weight", scores, or_scalar=True)
    bounds = of_dtype(
        as_kind_of(scores, without_gradient(thresholds), "thresholds"), "thresholds", NUMBERS
    )
    xp = standard_for(scores)
    if not hasattr(thresholds, "dtype") and dtype_name(scores) in FLOATS[:3]:
        bounds = xp.cast(bounds, "float32")
    counts = CONFUSION(truth, scores, mask, weights, xp.cast(bounds, "float64").reshape(-1))
    return ConfusionCounts(*counts.reshape(4, *bounds.shape))
