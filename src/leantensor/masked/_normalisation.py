"""Masked softmax, and normalisation by batch, group and instance."""

import math
from collections.abc import Callable
from typing import Any

from leantensor.arrays.checks import as_integer, as_number
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.front_ends import as_kind_of, front_end_of, is_variable, standard_for
from leantensor.masked._arguments import (
    as_axes,
    as_data,
    as_fill,
    as_mask,
    of_dtype,
    without_gradient,
)
from leantensor.masked._declarations import BATCH_NORM, GROUP_NORM, LOG_SOFTMAX, SOFTMAX
from leantensor.masked._reductions import Axis


def softmax(x: Any, mask: Any, axis: Axis = None) -> Any:
    """The softmax of what the mask keeps, over `axis` or all axes. Masked positions give 0."""
    x = as_data(x, "x", beside=[mask])
    return SOFTMAX(x, as_mask(mask, x), as_axes(axis, x.ndim))


def log_softmax(x: Any, mask: Any, axis: Axis = None, *, fill: float = -math.inf) -> Any:
    """The logarithm of `softmax`, without underflow. A slice with nothing kept gives 0.

    Masked positions give `fill`. The default keeps `argmax` and sampling off them; 0 suits a loss
    that multiplies them by 0.
    """
    x = as_data(x, "x", beside=[mask])
    return LOG_SOFTMAX(x, as_mask(mask, x), as_axes(axis, x.ndim), as_fill(fill, dtype_name(x)))


def group_norm(
    x: Any,
    mask: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: int = 1,
    eps: float = 1e-5,
) -> Any:
    """Normalise each item's groups of adjacent channels by their kept elements. Others give 0.

    Args:
        x: Its first axis is the batch.
        weight, bias: One value for each channel.
        axis: The channel axis.
    """
    groups = as_integer("num_groups", num_groups)
    return normalise_groups(x, mask, groups, weight, bias, axis, eps)[0]


def instance_norm(
    x: Any, mask: Any, weight: Any = None, bias: Any = None, *, axis: int = 1, eps: float = 1e-5
) -> Any:
    """`group_norm` with a group for each channel."""
    return normalise_groups(x, mask, None, weight, bias, axis, eps)[0]


def normalise_groups(
    x: Any, mask: Any, groups: int | None, weight: Any, bias: Any, axis: int, eps: float
) -> tuple[Any, Any, Any]:
    """The result, and the mean and variance by item and group. None is a group for each channel."""
    x = as_data(x, "x", beside=[mask, weight, bias])
    (channel,) = as_axes(as_integer("axis", axis), x.ndim)
    if channel == 0:
        raise ValueError(f"axis is {axis}, which is the batch; it must be the channel axis")
    channels = x.shape[channel]
    if groups is not None and (groups < 1 or channels % groups):
        raise ValueError(
            f"num_groups is {groups}; it must be positive and divide the {channels} channels "
            f"along axis {axis}"
        )
    sizes = (channels, 1) if groups is None else (groups, channels // groups)

    def split(array: Any) -> Any:
        if array is None:
            return None
        own = sizes if array.shape[channel] == channels else (1, 1)
        return array.reshape((*array.shape[:channel], *own, *array.shape[channel + 1 :]))

    weight = _per_channel(weight, "weight", x, channel)
    bias = _per_channel(bias, "bias", x, channel)
    arrays = [split(array) for array in (x, as_mask(mask, x), weight, bias)]
    out, mean, variance = GROUP_NORM(*arrays, channel, as_number("eps", eps))
    by_item = (x.shape[0], sizes[0])
    return out.reshape(x.shape), mean.reshape(by_item), variance.reshape(by_item)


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
    rates = checked_rates(momentum, correction)
    out, batch = normalise(x, mask, running_mean, running_var, weight, bias, axis, training, eps)
    if training:
        update_running(running_mean, running_var, batch, *rates)
    return out


def normalise(
    x: Any, mask: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any,
    axis: int, training: bool, eps: float, across_ranks: Callable[..., Any] | None = None,
    *, in_place: bool = True,
) -> tuple[Any, list[Any]]:  # fmt: skip
    """The result, and each channel's mean, variance and count. Nothing is updated.

    `across_ranks` normalises in training, where other processes hold the rest of the batch.
    `in_place` says that the caller will write to the running statistics.
    """
    x = as_data(x, "x", beside=[mask, running_mean, running_var, weight, bias])
    (channel,) = as_axes(as_integer("axis", axis), x.ndim)
    for name, running in (("running_mean", running_mean), ("running_var", running_var)):
        if running is None and not training:
            raise ValueError(f"{name} is None; it is needed when training is False")
        if running is not None and training and in_place:
            _check_writable(running, name, x)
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


def _check_writable(running: Any, name: str, x: Any) -> None:
    front_end = front_end_of(x)
    if not (is_variable(running) or front_end.is_writable(running)):
        hint = "" if front_end.writes else ", or use leantensor.jax.masked.batch_norm"
        raise TypeError(
            f"{name} is updated in place; it must be a writable array of x's kind{hint}"
        )


def checked_rates(momentum: Any, correction: Any) -> tuple[float, float]:
    return as_number("momentum", momentum, most=1), as_number("correction", correction)


def update_running(
    running_mean: Any, running_var: Any, batch: list[Any], momentum: Any, correction: float
) -> None:
    news = moved_statistics(running_mean, running_var, batch, momentum, correction)
    for running, new in zip((running_mean, running_var), news, strict=True):
        if is_variable(running):
            running.assign(new)
        elif running is not None:
            front_end_of(new).assign(running, new)


def moved_statistics(
    running_mean: Any, running_var: Any, batch: list[Any], momentum: Any, correction: float
) -> list[Any]:
    """The running mean and variance after this batch, in its dtype. None stays None."""
    mean, variance, count = batch
    xp, enough = standard_for(mean), count > correction
    unbiased = variance * count / xp.where(enough, count - correction, 1)

    def moved(running: Any, value: Any, counted: Any) -> Any:
        if running is None:
            return None
        old = xp.cast_like(as_kind_of(value, without_gradient(running), "a statistic"), value)
        return xp.where(counted, old * (1 - momentum) + value * momentum, old)

    return [moved(running_mean, mean, count > 0), moved(running_var, unbiased, enough)]


def _per_channel(values: Any, name: str, x: Any, channel: int) -> Any:
    if values is None:
        return None
    array = of_dtype(as_kind_of(x, values, name), name)
    if tuple(array.shape) != (x.shape[channel],):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}; with x of shape {tuple(x.shape)} and "
            f"axis {channel} it must be ({x.shape[channel]},)"
        )
    return array.reshape([size if axis == channel else 1 for axis, size in enumerate(x.shape)])
