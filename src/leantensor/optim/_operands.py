"""What a step works on, and the little that differs between ndarrays and tensors."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, INT32, INT64, Array, DType, accumulator_of
from leantensor.arrays.layout import in_order
from leantensor.arrays.views import address_of, as_numpy, dtype_name
from leantensor.dispatch.devices import Route
from leantensor.kernels.cpu.groups import is_increasing
from leantensor.kernels.stochastic_rounding import Bits
from leantensor.kernels.update_rules import RuleFunctions
from leantensor.sparse.slices import IndexedSlices
from leantensor.sparse.sums import coalesce_rows

_ALIGNMENT = 64  # a row that straddles cache lines costs one more of them
_STATE_DTYPES = {"float16": FLOAT32, "bfloat16": FLOAT32, "float32": FLOAT32, "float64": FLOAT64}


# Gives the arrays' addresses, or None if anything else about them has changed.
Watch: TypeAlias = Callable[[list[Any]], Array | None]


class Gradient(NamedTuple):
    values: Any
    rows: Any  # increasing and in range, perhaps as one row; None if the gradient is dense
    shape: tuple[int, ...]


class Unpacked(NamedTuple):
    gradients: dict[int, Gradient]  # by position, those that are not simply dense arrays
    rows: Array  # an address and a count for each of them that has rows


class OperandLayout(NamedTuple):
    dtype: DType
    strides: tuple[int, ...]  # in bytes
    route: Route


def state_dtype(array: Any, name: str) -> DType:
    """The dtype in which `array` is updated. Raises unless it is one of the four floats."""
    dtype = _STATE_DTYPES.get(dtype_name(array))
    if dtype is None:
        raise TypeError(
            f"{name} has dtype {dtype_name(array)}; it must be one of {', '.join(_STATE_DTYPES)}"
        )
    return dtype


def check_rows(rows: Any, height: int, name: str) -> None:
    if len(rows) and (rows.min() < 0 or rows.max() >= height):
        position = int((((rows < 0) | (rows >= height)) * 1).argmax())
        raise IndexError(
            f"index {position} of {name} is {int(rows[position])}; it must be in [0, {height})"
        )


def sum_duplicates(rows: Array, values: Array, shape: tuple[int, ...], name: str) -> Gradient:
    if not (len(rows) and is_increasing(rows) and rows[0] >= 0 and rows[-1] < shape[0]):
        check_rows(rows, shape[0], name)
        rows, values = coalesce_rows(rows, values, shape[0], accumulator_of(values.dtype))
    return Gradient(values, np.ascontiguousarray(rows, INT64), shape)


def check_no_overlap(
    shape: tuple[int, ...], strides: tuple[int, ...], item: int, name: str
) -> None:
    if _may_overlap(shape, strides, item):
        raise ValueError(
            f"{name} has shape {tuple(shape)} and strides {strides}, so its elements may share "
            "memory; it must be a copy, not an expanded or windowed view"
        )


@lru_cache(maxsize=1024)
def _may_overlap(shape: tuple[int, ...], strides: tuple[int, ...], extent: int) -> bool:
    for step, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and step < extent:
            return 0 not in shape
        extent += step * (size - 1)
    return False


def empty_in_order(shape: Sequence[int], strides: Sequence[int], dtype: DType) -> Array:
    """An aligned array with its axes in the order of `strides`. NumPy asks for huge pages."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    size = math.prod(shape)
    room = np.empty(size + _ALIGNMENT // dtype.itemsize, dtype)
    start = -address_of(room) % _ALIGNMENT // dtype.itemsize
    return in_order(room[start : start + size], shape, order)


class Library:
    """How to handle ndarrays. The PyTorch front end has a subclass for tensors."""

    functions = RuleFunctions(np.sqrt, np.maximum, lambda flag, a, b: a if flag else b)
    bits = Bits(
        lambda x: x.astype(INT32), lambda x: x.view(INT32), lambda x: x.view(FLOAT32), np.where
    )

    def watch(self, arrays: list[Any], varying: list[int]) -> Watch:
        """For arrays that have passed the checks. Those at `varying` may have any length."""

        def layouts(arrays: list[Any]) -> list[object]:
            found: list[object] = [
                isinstance(x, np.ndarray)
                and (type(x), x.shape, x.dtype, x.strides, x.flags.writeable)
                for x in arrays
            ]
            for position in varying:
                found[position] = self.describe(arrays[position])
            return found

        known = layouts(arrays)
        return lambda x: np.array(list(map(address_of, x)), INT64) if layouts(x) == known else None

    def describe(self, array: Any) -> OperandLayout:
        return OperandLayout(array.dtype, array.strides, "cpu")

    def address(self, array: Any) -> int:
        return address_of(array)

    def unpack(self, gradients: list[Any], name: Callable[[int], str]) -> Unpacked:
        positions = [n for n, x in enumerate(gradients) if type(x) is not np.ndarray]
        return self._unpack_each(gradients, positions, name)

    def _unpack_each(
        self, gradients: list[Any], positions: list[int], name: Callable[[int], str]
    ) -> Unpacked:
        found = {n: self.gradient(gradients[n], f"the gradient of {name(n)}") for n in positions}
        listed = [x.rows for x in found.values() if x.rows is not None]
        return Unpacked(found, np.array([(self.address(x), len(x)) for x in listed], INT64))

    def local(self, array: Any) -> Any:
        """The part that this process holds."""
        return array

    def part_for(self, parameter: Any, values: Any, name: str) -> Any:
        """The gradient of the parameter's local part, for a kernel to read."""
        return values

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being recorded."""
        return False

    def check_writable(self, array: Any, name: str) -> None:
        if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a {type(array).__name__}; it must be a NumPy array")
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only; it must be writable")
        check_no_overlap(array.shape, array.strides, array.itemsize, name)

    def gradient(self, given: Any, name: str) -> Gradient:
        """Check a gradient and sum its duplicate rows."""
        if isinstance(given, IndexedSlices):
            state_dtype(given.values, name)
            return sum_duplicates(given.indices, given.values, given.shape, name)
        values = as_numpy(given, name)
        state_dtype(values, name)
        return Gradient(values, None, values.shape)

    def full(self, like: Any, shape: tuple[int, ...], dtype: DType, value: Any) -> Any:
        """A new state for the parameter `like`, that holds a number or a copy of an array."""
        state = empty_in_order(shape, like.strides, dtype)
        state[...] = value
        return state

    def copy(self, array: Any) -> Any:
        return array.copy()

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.astype(dtype, copy=False)

    def round_like(self, array: Any, model: Any) -> Any:
        return array.astype(model.dtype, copy=False)

    def count_up(self, span: slice, like: Any) -> Any:
        """The numbers in `span`, as int64."""
        return np.arange(span.start, span.stop, dtype=INT64)

    def count_below(self, rows: Any, row: int) -> int:
        return int(np.searchsorted(rows, row))

    def counter(self, step: float) -> Any:
        return int(step)

    def saved_state(self, saved: Any, name: str) -> Any:
        """A state from a `state_dict`, as something that can be assigned to an array."""
        return as_numpy(saved, name)

    def written(self, arrays: list[Any]) -> None:
        """Called with the arrays that a step changes."""


NUMPY = Library()
