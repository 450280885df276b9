"""`SparseTensor`: an n-dimensional array in coordinate form."""

from collections.abc import Sequence
from functools import cached_property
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
from leantensor.sparse.stored import Stored, to_coordinates, to_keys


class SparseTensor(SparseArray):
    """An immutable array that holds `values[i]` at `indices[i]`, and 0 elsewhere.

    `indices` has shape (entries, ndim). They may be unsorted and may repeat; repeated entries add
    up. The shape may have up to 2**63 - 1 elements. With `copy=False` it shares the caller's
    arrays, which must then stay as they are.
    """

    def __init__(
        self, indices: Any, values: Any, dense_shape: Sequence[int], *, copy: bool = True
    ) -> None:
        self._shape, places = checked_shape(dense_shape), checked_indices(indices)
        self._values = checked_values(values, copy)
        if self._values.ndim != 1:
            raise ValueError(f"values has shape {self._values.shape}; it must be 1-D")
        needed = (len(self._values), len(self._shape))
        if places.shape == (0,) == self._values.shape:  # an empty list has no trailing shape
            places = places.reshape(needed)
        if places.shape != needed:
            raise ValueError(
                f"indices has shape {places.shape}; with {needed[0]} values and "
                f"dense_shape {self._shape} it must be {needed}"
            )
        check_in_range(places, self._shape)
        coordinates = places.astype(INT64, copy=False).T
        self._keys = to_keys(coordinates, self._shape)
        if not copy:
            self.__dict__["_coordinates"] = kept(coordinates)

    @cached_property
    def _coordinates(self) -> Array:
        return to_coordinates(self._keys, self._shape)

    @property
    def indices(self) -> Array:
        """The position of each entry, with shape (entries, ndim), read-only."""
        return read_only(self._coordinates.T)

    def to_torch(self) -> Any:
        """A COO tensor that shares this array's memory."""
        return interop.to_torch(self._coordinates, self._values, self._shape)

    @classmethod
    def from_torch(cls, tensor: Any) -> Self:
        """From a sparse CPU tensor of any layout. A COO tensor without dense axes is not copied."""
        coordinates, values = interop.from_torch(tensor)
        if values.ndim == 1:
            return cls(coordinates.T, values, tensor.shape, copy=False)
        shape, rank = tuple(tensor.shape), len(coordinates)
        check_in_range(coordinates.T, shape)
        keys = to_keys(coordinates, shape[:rank])
        return cls._from_stored(Stored.summing(keys, values, shape, rank).by_element())

    def to_scipy(self) -> Any:
        """A SciPy `coo_array` that shares this array's values, read-only."""
        from scipy.sparse import coo_array

        return coo_array((self.values, tuple(self.indices.T)), shape=self._shape)

    @classmethod
    def from_scipy(cls, matrix: Any) -> Self:
        """From a SciPy sparse array or matrix. The values of COO, CSR and CSC are not copied."""
        if not interop.is_scipy_sparse(matrix):
            raise TypeError(f"matrix is a {type(matrix).__name__}; it must be a SciPy sparse array")
        coo = matrix.tocoo(copy=False)
        return cls(np.stack(coo.coords, dtype=INT64).T, coo.data, coo.shape, copy=False)
