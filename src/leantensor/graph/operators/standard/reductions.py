"""Reductions, scans and selections along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array
from leantensor.graph.operators.axes import Ints, along, ints, positive_axes
from leantensor.graph.operators.registry import operator
from leantensor.graph.operators.standard.elementwise import divide
from leantensor.program.dtypes import is_float, value_range, widen
from leantensor.program.error_models import (
    DISCRETE,
    SELECTS,
    Call,
    ErrorModel,
    reduced_terms,
    summing,
)
from leantensor.program.manner import as_terms, total

Axes: TypeAlias = tuple[int, ...]
Reducer: TypeAlias = Callable[[Array, Axes], Any]

_SUMS = summing(reduced_terms)
_SCANS = summing(lambda call: call.inputs[0].shape[call.inputs[1].item()])


def _reduction(op_type: str, error_model: ErrorModel) -> Callable[[Reducer], Reducer]:
    """Register a function that reduces the given axes to length 1 as a Reduce operator."""

    def register(reducer: Reducer) -> Reducer:
        @operator(op_type, error_model)
        def reduce(
            x: Array, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
        ) -> Array:
            if axes is None or not ints(axes):
                # Even with no axis to reduce, ReduceL1 takes magnitudes, and so on.
                axes = () if noop_with_empty_axes else None
            reduced = tuple(sorted(set(positive_axes(axes, x.ndim))))
            result = np.asarray(reducer(x, reduced))
            return result if keepdims else result.squeeze(reduced)

        return reducer

    return register


@_reduction("ReduceSum", _SUMS)
def _sum(x: Array, axes: Axes) -> Any:
    return total(x, axes)


@_reduction("ReduceMean", _SUMS)
def _mean(x: Array, axes: Axes) -> Any:
    sums = total(x, axes)
    return divide(sums, np.asarray(math.prod(x.shape[axis] for axis in axes), sums.dtype))


@_reduction("ReduceProd", _SUMS.but(sums=False))
def _product(x: Array, axes: Axes) -> Any:
    return np.prod(x, axes, keepdims=True)


@_reduction("ReduceMax", SELECTS)
def reduce_max(x: Array, axes: Axes) -> Any:
    return np.max(x, axes, keepdims=True, initial=value_range(x.dtype)[0])


@_reduction("ReduceMin", SELECTS)
def _min(x: Array, axes: Axes) -> Any:
    return np.min(x, axes, keepdims=True, initial=value_range(x.dtype)[1])


@_reduction("ReduceL1", _SUMS)
def _l1(x: Array, axes: Axes) -> Any:
    return _sum(np.abs(x), axes)


@_reduction("ReduceSumSquare", _SUMS)
def _sum_square(x: Array, axes: Axes) -> Any:
    return _sum(np.square(x), axes)


@_reduction("ReduceL2", _SUMS)
def _l2(x: Array, axes: Axes) -> Any:
    return np.sqrt(_sum_square(_as_float(x), axes))


@_reduction("ReduceLogSum", _SUMS.but(typical=32, near_one=True))
def _log_sum(x: Array, axes: Axes) -> Any:
    return np.log(_sum(x, axes))


@_reduction("ReduceLogSumExp", _SUMS.but(typical=32, near_one=True))
def _log_sum_exp(x: Array, axes: Axes) -> Any:
    x = _as_float(x)
    peak = reduce_max(x, axes)
    shift = np.where(np.isfinite(peak), peak, 0)
    terms = np.asarray(x - shift)
    return _log_sum(np.exp(terms, out=terms), axes) + shift


def _as_float(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(FLOAT64)


def _position(find: Callable[..., Any]) -> Callable[..., Array]:
    def locate(x: Array, *, axis: int, keepdims: int, select_last_index: int = 0) -> Array:
        if select_last_index:
            index = x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
        else:
            index = find(x, axis, keepdims=bool(keepdims))
        return np.asarray(index, np.int64)

    return locate


operator("ArgMax", DISCRETE)(_position(np.argmax))
operator("ArgMin", DISCRETE)(_position(np.argmin))


def _scan(combine: np.ufunc) -> Callable[..., Array]:
    def accumulate(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
        x, dimension = as_terms(x), int(axis.item())
        result = np.full(x.shape, combine.identity, x.dtype)
        source, target = x, result
        if reverse:
            source, target = np.flip(source, dimension), np.flip(target, dimension)
        if exclusive:
            source = source[along(dimension, x.ndim, slice(-1))]
            target = target[along(dimension, x.ndim, slice(1, None))]
        combine.accumulate(source, dimension, dtype=x.dtype, out=target)
        return result

    return accumulate


operator("CumSum", _SCANS)(_scan(np.add))
operator("CumProd", _SCANS)(_scan(np.multiply))


def _in_their_order(call: Call, got: Sequence[Any]) -> Sequence[Any]:
    """Unsorted, the same elements may come in any order, each value with its own index."""
    axis, ours = call.attributes["axis"], call.results
    if call.attributes.get("sorted", 1):
        return ours
    key = 0 if got[1] is None else 1
    if np.shape(got[key]) != ours[key].shape:
        return ours
    ranks = np.argsort(np.argsort(widen(got[key], FLOAT32), axis), axis)
    order = np.take_along_axis(np.argsort(widen(ours[key], FLOAT32), axis), ranks, axis)
    return [x if x is None else np.take_along_axis(x, order, axis) for x in ours]


@operator("TopK", DISCRETE.but(closest=_in_their_order))
def top_k(
    x: Array, k: Array | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    """With `sorted` off any order is allowed, this one included."""
    count, length = int(np.asarray(k).item()), x.shape[axis]
    if not 0 <= count <= length:
        raise ValueError(f"k is {count}, but must be between 0 and {length}")
    keys = widen(x, FLOAT32)
    first = along(axis, x.ndim, slice(count))
    if largest:
        # Sorting the mirror image leaves equal values with the lower index first.
        order = np.argsort(np.flip(keys, axis), axis, kind="stable")
        indices = length - 1 - np.flip(order, axis)[first]
    else:
        indices = np.argsort(keys, axis, kind="stable")[first]
    return np.take_along_axis(x, indices, axis), indices.astype(np.int64)
