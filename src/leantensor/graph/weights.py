"""The weights of a graph that is to be run."""

import mmap
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from onnx import SparseTensorProto, TensorProto

from leantensor.arrays.dtypes import Array
from leantensor.files.onnx_tensors import Extent, as_text, decode, densify
from leantensor.graph.wire import to_raw
from leantensor.program.errors import ModelError, one_line

_unmapped: list[Path] = []


class WeightReader:
    """Turns tensor protos into read-only arrays. External data is mapped, once for each file."""

    def __init__(self, model_path: Path | None = None) -> None:
        self._model_path = model_path
        self._mapped: dict[Path, Array] = {}

    @property
    def external_files(self) -> list[Path]:
        return list(self._mapped)

    def read(self, tensor: TensorProto) -> Array:
        try:
            array = decode(tensor, self._model_path, self._map)
            array = as_text(array) if array.dtype.hasobject else array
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

    def _map(self, extent: Extent) -> Array:
        path, offset, length = extent
        if path not in self._mapped:
            self._mapped[path] = _map_file(path)
        return self._mapped[path][offset : offset + length]


@contextmanager
def replaceable(folder: Path) -> Iterator[None]:
    """Windows cannot move or remove a mapped file, so there this folder's are read whole."""
    _unmapped.append(folder)
    try:
        yield
    finally:
        _unmapped.remove(folder)


def _map_file(path: Path) -> Array:
    if path.stat().st_size == 0:  # An empty file cannot be mapped.
        return np.empty(0, np.uint8)
    if sys.platform == "win32" and path.resolve().parent in _unmapped:
        return np.frombuffer(path.read_bytes(), np.uint8)
    return np.asarray(np.memmap(path, np.uint8, mode="r"))


def release_pages(weights: Iterable[Array]) -> None:
    """Give back the memory of those that are mapped from files. They are read again when needed."""
    mappings: dict[int, object] = {}
    for owner in weights:
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if isinstance(owner, np.memmap) and owner.mode == "r" and hasattr(mmap, "MADV_DONTNEED"):
            mappings[id(owner.base)] = owner.base
    for mapping in mappings.values():
        if isinstance(mapping, mmap.mmap):
            mapping.madvise(mmap.MADV_DONTNEED)
