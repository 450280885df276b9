"""`IndexedSlices`: some rows of a dense array."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import INT64, Array, DType, kind_of
from leantensor.arrays.views import as_numpy
from leantensor.sparse.summing import coalesce_rows


class IndexedSlices:
    """An array of `dense_shape` whose row `indices[i]` is `values[i]`, and whose other rows are 0.

    Indices may repeat, and their rows then add up. It cannot be changed. With `copy=False` it
    shares the caller's arrays, which must then stay as they are.
    """

    def __init__(
        self, values: Any, indices: Any, dense_shape: Sequence[int], *, copy: bool = True
    ) -> None:
        data, rows = as_numpy(values, "values"), as_numpy(indices, "indices")
        self._shape = tuple(map(operator.index, dense_shape))
        if rows.size and kind_of(rows.dtype) != "integer":
            raise TypeError(f"indices has dtype {rows.dtype}; it must hold integers")
        if not self._shape or rows.ndim != 1 or data.shape != (len(rows), *self._shape[1:]):
            raise ValueError(
                f"values has shape {data.shape} and indices {rows.shape}; "
                f"for dense_shape {self._shape} they must be (n, *dense_shape[1:]) and (n,)"
            )
        if rows.size and (rows.min() < 0 or rows.max() >= self._shape[0]):
            position = np.argmax((rows < 0) | (rows >= self._shape[0]))
            raise IndexError(
                f"indices[{position}] is {rows[position]}; it must be in [0, {self._shape[0]})"
            )
        self._values = (data.copy() if copy else data).view()
        self._indices = rows.astype(INT64, copy=copy).view()
        self._values.flags.writeable = self._indices.flags.writeable = False

    @property
    def values(self) -> Array:
        return self._values

    @property
    def indices(self) -> Array:
        return self._indices

    @property
    def dense_shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._values.dtype

    def coalesce(self) -> "IndexedSlices":
        """The same array with sorted, distinct indices."""
        rows, values = coalesce_rows(self._indices, self._values, self._shape[0])
        return IndexedSlices(values, rows, self._shape, copy=False)

    def to_dense(self) -> Array:
        dense, distinct = np.zeros(self._shape, self.dtype), self.coalesce()
        dense[distinct.indices] = distinct.values
        return dense
