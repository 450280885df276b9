"""The standard operations in which portable forms are written, besides Python's operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import named_dtype
from leantensor.arrays.views import dtype_name

_SCATTERS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Standard:
    """For a module with NumPy's functions. Dtypes go by name, and reduced axes stay.

    Every framework, and ONNX, has each of these. One whose arrays are immutable or carry
    gradients overrides `scatter` and `constant`.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.where, self.exp, self.log, self.sqrt = (
            module.where,
            module.exp,
            module.log,
            module.sqrt,
        )
        self.isnan, self.broadcast_to = module.isnan, module.broadcast_to

    def constant(self, x: Any) -> Any:
        """`x`, without its gradient."""
        return x

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(named_dtype(dtype), copy=False)

    def full(self, shape: Sequence[Any], value: float, model: Any) -> Any:
        """In `model`'s dtype and on its device."""
        return self.module.full(shape, value, model.dtype)

    def arange(self, count: Any, model: Any) -> Any:
        return self.module.arange(count)

    def integers(self, values: Sequence[int], model: Any) -> Any:
        return self.module.asarray(values)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return self.module.concatenate(parts)

    def cumsum(self, x: Any) -> Any:
        return x.cumsum(0)

    def sum(self, x: Any, axes: Sequence[int]) -> Any:
        return x.sum(tuple(axes), keepdims=True)

    def max(self, x: Any, axes: Sequence[int]) -> Any:
        """Ties share the gradient. Runtimes differ on whether NaN wins."""
        return x.max(tuple(axes), keepdims=True)

    def count(self, flags: Any, shape: Sequence[Any], axes: Sequence[int]) -> Any:
        """How many are set along `axes`, once they are broadcast to `shape`."""
        return self.sum(self.broadcast_to(self.cast(flags, "int64"), shape), axes)

    def squeeze(self, x: Any, axes: Sequence[int]) -> Any:
        return x.squeeze(tuple(axes))[()]

    def at_least(self, x: Any, lowest: int) -> Any:
        return self.module.maximum(x, self.full((), lowest, x))

    def size_from(self, x: Any) -> Any:
        """A one-element integer array, as a size."""
        return x.item()

    def take(self, table: Any, ids: Any, sparse: bool = False, frozen: int = -1) -> Any:
        """`table[ids]`. Row `frozen` gets no gradient; `sparse` asks for a row-sparse one."""
        rows = table[ids]
        if frozen < 0:
            return rows
        return self.where(trailing(ids == frozen, rows.ndim), self.constant(rows), rows)

    def take_along(self, values: Any, positions: Any) -> Any:
        """Along the first axis."""
        return self.module.take_along_axis(values, positions, 0)

    def scatter(self, kind: str, values: Any, ids: Any, count: Any, start: float) -> Any:
        """`count` rows: the "sum", "max" or "min" of `start` and the values that have that id."""
        out = self.full((count, *values.shape[1:]), start, values)
        _SCATTERS[kind].at(out, ids, values)
        return out

    def integer_limits(self, x: Any) -> tuple[int, int]:
        """Of an array that was cast to "int64", which not every framework has."""
        return -(2**63), 2**63 - 1

    def widened(self, x: Any) -> Any:
        """In the type in which it is summed."""
        return self.cast(x, "float32") if dtype_name(x) in ("float16", "bfloat16") else x

    def cast_like(self, x: Any, model: Any) -> Any:
        return self.cast(x, dtype_name(model))

    def divide(self, numerator: Any, denominator: Any) -> Any:
        """0, with a gradient of 0, where there is nothing to divide by."""
        is_zero = denominator == 0
        return self.where(is_zero, 0, numerator / self.where(is_zero, 1, denominator))


def trailing(x: Any, ndim: int) -> Any:
    """With axes of size 1 added at the end, up to `ndim`."""
    return x if x.ndim == ndim else x.reshape((*x.shape, *[1] * (ndim - x.ndim)))
