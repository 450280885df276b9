"""Checks on what an ONNX tensor claims about itself."""

import math
from pathlib import Path

import numpy as np
from onnx import TensorProto

from leantensor.arrays.dtypes import Array
from leantensor.files.locations import locate_beside


def checked_shape(tensor: TensorProto) -> tuple[int, ...]:
    onnx_type, shape = tensor.data_type, tuple(tensor.dims)
    if onnx_type == TensorProto.UNDEFINED or onnx_type not in TensorProto.DataType.values():
        raise ValueError(f"unknown element type {onnx_type}")
    if any(dim < 0 for dim in shape):
        raise ValueError(f"negative size in shape {list(shape)}")
    return shape


def external_range(
    tensor: TensorProto, model_path: Path | None, default_length: int
) -> tuple[Path, int, int]:
    """The file, offset and length of a tensor's external data, all of which exists."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    offset, length = int(fields.get("offset") or 0), int(fields.get("length") or default_length)
    if offset < 0 or length < 0:
        raise ValueError(f"external data {location!r} has a negative offset or length")
    if model_path is None:
        raise ValueError(
            f"its data is in the external file {location!r}; pass the model's path, not a proto"
        )
    path = locate_beside(model_path, location, "external data")
    size = path.stat().st_size
    if offset + length > size:
        raise ValueError(
            f"external data {location!r} is too short: "
            f"it has {size} bytes, and {offset + length} are needed"
        )
    return path, offset, length


def densify(values: Array, indices: Array, shape: tuple[int, ...]) -> Array:
    if values.ndim != 1 or indices.shape not in ((values.size,), (values.size, len(shape))):
        raise ValueError(f"values {list(values.shape)} do not fit indices {list(indices.shape)}")
    limits = shape if indices.ndim == 2 else math.prod(shape)
    if np.any(indices < 0) or np.any(indices >= limits):
        raise ValueError(f"an index is outside its shape {list(shape)}")
    dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.reshape(-1)[indices] = values
    return dense
