"""Gathering and scattering by index. An index out of range raises IndexError."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from leantensor.arrays.axes import normalize_axis_index
from leantensor.arrays.dtypes import Array
from leantensor.graph.operators.attributes import choose
from leantensor.graph.operators.axes import along, spread
from leantensor.graph.operators.registry import Declaration, operator
from leantensor.program.dtypes import is_float, zero
from leantensor.program.error_models import DISCRETE, MOVES, Attributes, Call, ErrorModel, summing
from leantensor.program.hard_cases import REPEATS
from leantensor.program.manner import as_terms


@operator("Gather", MOVES)
def gather(data: Array, indices: Array, *, axis: int) -> Any:
    if data.flags.c_contiguous and data.flags.aligned:
        return np.take(data, indices, axis)
    return data[along(axis, data.ndim, indices)]  # Slower, but take() would copy the table.


def _element_index(indices: Array, axis: int) -> tuple[Array, ...]:
    """Each element's own position, but with `indices` along `axis`."""
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[normalize_axis_index(axis, indices.ndim)] = indices
    return tuple(index)


@operator("GatherElements", MOVES)
def gather_elements(data: Array, indices: Array, *, axis: int) -> Any:
    return data[_element_index(indices, axis)]


@operator("GatherND", MOVES)
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Any:
    rank = indices.ndim - 1
    batch = (spread(np.arange(data.shape[axis]), axis, rank) for axis in range(batch_dims))
    return data[(*batch, *np.moveaxis(indices, -1, 0))]


def _scattering(find_index: Callable[[Call], tuple[Array, ...]]) -> Declaration:
    def most_updates(call: Call) -> float:
        counts = np.zeros(call.inputs[0].shape, np.int64)
        np.add.at(counts, find_index(call), 1)
        return float(counts.max(initial=0))

    def any_writer(call: Call, got: Sequence[Any]) -> Sequence[Any]:
        """Where an index repeats, ONNX does not say which update stays."""
        (ours,), (theirs,), index = call.results, got, find_index(call)
        if np.shape(theirs) != ours.shape:
            return call.results
        is_written = np.zeros(ours.shape, bool)
        np.logical_or.at(is_written, index, theirs[index] == call.inputs[2])
        return [np.where(is_written, theirs, ours).astype(ours.dtype)]

    def declare(attributes: Attributes) -> ErrorModel:
        reduction = attributes.get("reduction", "none")
        if reduction == "none":
            return MOVES.but(closest=any_writer)
        model = MOVES if reduction in ("max", "min") else summing(most_updates)
        return model.but(hard=(REPEATS,))

    return declare


_BY_ELEMENT = _scattering(lambda call: _element_index(call.inputs[1], call.attributes["axis"]))


@operator("Scatter", _BY_ELEMENT)
@operator("ScatterElements", _BY_ELEMENT)
def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none"
) -> Array:
    return _scatter(data, _element_index(indices, axis), updates, reduction)


@operator("ScatterND", _scattering(lambda call: tuple(np.moveaxis(call.inputs[1], -1, 0))))
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scatter(data, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


def _scatter(data: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        return _scatter_mean(data, index, updates)
    result = as_terms(data).copy()
    if reduction == "none":
        result[index] = updates
    else:
        combine: np.ufunc = choose(
            "reduction", reduction, add=np.add, mul=np.multiply, max=np.maximum, min=np.minimum
        )
        combine.at(result, index, as_terms(updates))
    return result


def _scatter_mean(data: Array, index: tuple[Array, ...], updates: Array) -> Array:
    # The mean always fits the type, but the sum need not: Python's integers cannot overflow.
    wide = np.float64 if is_float(data.dtype) else object
    totals = _scatter(data.astype(wide), index, updates.astype(wide), "add")
    counts = np.ones(data.shape, np.int64)
    np.add.at(counts, index, 1)
    return np.asarray(totals / counts if is_float(data.dtype) else totals // counts, data.dtype)


@operator("Compress", MOVES)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition, x, axis)


@operator("NonZero", DISCRETE)
def non_zero(x: Array) -> Array:
    return np.ascontiguousarray(np.argwhere(x != zero(x.dtype)).T, np.int64)


@operator("OneHot", DISCRETE.but(sizes=(1,)), since=11)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    positions = indices.astype(np.int64)
    positions = np.where(positions < 0, positions + int(depth.item()), positions)
    return one_hot_without_wrapping(positions, depth, values, axis=axis)


@operator("OneHot", DISCRETE.but(sizes=(1,)))
def one_hot_without_wrapping(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    classes = spread(np.arange(int(depth.item())), axis, indices.ndim + 1)
    is_hot = np.expand_dims(indices.astype(np.int64), axis) == classes
    return np.where(is_hot, values[1, ...], values[0, ...])
