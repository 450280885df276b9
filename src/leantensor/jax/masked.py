"""`leantensor.masked` with JAX arrays out, under `jit`, `grad` and `vmap`."""

from typing import Any

from leantensor import masked
from leantensor.dispatch.front_ends import ForJax, as_kind_of
from leantensor.jax._wrappers import for_jax
from leantensor.masked import ConfusionCounts
from leantensor.masked._normalisation import checked_rates, moved_statistics, normalise

__all__ = [
    "ConfusionCounts",
    "apply",
    "batch_norm",
    "confusion_counts",
    "group_norm",
    "instance_norm",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "min",
    "moments",
    "non_neg",
    "reduce_loss",
    "softmax",
    "sum",
]

apply = for_jax(masked.apply, "x", __name__)
confusion_counts = for_jax(masked.confusion_counts, "y_pred", __name__)
group_norm = for_jax(masked.group_norm, "x", __name__)
instance_norm = for_jax(masked.instance_norm, "x", __name__)
log_softmax = for_jax(masked.log_softmax, "x", __name__)
logsumexp = for_jax(masked.logsumexp, "x", __name__)
max = for_jax(masked.max, "x", __name__)
mean = for_jax(masked.mean, "x", __name__)
min = for_jax(masked.min, "x", __name__)
moments = for_jax(masked.moments, "x", __name__)
non_neg = for_jax(masked.non_neg, "w", __name__)
reduce_loss = for_jax(masked.reduce_loss, "values", __name__)
softmax = for_jax(masked.softmax, "x", __name__)
sum = for_jax(masked.sum, "x", __name__)


def batch_norm(
    x: Any,
    mask: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: int,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    correction: float = 1,
) -> Any:
    """As `leantensor.masked.batch_norm`, but nothing is updated in place.

    Returns:
        The result. In training with running statistics, `(result, new_mean, new_var)`.
    """
    rates = checked_rates(momentum, correction)
    running = (running_mean, running_var)
    out, batch = normalise(
        ForJax(x), mask, *running, weight, bias, axis, training, eps, in_place=False
    )
    if not training or (running_mean is None and running_var is None):
        return out
    pairs = zip(running, moved_statistics(*running, batch, *rates), strict=True)
    return out, *(
        None if old is None else new.astype(as_kind_of(out, old, "a statistic").dtype)
        for old, new in pairs
    )
