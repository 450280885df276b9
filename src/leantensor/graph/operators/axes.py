"""Shape and axis arguments, which older opsets give as attributes and newer ones as inputs."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from leantensor.arrays.axes import normalize_axis_index
from leantensor.arrays.dtypes import Array

Ints: TypeAlias = Array | Sequence[int]


def ints(values: Ints) -> tuple[int, ...]:
    return tuple(values.ravel().tolist() if isinstance(values, np.ndarray) else values)


def positive_axes(axes: Ints | None, ndim: int) -> tuple[int, ...]:
    """The axes counted from the front; all of them if None."""
    if axes is None:
        return tuple(range(ndim))
    return tuple(normalize_axis_index(axis, ndim) for axis in ints(axes))


def along(axis: int, ndim: int, index: slice | Array) -> tuple[slice | Array, ...]:
    """An index that applies `index` to one axis."""
    return (slice(None),) * normalize_axis_index(axis, ndim) + (index,)


def spread(vector: Array, axis: int, ndim: int) -> Array:
    """A view of `vector` that broadcasts along `axis` of an array of rank `ndim`."""
    return vector.reshape(vector.size, *[1] * (ndim - 1 - normalize_axis_index(axis, ndim)))
