"""Results follow their input's order in memory, as in NumPy and torch."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array, DType, native

_offer = threading.local()


def memory_order(shape: Sequence[Any], strides: Sequence[Any]) -> tuple[int, ...]:
    """The axes from outermost to innermost. A broadcast array counts as being in C order."""
    axes = range(len(shape))
    moving = [axis for axis in axes if shape[axis] != 1]
    if any(strides[axis] == 0 for axis in moving):
        return tuple(axes)
    ordered = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ordered) if axis in moving else axis for axis in axes)


def merge_axes(axes: Iterable[Sequence[int]]) -> list[tuple[int, ...]]:
    """As few loops as visit the same elements in the same order, outermost first.

    An axis, and a loop, is a size followed by one step for each array.
    """
    loops: list[tuple[int, ...]] = []
    for size, *steps in axes:
        if size == 1:
            continue
        if loops and loops[-1][1:] == tuple(size * step for step in steps):
            size *= loops.pop()[0]
        loops.append((size, *steps))
    return loops


def in_order(flat: Array, shape: Sequence[int], order: Sequence[int]) -> Array:
    """A view of `flat` with this shape, whose axes lie in memory in this order."""
    places = sorted(range(len(order)), key=order.__getitem__)
    return flat.reshape([shape[axis] for axis in order]).transpose(places)


def empty_in_order(shape: Sequence[int], order: Sequence[int], dtype: DType) -> Array:
    if list(order) == sorted(order):
        return new_result(shape, dtype)
    return in_order(np.empty(shape, native(dtype)), shape, order)


def new_result(shape: Sequence[int], dtype: DType) -> Array:
    """An empty array in C order: the one that is `offered`, if it fits."""
    room: Array | None = getattr(_offer, "array", None)
    if room is None or room.shape != tuple(shape) or room.dtype != dtype:
        return np.empty(shape, native(dtype))
    _offer.array = None
    return room


@contextmanager
def offered(array: Array) -> Iterator[None]:
    """Let one result on this thread be made in memory that the caller owns, to spare a copy."""
    _offer.array = array
    try:
        yield
    finally:
        _offer.array = None


def order_of(array: Any) -> tuple[int, ...]:
    """`memory_order` of an ndarray or a tensor. Arrays that hide their strides are in C order."""
    if hasattr(array, "stride"):
        return memory_order(array.shape, array.stride())
    return memory_order(array.shape, getattr(array, "strides", [0] * array.ndim))
