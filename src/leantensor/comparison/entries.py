"""What a sparse array means, whatever its layout: sorted, distinct places and their values."""

import bisect
import math
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.blocks import Block
from leantensor.arrays.dtypes import INT64, Array
from leantensor.arrays.views import is_tensor
from leantensor.sparse.base import SparseArray
from leantensor.sparse.interop import is_scipy_sparse, is_torch_sparse, parts_of


class Nonzeros(NamedTuple):
    places: Array  # (entries, leading axes); any further axes are dense, in `values`
    values: Array
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dense_block(self, block: Block) -> Array:
        """A block that is consecutive in C order, as an ndarray."""
        rank = self.places.shape[1]
        origin = [axis.start for axis in block[:rank]]
        last = [axis.stop - 1 for axis in block[:rank]]
        start = bisect.bisect_left(self.places, origin, key=list)
        stop = bisect.bisect_right(self.places, last, key=list)
        dense = np.zeros([1, *(axis.stop - axis.start for axis in block)], self.values.dtype)
        within = (
            np.zeros(stop - start, INT64),
            *(self.places[start:stop] - np.array(origin, INT64)).T,
        )
        dense[within] = self.values[(slice(start, stop), *block[rank:])]
        return dense[0, ...]

    def with_sparse_axes(self, rank: int) -> "Nonzeros":
        moved = self.shape[self.places.shape[1] : rank]
        if not moved:
            return self
        inner = np.indices(moved).reshape(len(moved), -1).T
        places = np.hstack(
            [np.repeat(self.places, len(inner), 0), np.tile(inner, (len(self.places), 1))]
        )
        return Nonzeros(places, self.values.reshape(len(places), *self.shape[rank:]), self.shape)


def is_sparse(value: Any) -> bool:
    return isinstance(value, SparseArray) or is_torch_sparse(value) or is_scipy_sparse(value)


def entries_of(array: Any) -> Nonzeros:
    if isinstance(array, SparseArray):
        return Nonzeros(array._stored.coordinates().T, array._stored.values, array.shape)
    if is_tensor(array):
        coordinates, values = parts_of(array)
        places = coordinates.T
    else:
        coo = array.tocoo()
        places, values = np.stack(coo.coords, axis=1).astype(INT64), coo.data
    distinct, slots = _distinct(places)
    summed = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
    with np.errstate(all="ignore"):
        np.add.at(summed, slots, values)
    return Nonzeros(distinct, summed, tuple(array.shape))


def align(a: Nonzeros, b: Nonzeros) -> tuple[Array, Array, Array]:
    """The places that either stores, and each one's values there."""
    rank = max(a.places.shape[1], b.places.shape[1])
    a, b = a.with_sparse_axes(rank), b.with_sparse_axes(rank)
    if np.array_equal(a.places, b.places):
        return a.places, a.values, b.values
    places, slots = _distinct(np.concatenate([a.places, b.places]))
    x, y = (np.zeros((len(places), *a.shape[rank:]), side.values.dtype) for side in (a, b))
    x[slots[: len(a.places)]], y[slots[len(a.places) :]] = a.values, b.values
    return places, x, y


def _distinct(places: Array) -> tuple[Array, Array]:
    """The distinct rows in order, and where each row went. No flat index, which could overflow."""
    order = np.lexsort(places.T[::-1]) if places.shape[1] else np.arange(len(places))
    ordered = places[order]
    is_new = np.ones(len(places), np.bool_)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    slots = np.empty(len(places), INT64)
    slots[order] = np.cumsum(is_new) - 1
    return ordered[is_new], slots
