"""Conversions between element types."""

import ml_dtypes
import numpy as np
import onnx

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, DType, kind_of
from leantensor.graph.operators.registry import operator
from leantensor.graph.structure import numpy_dtype
from leantensor.program.dtypes import as_type, is_float, round_to, value_range, widen
from leantensor.program.error_models import DISCRETE, Call


def _out_of_range(call: Call) -> Array | None:
    """ONNX leaves open what becomes of a float that an integer type cannot hold."""
    x, dtype = call.inputs[0], call.results[0].dtype
    if not is_float(x.dtype) or kind_of(dtype) != "integer":
        return None
    (lowest, highest), wide = value_range(dtype), np.trunc(x.astype(FLOAT64))
    return np.asarray(~((wide >= float(lowest)) & (wide < highest + 1.0)))


_CASTS = DISCRETE.but(converts=True, undefined=_out_of_range)


@operator("Cast", _CASTS, since=6)
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, numpy_dtype(to), saturate=saturate, round_mode=round_mode)


@operator("CastLike", _CASTS)
def cast_like(x: Array, target: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return convert(x, target.dtype, saturate=saturate, round_mode=round_mode)


def convert(x: Array, dtype: DType, *, saturate: int, round_mode: str = "up") -> Array:
    if x.dtype == dtype:
        return x
    if dtype.kind in "OU":
        return _to_strings(x)
    if x.dtype.kind in "OUS":
        x = _from_strings(x, dtype)
    elif x.dtype.isbuiltin != 1:
        # Not every pair of ml_dtypes' types has a cast, but float32 holds all their values.
        x = x.astype(FLOAT32 if is_float(x.dtype) else np.int8)
    if dtype.isbuiltin == 1:
        return as_type(x, dtype)
    if not is_float(dtype):
        return (x if is_float(x.dtype) else x.astype(np.int64)).astype(dtype)

    x = widen(x, FLOAT32) if is_float(x.dtype) else x.astype(FLOAT64)
    if dtype == ml_dtypes.float8_e8m0fnu:
        powers = onnx.numpy_helper.to_float8e8m0(x.reshape(-1), bool(saturate), round_mode)
        return powers.reshape(x.shape)
    if saturate and dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        x = np.asarray(np.clip(x, -largest, largest))
    return round_to(x, dtype)


def _to_strings(x: Array) -> Array:
    if x.dtype == np.bool_:
        x = x.astype(np.uint8)
    strings = x.astype(str).astype(object)
    for numpy_spelling, onnx_spelling in (("nan", "NaN"), ("inf", "INF"), ("-inf", "-INF")):
        strings[strings == numpy_spelling] = onnx_spelling
    return strings


def _from_strings(x: Array, dtype: DType) -> Array:
    if dtype.kind in "iu":
        try:
            return x.astype(str).astype(dtype)  # Exact beyond 2**53.
        except (ValueError, OverflowError):
            pass  # Such as "100.5".
    return x.astype(str).astype(FLOAT64)
