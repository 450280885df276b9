"""Read the tensors stored in a model, or in files beside it, without trusting their headers."""

from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from leantensor.arrays.dtypes import Array
from leantensor.files.onnx_tensors import checked_shape, densify, external_range
from leantensor.graph.encoding import byte_size, from_raw, to_raw
from leantensor.graph.errors import ModelError, one_line
from leantensor.graph.structure import format_shape, numpy_dtype


class WeightReader:
    """Turns tensor protos into read-only arrays. External data is mapped, once for each file."""

    def __init__(self, model_path: Path | None = None) -> None:
        self._model_path = model_path
        self._mapped: dict[Path, Array] = {}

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
            dense = densify(values, indices, tuple(tensor.dims))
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
        onnx_type, shape = tensor.data_type, checked_shape(tensor)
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
        path, offset, length = external_range(tensor, self._model_path, size)
        if path not in self._mapped:
            self._mapped[path] = _map_file(path)
        return self._mapped[path][offset : offset + length]


def _map_file(path: Path) -> Array:
    if path.stat().st_size == 0:  # An empty file cannot be mapped.
        return np.empty(0, np.uint8)
    return np.asarray(np.memmap(path, np.uint8, mode="r"))
