"""Read the tensors stored in a model, or in files beside it, without trusting their headers."""

import math
import os
from pathlib import Path, PureWindowsPath

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from leantensor.graph.encoding import byte_size, from_raw, to_raw
from leantensor.graph.errors import ModelError, one_line
from leantensor.graph.structure import Array, format_shape, numpy_dtype


class WeightReader:
    """Turns tensor protos into read-only arrays. External data is mapped, once for each file."""

    def __init__(self, model_path: Path | None = None) -> None:
        self._model_path = model_path
        self._mapped: dict[str, Array] = {}

    def read(self, tensor: TensorProto) -> Array:
        try:
            array = self._decode(tensor)
        except (ValueError, TypeError, OverflowError, OSError) as error:
            raise ModelError(f"weight {tensor.name!r}: {one_line(error)}") from error
        array.flags.writeable = False
        return array

    def read_sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self.read(tensor.values), self.read(tensor.indices)
        try:
            dense = _densify(values, indices, tuple(tensor.dims))
        except (ValueError, TypeError, IndexError, MemoryError) as error:
            raise ModelError(f"sparse weight {tensor.values.name!r}: {one_line(error)}") from error
        dense.flags.writeable = False
        return dense

    def embed(self, tensor: TensorProto) -> None:
        """Check a tensor that stays inside a node, and move external data into it."""
        array = self.read(tensor)
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = to_raw(array).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")

    def _decode(self, tensor: TensorProto) -> Array:
        onnx_type, shape = tensor.data_type, tuple(tensor.dims)
        if onnx_type == TensorProto.UNDEFINED or onnx_type not in TensorProto.DataType.values():
            raise ValueError(f"unknown element type {onnx_type}")
        if any(dim < 0 for dim in shape):
            raise ValueError(f"negative size in shape {format_shape(shape)}")

        size = byte_size(onnx_type, shape)
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = self._external_bytes(tensor, size)
        elif tensor.HasField("raw_data") and onnx_type != TensorProto.STRING:
            raw = np.frombuffer(tensor.raw_data, np.uint8)
        else:
            return numpy_helper.to_array(tensor)
        if raw.size != size:
            raise ValueError(
                f"has {raw.size} bytes, but {numpy_dtype(onnx_type)} {format_shape(shape)} "
                f"takes {size}"
            )
        return from_raw(raw, onnx_type, shape)

    def _external_bytes(self, tensor: TensorProto, size: int) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        offset, length = int(fields.get("offset") or 0), int(fields.get("length") or size)
        if offset < 0 or length < 0:
            raise ValueError(f"external data {location!r} has a negative offset or length")
        if location not in self._mapped:
            self._mapped[location] = _map_file(self._locate(location))
        data = self._mapped[location]
        if offset + length > data.size:
            raise ValueError(
                f"external data {location!r} is too short: "
                f"it has {data.size} bytes, and {offset + length} are needed"
            )
        return data[offset : offset + length]

    def _locate(self, location: str) -> Path:
        if self._model_path is None:
            raise ValueError(
                f"its data is in the external file {location!r}; pass the model's path, not a proto"
            )
        # Windows' rules also cover POSIX paths, so a model is judged alike everywhere.
        written = PureWindowsPath(location)
        target = Path(os.path.realpath(self._model_path.parent / location))
        if written.anchor or ".." in written.parts or not _belongs_to(self._model_path, target):
            raise ValueError(f"external data {location!r} is outside the model's folder")
        if not target.is_file():
            raise ValueError(f"external data {location!r} is missing from the model's folder")
        return target


def _belongs_to(model_path: Path, target: Path) -> bool:
    if target.is_relative_to(model_path.parent.resolve()):
        return True
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    real_folder = model_path.resolve().parent
    return real_folder.name == "blobs" and target.parent == real_folder


def _map_file(path: Path) -> Array:
    if path.stat().st_size == 0:  # An empty file cannot be mapped.
        return np.empty(0, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def _densify(values: Array, indices: Array, shape: tuple[int, ...]) -> Array:
    if values.ndim != 1 or indices.shape not in ((values.size,), (values.size, len(shape))):
        raise ValueError(
            f"values {format_shape(values.shape)} do not fit indices {format_shape(indices.shape)}"
        )
    limits = shape if indices.ndim == 2 else math.prod(shape)
    if np.any(indices < 0) or np.any(indices >= limits):
        raise ValueError(f"an index is outside its shape {format_shape(shape)}")
    dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.reshape(-1)[indices] = values
    return dense
