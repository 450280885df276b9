"""Arrays to and from the raw bytes of an ONNX tensor, in which sub-byte types are packed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from leantensor.arrays.dtypes import Array
from leantensor.graph.structure import numpy_dtype

_PACKED_BITS: dict[int, int] = {
    TensorProto.INT2: 2,
    TensorProto.UINT2: 2,
    TensorProto.INT4: 4,
    TensorProto.UINT4: 4,
    TensorProto.FLOAT4E2M1: 4,
    TensorProto.FLOAT6E2M3: 6,
    TensorProto.FLOAT6E3M2: 6,
}


def onnx_type_of(dtype: np.dtype[Any]) -> int:
    if dtype.kind in "OUST":
        return TensorProto.STRING
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def is_packed(onnx_type: int) -> bool:
    return onnx_type in _PACKED_BITS


def is_numpy_number(dtype: np.dtype[Any]) -> bool:
    """False for strings and for ml_dtypes' types, which runtimes do not take as arrays."""
    return issubclass(dtype.type, np.number | np.bool_)


def byte_size(onnx_type: int, shape: Sequence[int]) -> int:
    bits = _PACKED_BITS.get(onnx_type) or 8 * numpy_dtype(onnx_type).itemsize
    return (math.prod(shape) * bits + 7) // 8


def to_raw(array: Array) -> Array:
    """The bytes of a numeric array as flat uint8: a view, where the layout allows."""
    if is_packed(onnx_type_of(array.dtype)):
        return np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_raw(raw: Array, onnx_type: int, shape: Sequence[int]) -> Array:
    """The inverse of `to_raw`: a view of `raw`, unless the type is packed."""
    if is_packed(onnx_type):
        packed = TensorProto(data_type=onnx_type, dims=shape, raw_data=raw.tobytes())
        return numpy_helper.to_array(packed)
    return raw.view(numpy_dtype(onnx_type)).reshape(tuple(shape))
