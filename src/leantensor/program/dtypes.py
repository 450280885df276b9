"""Element types: which are floats, how to widen them, and how to round to them once."""

from typing import Any

import ml_dtypes
import numpy as np

from leantensor.arrays.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, DType

_ML_FLOATS = frozenset(
    np.dtype(getattr(ml_dtypes, name))
    for name in dir(ml_dtypes)
    if name.startswith(("float", "bfloat"))
)
_FLOATS = _ML_FLOATS | {FLOAT16, FLOAT32, FLOAT64}
_WITH_HALVES = ({FLOAT16, FLOAT32}, {FLOAT16, FLOAT64})
_WORTH_A_KERNEL = 2**16  # elements


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def dtype_of(value: Any) -> DType | None:
    """The dtype of a tensor; None for a sequence or an empty optional."""
    return value.dtype if isinstance(value, np.ndarray) else None


def widen(value: Any, work: DType) -> Any:
    """Convert a float tensor narrower than `work` to it, and return anything else as it is."""
    dtype = dtype_of(value)
    if dtype is not None and dtype.itemsize < work.itemsize and is_float(dtype):
        return as_type(value, work)
    return value


def round_to(values: Array, dtype: DType) -> Array:
    """Convert to `dtype` with a single rounding to nearest even."""
    if values.dtype == FLOAT64 and dtype in _ML_FLOATS:
        # ml_dtypes goes through float32, which could make a tie out of a value that is none.
        values = _round_to_odd_float32(values)
    return as_type(values, dtype)


def as_type(values: Array, dtype: DType) -> Array:
    """As `astype`, with no needless copy."""
    if values.size >= _WORTH_A_KERNEL and {values.dtype, dtype} in _WITH_HALVES:
        from leantensor.kernels.cpu.halves import converted  # Most runs need no LLVM.

        return converted(values, dtype)
    return values.astype(dtype, copy=False)


def _round_to_odd_float32(values: Array) -> Array:
    """Truncate, and record in the last bit whether anything was lost."""
    nearest = values.astype(FLOAT32)
    overshot = np.abs(nearest) > np.abs(values)
    inexact = (nearest != values) & ~np.isnan(values)
    bits = nearest.view(np.uint32)
    bits -= overshot
    bits |= inexact
    return nearest


def zero(dtype: DType) -> Array:
    """What ONNX fills with: 0, False or the empty string."""
    return np.array("", dtype) if dtype.kind in "OU" else np.zeros((), dtype)


def value_range(dtype: DType) -> tuple[Any, Any]:
    """The lowest and highest value of a type, infinities included."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == np.bool_:
        return False, True
    limits = ml_dtypes.iinfo(dtype)
    return limits.min, limits.max
