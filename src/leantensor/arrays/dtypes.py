"""One vocabulary for NumPy's own dtypes and those of ml_dtypes."""

import sys
from functools import cache
from typing import Any, Literal, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Kind: TypeAlias = Literal["bool", "integer", "float", "complex", "other"]

FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
BOOL: DType = np.dtype(np.bool_)

_NUMPY_KINDS: dict[str, Kind] = {
    "b": "bool",
    "i": "integer",
    "u": "integer",
    "f": "float",
    "c": "complex",
}


@cache
def named_dtype(name: str) -> DType:
    """The dtype of this name. ml_dtypes takes most of a second to import, so only on demand."""
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  registers its names with NumPy
    return np.dtype(name)


def is_ml_dtype(dtype: DType) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


@cache
def kind_of(dtype: DType) -> Kind:
    """Classify a dtype. `dtype.kind` will not do: most of ml_dtypes' types call themselves void."""
    if not is_ml_dtype(dtype):
        return _NUMPY_KINDS.get(dtype.kind, "other")
    if "complex" in dtype.name:
        return "complex"
    return "float" if "float" in dtype.name else "integer"


def native(dtype: DType) -> DType:
    """The same dtype in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@cache
def float_info(dtype: DType) -> Any:
    """`finfo` for any float or complex dtype."""
    finfo = sys.modules["ml_dtypes"].finfo if is_ml_dtype(dtype) else np.finfo
    return finfo(native(dtype))


def accumulator_of(dtype: DType) -> DType:
    """The float type in which values of `dtype` are summed."""
    return FLOAT64 if dtype.itemsize >= 8 else FLOAT32


def complex_parts(array: Array) -> tuple[Array, Array | None]:
    """Views of the real part and, for a complex array, the imaginary part."""
    if kind_of(array.dtype) != "complex":
        return array, None
    if not is_ml_dtype(array.dtype):
        return array.real, array.imag
    part = float_info(array.dtype).dtype
    pairs = array.view([("real", part), ("imag", part)])
    return pairs["real"], pairs["imag"]
