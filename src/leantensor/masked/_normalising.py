"""Masked softmax and batch normalisation."""

from collections.abc import Callable
from typing import Any

from leantensor.arrays.checks import as_integer, as_number
from leantensor.dispatch.front_ends import as_kind_of, front_end_of
from leantensor.masked._arguments import as_axes, as_data, as_mask, without_gradient
from leantensor.masked._declarations import BATCH_NORM, SOFTMAX
from leantensor.masked._reductions import Axis


def softmax(x: Any, mask: Any, axis: Axis = None) -> Any:
    """The softmax of what the mask keeps, over `axis` or all axes. Masked positions give 0."""
    x = as_data(x, "x")
    return SOFTMAX(x, as_mask(mask, x), as_axes(axis, x.ndim))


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
    """Normalise each channel by the statistics of its kept elements. Masked positions give 0.

    Args:
        running_mean, running_var: One value for each channel. In training they are updated in
            place and may be None. A channel with nothing kept leaves them alone, and one with no
            more than `correction` elements leaves its variance alone.
        axis: The channel axis.
        training: Whether to use the batch's statistics, or the running ones.
        momentum: The batch's share in the running statistics, as in torch.
        correction: `running_var` takes the batch's squares divided by the count less this.
    """
    momentum, correction = (
        as_number("momentum", momentum, most=1),
        as_number("correction", correction),
    )
    out, batch = normalise(x, mask, running_mean, running_var, weight, bias, axis, training, eps)
    if training:
        update_running(running_mean, running_var, batch, momentum, correction)
    return out


def normalise(
    x: Any, mask: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any,
    axis: int, training: bool, eps: float, across_ranks: Callable[..., Any] | None = None,
) -> tuple[Any, list[Any]]:  # fmt: skip
    """The result, and each channel's mean, variance and count. Nothing is updated.

    `across_ranks` normalises in training, where other processes hold the rest of the batch.
    """
    x = as_data(x, "x")
    (channel,) = as_axes(as_integer("axis", axis), x.ndim)
    for name, running in (("running_mean", running_mean), ("running_var", running_var)):
        if running is None and not training:
            raise ValueError(f"{name} is None; it is needed when training is False")
        if running is not None and training and not front_end_of(x).is_writable(running):
            raise TypeError(f"{name} is updated in place; it must be a writable array of x's kind")
    weight, bias = (
        _per_channel(weight, "weight", x, channel),
        _per_channel(bias, "bias", x, channel),
    )
    mean = _per_channel(without_gradient(running_mean), "running_mean", x, channel)
    variance = _per_channel(without_gradient(running_var), "running_var", x, channel)
    given = (None, None) if training else (mean, variance)
    axes = [other for other in range(x.ndim) if other != channel]
    mask, eps = as_mask(mask, x), as_number("eps", eps)
    if across_ranks is None:
        out, *batch = BATCH_NORM(x, mask, weight, bias, *given, axes, eps)
    else:
        out, *batch = across_ranks(x, mask, weight, bias, axes, eps)
    return out, [values.reshape(-1) for values in batch]


def update_running(
    running_mean: Any, running_var: Any, batch: list[Any], momentum: Any, correction: float
) -> None:
    mean, variance, count = batch
    front_end, enough = front_end_of(mean), count > correction
    xp = front_end.standard
    unbiased = variance * count / xp.where(enough, count - correction, 1)
    for running, value, counted in (
        (running_mean, mean, count > 0),
        (running_var, unbiased, enough),
    ):
        if running is not None:
            old = xp.cast_like(xp.constant(running), value)
            new = old * (1 - momentum) + value * momentum
            front_end.assign(running, xp.where(counted, new, old))


def _per_channel(values: Any, name: str, x: Any, channel: int) -> Any:
    if values is None:
        return None
    array = as_data(as_kind_of(x, values, name), name)
    if tuple(array.shape) != (x.shape[channel],):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; with x of shape {tuple(x.shape)} and "
            f"axis {channel} it must be ({x.shape[channel]},)"
        )
    return array.reshape([size if axis == channel else 1 for axis, size in enumerate(x.shape)])
