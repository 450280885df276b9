"""Read an ONNX tensor, from its proto or from a file beside it, without trusting its header."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from leantensor.arrays.dtypes import Array, DType
from leantensor.files.detection import LFS_POINTER, is_lfs_pointer, peek
from leantensor.files.locations import locate_beside
from leantensor.files.packed_types import packed_size, unpack

_LONGEST_POINTER = 1024


class Extent(NamedTuple):
    path: Path
    offset: int
    length: int


def describe(tensor: TensorProto) -> tuple[DType, tuple[int, ...]]:
    onnx_type, shape = tensor.data_type, tuple(tensor.dims)
    if onnx_type == TensorProto.UNDEFINED or onnx_type not in TensorProto.DataType.values():
        raise ValueError(f"unknown element type {onnx_type}")
    if any(dim < 0 for dim in shape):
        raise ValueError(f"negative size in shape {list(shape)}")
    return np.dtype(helper.tensor_dtype_to_np_dtype(onnx_type)), shape


def read_extent(extent: Extent) -> Array:
    return np.fromfile(extent.path, np.uint8, extent.length, offset=extent.offset)


def decode(
    tensor: TensorProto, owner: Path | None, fetch: Callable[[Extent], Array] = read_extent
) -> Array:
    """The values; strings as bytes. `owner` is the proto's file, and `fetch` gets external data."""
    dtype, shape = describe(tensor)
    if tensor.data_location == TensorProto.EXTERNAL:
        raw = fetch(external_extent(tensor, owner))
    elif dtype.hasobject:
        return np.array(list(tensor.string_data), object).reshape(shape)
    elif tensor.HasField("raw_data"):
        raw = np.frombuffer(tensor.raw_data, np.uint8)
    else:
        return numpy_helper.to_array(tensor)
    _check_size(raw.size, dtype, shape)
    return unpack(raw, dtype, math.prod(shape)).reshape(shape)


def as_text(strings: Array) -> Array:
    return np.array([item.decode() for item in strings.flat], object).reshape(strings.shape)


def external_file(tensor: TensorProto, owner: Path | None) -> Path:
    location = _external_fields(tensor).get("location", "")
    if owner is None:
        raise ValueError(
            f"its data is in the external file {location!r}; pass the model's path, not a proto"
        )
    return locate_beside(owner, location, "external data")


def external_extent(tensor: TensorProto, owner: Path | None) -> Extent:
    """Where a tensor's external data lies, all of which exists."""
    dtype, shape = describe(tensor)
    if dtype.hasobject:
        raise ValueError("strings cannot be external data")
    fields = _external_fields(tensor)
    subject = f"external data {fields.get('location', '')!r}"
    offset = int(fields.get("offset") or 0)
    length = int(fields.get("length") or packed_size(dtype, math.prod(shape)))
    if offset < 0 or length < 0:
        raise ValueError(f"{subject} has a negative offset or length")
    path = external_file(tensor, owner)
    size = path.stat().st_size
    if size < _LONGEST_POINTER and is_lfs_pointer(peek(path)):
        raise ValueError(f"{subject} {LFS_POINTER}")
    if offset + length > size:
        raise ValueError(
            f"{subject} is too short: it has {size} bytes, and {offset + length} are needed"
        )
    _check_size(length, dtype, shape)
    return Extent(path, offset, length)


def _external_fields(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _check_size(found: int, dtype: DType, shape: Sequence[int]) -> None:
    size = packed_size(dtype, math.prod(shape))
    if found != size:
        raise ValueError(f"has {found} bytes, but {dtype} {list(shape)} takes {size}")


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
