"""Sequences, which are lists, and optionals, which are their content or None."""

from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.graph.operators.axes import ints
from leantensor.graph.operators.registry import operator
from leantensor.graph.operators.standard.shapes import split_by_sizes
from leantensor.program.error_models import DISCRETE, MOVES


def _position(position: Array, length: int, last: int) -> int:
    index = int(position.item())
    if not -length <= index <= last:
        raise IndexError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@operator("SequenceEmpty", MOVES)
def sequence_empty(*, dtype: int | None = None) -> list[Array]:
    return []


@operator("SequenceConstruct", MOVES)
def sequence_construct(*tensors: Array) -> list[Array]:
    return list(tensors)


@operator("SequenceLength", DISCRETE)
def sequence_length(sequence: list[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt", MOVES)
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


@operator("SequenceInsert", MOVES)
def sequence_insert(
    sequence: list[Array], tensor: Array, position: Array | None = None
) -> list[Array]:
    length = len(sequence)
    index = length if position is None else _position(position, length, length)
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceErase", MOVES)
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    length = len(sequence)
    index = _position(np.array(-1) if position is None else position, length, length - 1)
    return [*sequence[:index], *sequence[index + 1 :]]


@operator("SplitToSequence", MOVES)
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int, keepdims: int
) -> list[Array]:
    if split is None:
        parts = split_by_sizes(x, [1] * x.shape[axis], axis)
        return parts if keepdims else [part.squeeze(axis) for part in parts]
    if split.ndim:
        return split_by_sizes(x, ints(split), axis)
    whole, rest = divmod(x.shape[axis], int(split))
    return split_by_sizes(x, [int(split)] * whole + [rest] * bool(rest), axis)


@operator("ConcatFromSequence", MOVES)
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int) -> Array:
    return np.stack(sequence, axis) if new_axis else np.concatenate(sequence, axis)


@operator("Optional", MOVES)
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@operator("OptionalHasElement", DISCRETE)
def optional_has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@operator("OptionalGetElement", MOVES)
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
