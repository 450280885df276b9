"""`IndexedSlices`: some rows of a dense array."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.arrays.views import kept
from leantensor.sparse import interop
from leantensor.sparse.base import (
    SparseArray,
    check_in_range,
    checked_indices,
    checked_shape,
    checked_values,
    read_only,
)
from leantensor.sparse.tensor import SparseTensor


class IndexedSlices(SparseArray):
    """An immutable array whose row `indices[i]` is `values[i]`, and whose other rows are 0.

    Indices may be unsorted and may repeat; repeated rows add up. With `copy=False` it shares the
    caller's arrays, which must then stay as they are.
    """

    def __init__(
        self, values: Any, indices: Any, dense_shape: Sequence[int], *, copy: bool = True
    ) -> None:
        self._shape, rows = checked_shape(dense_shape), checked_indices(indices)
        self._values = checked_values(values, copy)
        if not self._shape:
            raise ValueError("dense_shape is (); it must have at least the axis of the rows")
        if rows.ndim != 1:
            raise ValueError(f"indices has shape {rows.shape}; it must be 1-D")
        needed = (len(rows), *self._shape[1:])
        if self._values.shape == (0,) == rows.shape:  # an empty list has no trailing shape
            self._values = self._values.reshape(needed)
        if self._values.shape != needed:
            raise ValueError(
                f"values has shape {self._values.shape}; with {len(rows)} indices and "
                f"dense_shape {self._shape} it must be {needed}"
            )
        check_in_range(rows, self._shape)
        self._keys = kept((np.array if copy else np.asarray)(rows, INT64, order="C"))

    @property
    def indices(self) -> Array:
        """The row of each entry, read-only."""
        return read_only(self._keys)

    def to_torch(self) -> Any:
        """A COO tensor with one sparse axis, which shares this array's memory."""
        return interop.to_torch(self._keys[None], self._values, self._shape)

    @classmethod
    def from_torch(cls, tensor: Any) -> Self:
        """From a sparse CPU tensor. A COO tensor with one sparse axis is not copied."""
        coordinates, values = interop.from_torch(tensor)
        if len(coordinates) == 1:
            return cls(values, coordinates[0], tensor.shape, copy=False)
        return cls._from_stored(SparseTensor.from_torch(tensor)._stored.by_row())

    def to_scipy(self) -> Any:
        """A SciPy `coo_array` of the stored rows' elements."""
        return SparseTensor._from_stored(self._stored.by_element()).to_scipy()

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """The rows of a SciPy sparse array that store anything."""
        return cls._from_stored(SparseTensor.from_scipy(matrix)._stored.by_row())
