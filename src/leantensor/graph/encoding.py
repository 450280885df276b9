"""Arrays to and from the raw bytes of an ONNX tensor, in which sub-byte types are packed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from leantensor.arrays.dtypes import Array
from leantensor.files.packing import bits_of, unpack
from leantensor.graph.structure import numpy_dtype


def onnx_type_of(dtype: np.dtype[Any]) -> int:
    if dtype.kind in "OUST":
        return TensorProto.STRING
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def is_packed(onnx_type: int) -> bool:
    return bits_of(numpy_dtype(onnx_type)) < 8


def is_numpy_number(dtype: np.dtype[Any]) -> bool:
    """False for strings and for ml_dtypes' types, which runtimes do not take as arrays."""
    return issubclass(dtype.type, np.number | np.bool_)


def to_raw(array: Array) -> Array:
    """The bytes of a numeric array as flat uint8: a view, where the layout allows."""
    if is_packed(onnx_type_of(array.dtype)):
        return np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_raw(raw: Array, onnx_type: int, shape: Sequence[int]) -> Array:
    """The inverse of `to_raw`: a view of `raw`, unless the type is packed."""
    return unpack(raw, numpy_dtype(onnx_type), math.prod(shape)).reshape(tuple(shape))
