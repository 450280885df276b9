"""ONNX attributes as Python values."""

import math
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import AttributeProto

from leantensor.arrays.dtypes import Array

Choice = TypeVar("Choice")


def choose(attribute: str, value: str, /, **choices: Choice) -> Choice:
    """Look up a string attribute's value, which must be one of those listed."""
    if value not in choices:
        raise ValueError(f"{attribute} is {value!r}, but must be one of {', '.join(choices)}")
    return choices[value]


def attribute_value(attribute: AttributeProto) -> Any:
    """Strings are decoded, lists become tuples, and tensors become read-only arrays."""
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.STRING:
            return attribute.s.decode()
        case AttributeProto.STRINGS:
            return tuple(text.decode() for text in attribute.strings)
        case AttributeProto.TENSOR:
            return _read_only(_dense(attribute.t))
        case AttributeProto.SPARSE_TENSOR:
            return _read_only(_densified(attribute.sparse_tensor))
    return onnx.helper.get_attribute_value(attribute)


def _read_only(array: Array) -> Array:
    # Every run returns this same array, so a caller's write would change later runs.
    array.flags.writeable = False
    return array


def _dense(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        # onnx would look for the file in the working directory, not in the model's.
        raise ValueError(f"the external data of attribute tensor {tensor.name!r} is not loaded")
    return onnx.numpy_helper.to_array(tensor)


def _densified(tensor: onnx.SparseTensorProto) -> Array:
    values, indices, shape = _dense(tensor.values), _dense(tensor.indices), tuple(tensor.dims)
    if indices.ndim == 2:
        indices = np.asarray(np.ravel_multi_index(tuple(indices.T), shape))
    dense = np.full(math.prod(shape), "" if values.dtype == object else 0, values.dtype)
    dense[indices] = values
    return dense.reshape(shape)
