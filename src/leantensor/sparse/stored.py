"""The one form in which both sparse types are computed on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.kernels.cpu.key_sets import unite
from leantensor.sparse.sums import coalesce_rows

Shape = tuple[int, ...]
_MOST_KEYS = 2**63 - 1
_MOST_ENTRIES = 2**40


class Stored(NamedTuple):
    """`values[i]` lies at position `keys[i]`, counted in C order over the first `rank` axes.

    The other axes are dense, in `values`. Keys increase, so each position occurs once.
    """

    keys: Array
    values: Array
    shape: Shape
    rank: int

    @classmethod
    def summing(cls, keys: Array, values: Array, shape: Shape, rank: int) -> "Stored":
        """From keys in any order; the values of equal ones are added."""
        return cls(*coalesce_rows(keys, values, count_keys(shape[:rank])), shape, rank)

    def holding(self, values: Array) -> "Stored":
        return self._replace(values=values)

    def coordinates(self) -> Array:
        """One row for each sparse axis."""
        return to_coordinates(self.keys, self.shape[: self.rank])

    def to_dense(self) -> Array:
        dense = np.zeros(self.shape, self.values.dtype)
        dense.reshape(count_keys(self.shape[: self.rank]), *self.shape[self.rank :])[self.keys] = (
            self.values
        )
        return dense

    def by_element(self) -> "Stored":
        """With every axis sparse."""
        if self.rank == len(self.shape):
            return self
        count_keys(self.shape)
        width = math.prod(self.shape[self.rank :])
        keys = self.keys[:, None] * width + np.arange(width if len(self.keys) else 0)
        return Stored(keys.reshape(-1), self.values.reshape(-1), self.shape, len(self.shape))

    def by_row(self) -> "Stored":
        """With only the first axis sparse."""
        if self.rank == 1:
            return self
        width = math.prod(self.shape[1:])
        in_row, columns = np.divmod(self.by_element().keys, max(width, 1))
        rows, slots = np.unique(in_row, return_inverse=True)
        values = np.zeros((len(rows), width), self.values.dtype)
        values[slots, columns] = self.values.reshape(-1)
        return Stored(rows, values.reshape(len(rows), *self.shape[1:]), self.shape, 1)

    def keeps_rows_in(self, shape: Shape) -> bool:
        """Whether broadcasting to `shape` leaves the sparse axes as they are."""
        return len(shape) == len(self.shape) and shape[: self.rank] == self.shape[: self.rank]

    def with_leading_axes(self, ndim: int) -> "Stored":
        return self.by_element()._replace(
            shape=(1,) * (ndim - len(self.shape)) + self.shape, rank=ndim
        )

    def broadcast_to(self, shape: Shape) -> "Stored":
        """Entries are repeated along each sparse axis that grows."""
        if shape == self.shape:
            return self
        if self.keeps_rows_in(shape):
            values = np.broadcast_to(self.values, (len(self.keys), *shape[self.rank :]))
            return Stored(self.keys, values, shape, self.rank)
        source = self.with_leading_axes(len(shape))
        grown = [new if new != old else 1 for old, new in zip(source.shape, shape, strict=True)]
        copies = math.prod(grown) if len(source.keys) else 0
        check_entry_count(len(source.keys) * copies, shape)
        shifts = to_keys(to_coordinates(np.arange(copies), grown), shape)
        keys = (to_keys(source.coordinates(), shape)[:, None] + shifts).reshape(-1)
        return Stored.summing(keys, np.repeat(source.values, copies), shape, len(shape))

    def pick(self, dense: Array) -> Array:
        """What a dense array that broadcasts to this shape holds at the entries."""
        if dense.ndim <= len(self.shape) - self.rank:
            return dense
        spread = dense.reshape((1,) * (len(self.shape) - dense.ndim) + dense.shape)
        places = (
            x if size != 1 else [0]
            for x, size in zip(self.coordinates(), spread.shape, strict=False)
        )
        return np.asarray(spread[tuple(places)])


def align(a: Stored, b: Stored) -> tuple[Stored, Stored]:
    """Both with the keys that either has. They must have one shape."""
    if a.rank != b.rank:
        a, b = a.by_element(), b.by_element()
    if have_same_keys(a, b):
        return a, b._replace(keys=a.keys)
    if all(x.values.ndim == 1 and x.values.itemsize <= 8 for x in (a, b)):
        keys, x, y = unite(a.keys, a.values, b.keys, b.values)
    else:
        flags = [np.ones(len(side.keys), np.bool_) for side in (a, b)]
        keys, in_a, in_b = unite(a.keys, flags[0], b.keys, flags[1])
        x, y = (np.zeros((len(keys), *side.values.shape[1:]), side.values.dtype) for side in (a, b))
        x[in_a], y[in_b] = a.values, b.values
    return Stored(keys, x, a.shape, a.rank), Stored(keys, y, a.shape, a.rank)


def have_same_keys(a: Stored, b: Stored) -> bool:
    x, y = a.keys, b.keys
    return x is y or (np.array_equal(x[:64], y[:64]) and np.array_equal(x, y))


def count_keys(shape: Sequence[int]) -> int:
    # Leaving out empty axes keeps the other axes' strides in range too.
    if math.prod(filter(None, shape)) > _MOST_KEYS:
        raise ValueError(
            f"shape {tuple(shape)} has {math.prod(shape)} elements; at most 2**63 - 1 are allowed"
        )
    return math.prod(shape)


def check_entry_count(count: int, shape: Shape) -> None:
    if count > _MOST_ENTRIES:
        raise MemoryError(f"the result, of shape {shape}, would store {count} entries")


def to_keys(coordinates: Array, shape: Sequence[int]) -> Array:
    count_keys(shape)
    keys = np.zeros(coordinates.shape[1], INT64)
    for along, size in zip(coordinates, shape, strict=True):
        keys *= size
        keys += along
    return keys


def to_coordinates(keys: Array, shape: Sequence[int]) -> Array:
    if len(shape) == 1:
        return keys[None]
    coordinates = np.empty((len(shape), len(keys)), INT64)
    for axis in reversed(range(len(shape))):
        higher = keys // max(shape[axis], 1)  # much faster than divmod
        np.subtract(keys, higher * shape[axis], out=coordinates[axis])
        keys = higher
    return coordinates
