"""Masked reductions."""

from typing import Any

from leantensor.arrays.checks import FLOATS, as_number
from leantensor.dispatch.front_ends import standard_for
from leantensor.masked._arguments import NUMBERS, as_axes, as_data, as_mask
from leantensor.masked._declarations import LOGSUMEXP, MOMENTS, REDUCE

Axis = int | tuple[int, ...] | list[int] | None


def sum(x: Any, mask: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The sum of what the mask keeps, over `axis` or all axes. It accumulates in float64.

    Bool and integers are summed exactly and give int64, which wraps; uint64 stays as it is.
    """
    return _reduce(x, mask, axis, keepdims, "sum")


def mean(x: Any, mask: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The mean of what the mask keeps, or 0 if that is nothing. Bool and integers give float64."""
    return _reduce(x, mask, axis, keepdims, "mean")


def max(x: Any, mask: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The largest kept value, or 0 if there is none. NaN wins, and ties share the gradient."""
    return _reduce(x, mask, axis, keepdims, "max")


def min(x: Any, mask: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """The smallest kept value, or 0 if there is none. NaN wins, and ties share the gradient."""
    return _reduce(x, mask, axis, keepdims, "min")


def logsumexp(x: Any, mask: Any, axis: Axis = None, *, keepdims: bool = False) -> Any:
    """log Σ exp of what the mask keeps, without overflow, or 0 if that is nothing."""
    x = as_data(x, "x", beside=[mask])
    axes = as_axes(axis, x.ndim)
    return _shaped(LOGSUMEXP(x, as_mask(mask, x), axes), axes, keepdims)


def moments(
    x: Any, mask: Any, axis: Axis = None, *, keepdims: bool = False, correction: float = 0
) -> tuple[Any, Any]:
    """The mean and variance of what the mask keeps, stable when the mean dwarfs the spread.

    The variance divides by the count less `correction`, and is 0 if that is not positive.
    """
    x = as_data(x, "x", beside=[mask])
    axes, correction = as_axes(axis, x.ndim), as_number("correction", correction)
    means, variances = MOMENTS(x, as_mask(mask, x), axes, correction)
    return _shaped(means, axes, keepdims), _shaped(variances, axes, keepdims)


def _reduce(x: Any, mask: Any, axis: Axis, keepdims: bool, kind: str) -> Any:
    x = as_data(x, "x", NUMBERS if kind in ("sum", "mean") else FLOATS, beside=[mask])
    axes = as_axes(axis, x.ndim)
    return _shaped(REDUCE(x, as_mask(mask, x), axes, kind), axes, keepdims)


def _shaped(result: Any, axes: list[int], keepdims: bool) -> Any:
    return result if keepdims else standard_for(result).squeeze(result, axes)
