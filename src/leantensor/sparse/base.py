"""What `SparseTensor` and `IndexedSlices` share: their operators, and NumPy's protocols."""

import numbers
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from leantensor.arrays.dtypes import Array, DType, kind_of, native
from leantensor.arrays.views import as_numpy, kept, refuse_gradient
from leantensor.sparse.interop import KEEPING_GRADIENTS
from leantensor.sparse.protocols import apply_numpy_function, refuse
from leantensor.sparse.stored import Shape, Stored


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        return self._apply(function, (*others, self) if reflected else (self, *others))

    return method


class SparseArray(ABC):
    _values: Array
    _shape: Shape

    @classmethod
    def _from_stored(cls, stored: Stored) -> Self:
        """Without checks or copies."""
        array = cls.__new__(cls)
        array._values, array._shape = stored.values, stored.shape
        array.__dict__.update(_stored=stored, _keys=stored.keys)
        return array

    @cached_property
    def _stored(self) -> Stored:
        rank = len(self._shape) - self._values.ndim + 1
        return Stored.summing(self._keys, self._values, self._shape, rank)

    def _apply(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """What an operator gives."""
        return apply_numpy_function(function, operands, {})

    @property
    @abstractmethod
    def indices(self) -> Array: ...

    _keys: Array  # each entry's position over the sparse axes, as given: in any order

    @property
    def values(self) -> Array:
        """The stored values, read-only."""
        return read_only(self._values)

    @property
    def dense_shape(self) -> Shape:
        """The shape of the array that this stands for."""
        return self._shape

    @property
    def shape(self) -> Shape:
        """The same as `dense_shape`."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of axes of `dense_shape`."""
        return len(self._shape)

    @property
    def dtype(self) -> DType:
        """The dtype of the values."""
        return self._values.dtype

    def coalesce(self) -> Self:
        """The same array with sorted, distinct indices."""
        return self if self._stored.keys is self._keys else self._from_stored(self._stored)

    def to_dense(self) -> Array:
        """A new ndarray, in which the values of repeated indices are added."""
        return self._stored.to_dense()

    def __repr__(self) -> str:
        details = f"dense_shape={self._shape}, dtype={self.dtype}, entries={len(self._values)}"
        return f"{type(self).__name__}({details})"

    __add__, __radd__ = _operator(np.add), _operator(np.add, reflected=True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, reflected=True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, reflected=True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, reflected=True)
    __floordiv__, __rfloordiv__ = (
        _operator(np.floor_divide),
        _operator(np.floor_divide, reflected=True),
    )
    __mod__, __rmod__ = _operator(np.mod), _operator(np.mod, reflected=True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, reflected=True)
    __neg__, __abs__, __round__ = _operator(np.negative), _operator(np.abs), _operator(np.round)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, reflected=True)  # to say why not
    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            refuse(f"np.{ufunc.__name__}.{method}")
        return apply_numpy_function(ufunc, inputs, options)

    def __array_function__(
        self,
        function: Callable[..., Any],
        _: Any,
        arguments: Sequence[Any],
        options: dict[str, Any],
    ) -> Any:
        if function in (np.shape, np.ndim):
            return getattr(self, function.__name__)
        return apply_numpy_function(function, arguments, options)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        refuse("Conversion to an ndarray")

    def __bool__(self) -> NoReturn:
        refuse("A truth value")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, SparseArray | np.ndarray | np.generic | numbers.Number):
            refuse("Elementwise ==")  # identity would pass for an answer
        return NotImplemented


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def checked_shape(dense_shape: Sequence[int]) -> Shape:
    try:
        shape = tuple(map(operator.index, dense_shape))
    except TypeError:
        raise TypeError(
            f"dense_shape is {dense_shape!r}; it must be a sequence of integers"
        ) from None
    if not all(0 <= size < 2**63 for size in shape):
        raise ValueError(f"dense_shape is {shape}; each size must be in [0, 2**63)")
    return shape


def checked_values(values: Any, copy: bool) -> Array:
    refuse_gradient(values, "values", KEEPING_GRADIENTS)
    array = as_numpy(values, "values")
    if kind_of(array.dtype) == "other":
        raise TypeError(
            f"values has dtype {array.dtype}; allowed are float, complex, integer and bool"
        )
    return kept(array.astype(native(array.dtype), copy=copy))


def checked_indices(indices: Any) -> Array:
    array = as_numpy(indices, "indices")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"indices has dtype {array.dtype}; it must hold integers")
    return array


class EntryOutOfRangeError(IndexError, ValueError):
    """It is a bad index, and also a bad argument to a constructor."""


def check_in_range(indices: Array, shape: Shape) -> None:
    """`indices` has a row for each entry, or for one axis a number."""
    columns = indices.T if indices.ndim == 2 else indices[None]
    for axis, (along, size) in enumerate(zip(columns, shape, strict=False)):
        if len(along) and (along.min() < 0 or along.max() >= size):
            entry = int(np.argmax((along < 0) | (along >= size)))
            raise EntryOutOfRangeError(
                f"indices[{entry}] is {indices[entry].tolist()}; on axis {axis} of dense_shape "
                f"{shape} it must be in [0, {size})"
            )
