"""`IndexedSlices`: some rows of a dense array."""

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from leantensor.arrays.dtypes import INT64, DType
from leantensor.arrays.views import kept
from leantensor.dispatch.front_ends import is_traced
from leantensor.sparse import interop
from leantensor.sparse.base import (
    SparseArray,
    check_in_range,
    checked_indices,
    checked_shape,
    checked_values,
    read_only,
)
from leantensor.sparse.stored import Shape
from leantensor.sparse.tensor import SparseTensor


class IndexedSlices(SparseArray):
    """An immutable array whose row `indices[i]` is `values[i]`, and whose other rows are 0.

    Indices may be unsorted and may repeat; repeated rows add up. With `copy=False` it shares the
    caller's arrays, which must then stay as they are.

    Once `leantensor.jax` is imported it is a pytree. One that JAX has made, or that is made from
    tracers, holds JAX arrays, in which an index outside the rows marks an unused slot.
    """

    _leaves: tuple[Any, ...] | None = None  # JAX's arrays, if it holds those

    def __init__(
        self, values: Any, indices: Any, dense_shape: Sequence[int], *, copy: bool = True
    ) -> None:
        self._shape = checked_shape(dense_shape)
        if is_traced(values) or is_traced(indices):
            self._leaves = _in_jax().leaves_for(values, indices, self._shape)
            return
        rows, self._values = checked_indices(indices), checked_values(values, copy)
        if self._values.shape == (0,) == rows.shape:  # an empty list has no trailing shape
            self._values = self._values.reshape(0, *self._shape[1:])
        check_parts(self._values.shape, rows.shape, self._shape)
        check_in_range(rows, self._shape)
        self._keys = kept((np.array if copy else np.asarray)(rows, INT64, order="C"))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """JAX's arrays come to the host when an operation needs them there."""
            if name not in ("_values", "_keys") or self._leaves is None:
                raise AttributeError(f"'IndexedSlices' object has no attribute {name!r}")
            self._values, self._keys = _in_jax().on_host(self)
            return vars(self)[name]

    @property
    def indices(self) -> Any:
        """The row of each entry, read-only."""
        return read_only(self._keys) if self._leaves is None else _in_jax().indices_of(self)

    @property
    def values(self) -> Any:
        """The stored values, read-only."""
        return super().values if self._leaves is None else self._leaves[0]

    @property
    def dtype(self) -> DType:
        """The dtype of the values."""
        dtype: DType = (self._values if self._leaves is None else self._leaves[0]).dtype
        return dtype

    def coalesce(self) -> Self:
        """The same array with sorted, distinct indices. In JAX, unused slots follow them."""
        return super().coalesce() if self._leaves is None else _in_jax().coalesce(self)

    def to_dense(self) -> Any:
        """A new array, in which the values of repeated indices are added."""
        return super().to_dense() if self._leaves is None else _in_jax().to_dense(self)

    def __repr__(self) -> str:
        if self._leaves is None:
            return super().__repr__()
        values = self._leaves[0]  # a pytree's leaf may be anything
        kind = f"{values.dtype}{list(values.shape)}" if hasattr(values, "dtype") else repr(values)
        return f"IndexedSlices(dense_shape={self._shape}, values={kind})"

    def _apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        is_jax = any(is_traced(x) or getattr(x, "_leaves", None) for x in operands)
        result = _in_jax().operate(function, *operands) if is_jax else None
        return super()._apply(function, operands) if result is None else result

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


def _in_jax() -> Any:
    return importlib.import_module("leantensor.sparse.jax_slices")  # it imports JAX


def check_parts(values: Shape, indices: Shape, dense_shape: Shape) -> None:
    if not dense_shape:
        raise ValueError("dense_shape is (); it must have at least the axis of the rows")
    if len(indices) != 1:
        raise ValueError(f"indices has shape {indices}; it must be 1-D")
    if values != (needed := (*indices, *dense_shape[1:])):
        raise ValueError(
            f"values has shape {values}; with {indices[0]} indices and dense_shape {dense_shape} "
            f"it must be {needed}"
        )
