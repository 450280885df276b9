"""Read and write GGUF files, one tensor at a time."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.files.extras import import_extra
from leantensor.files.gguf_format import read_contents
from leantensor.program.errors import ModelError, one_line

gguf = import_extra("gguf", "gguf", "a GGUF file")

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_DECODED = 2**17  # elements at a time, so that the temporaries stay in the cache
_PLAIN = {
    "F32": "<f4",
    "F16": "<f2",
    "F64": "<f8",
    "I8": "i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
}


class GgmlType(NamedTuple):
    """One of ggml's types."""

    name: str
    code: int
    block: int  # elements
    block_bytes: int

    @classmethod
    def of(cls, kind: int | str) -> "GgmlType":
        known = gguf.GGMLQuantizationType
        try:
            found = known[kind] if isinstance(kind, str) else known(kind)
        except ValueError:
            raise NotImplementedError(f"the type {kind} is not known to the gguf package") from None
        return cls(found.name, int(found), *gguf.GGML_QUANT_SIZES[found])

    def bytes_of(self, shape: Sequence[int]) -> int:
        return math.prod(shape) // self.block * self.block_bytes

    def values(
        self, raw: Array, shape: Sequence[int], strides: Sequence[int] | None = None
    ) -> Array:
        """Integers stay as they are, and all else is float32."""
        blocks = (*shape[:-1], shape[-1] // self.block, self.block_bytes)
        steps = None if strides is None or not math.prod(shape) else (*strides, 1)
        if self.name in _PLAIN:
            array = np.ndarray(tuple(shape), _PLAIN[self.name], raw, 0, steps and steps[:-1])
            return array.astype(FLOAT32, copy=False) if array.dtype.kind == "f" else array
        stored = np.ndarray(blocks, np.uint8, raw, 0, steps).reshape(-1, self.block_bytes)
        found, step = np.empty((len(stored), self.block), FLOAT32), _DECODED // self.block
        with np.errstate(all="ignore"):
            for at in range(0, len(stored), step):
                some = np.ascontiguousarray(stored[at : at + step]).reshape(-1)
                values = gguf.dequantize(some, gguf.GGMLQuantizationType(self.code))
                found[at : at + step] = values.reshape(-1, self.block)
        return found.reshape(shape)


class GgufTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # the slowest axis first
    storage: GgmlType
    path: Path | None = None
    offset: int = 0

    @property
    def size(self) -> int:
        return self.storage.bytes_of(self.shape)

    def raw(self) -> Array:
        assert self.path
        return np.asarray(np.memmap(self.path, np.uint8, "c", self.offset, self.size))

    def values(self) -> Array:
        return self.storage.values(self.raw(), self.shape)


def parts_of(path: Path) -> list[Path]:
    """All files of a split model, from any of them."""
    if not (named := _PART.fullmatch(path.name)):
        return [path]
    return [
        path.with_name(f"{named[1]}-{at + 1:05}-of-{named[3]}.gguf") for at in range(int(named[3]))
    ]


class GgufFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        Path(path).stat()
        self.paths = parts_of(Path(path)) or [Path(path)]
        self.tensors: dict[str, GgufTensor] = {}
        self.metadata: dict[str, Any] = {}
        self._kinds: dict[str, tuple[int, int | None]] = {}
        for part in self.paths:
            try:
                self._read(part)
            except FileNotFoundError:
                raise FileNotFoundError(
                    f"{part}: no such file, though it is a part of the model"
                ) from None
            except (
                ValueError,
                EOFError,
                NotImplementedError,
                MemoryError,
                RecursionError,
            ) as error:
                raise ModelError(f"{part}: {one_line(error)}") from None
        if (count := self.metadata.get("split.count", 0)) > len(self.paths):
            raise ModelError(
                f"{path} is one of {count} parts; name them as in NAME-00001-of-{count:05}.gguf"
            )
        self.architecture = self.metadata.get("general.architecture")
        if not (isinstance(self.architecture, str) and self.tensors):
            raise ModelError(f"{path}: holds no model, as it has no architecture or no tensors")

    @property
    def size(self) -> int:
        return sum(x.stat().st_size for x in self.paths)

    def setting(self, suffix: str) -> Any:
        return self.metadata.get(f"{self.architecture}.{suffix}")

    def write(
        self,
        path: Path,
        changes: Mapping[str, Any],
        tensors: Sequence[GgufTensor],
        raw_of: Callable[[GgufTensor], Array] | None,
    ) -> None:
        """A copy in one part. A change to None drops a key."""
        merged = {**self.metadata, **changes}
        kept = {k: x for k, x in merged.items() if x is not None and not k.startswith("split.")}
        write_gguf(path, kept, tensors, raw_of, self._kinds)

    def _read(self, path: Path) -> None:
        with path.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                raise ValueError("is not a GGUF file")
        found = read_contents(path, "surrogateescape")
        self.metadata, self._kinds = found.metadata | self.metadata, found.kinds | self._kinds
        for name, shape, code, offset in found.tensors:
            tensor = self.tensors[name] = GgufTensor(name, shape, GgmlType.of(code), path, offset)
            if not shape or shape[-1] % tensor.storage.block:
                raise ValueError(
                    f"tensor {name!r} does not fill whole blocks of {tensor.storage.name}"
                )
            if offset + tensor.size > path.stat().st_size:
                raise ValueError(f"is truncated: it ends before the tensor {name!r} does")


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[GgufTensor],
    raw_of: Callable[[GgufTensor], Array] | None,
    kinds: Mapping[str, tuple[int, int | None]] = {},
) -> None:
    """Without `raw_of`, the tensors are a hole of zeros that takes no room."""
    writer, types = gguf.GGUFWriter(path, metadata["general.architecture"]), gguf.GGUFValueType
    writer.data_alignment = metadata.get("general.alignment", writer.data_alignment)
    for key, value in (
        x for x in metadata.items() if x[0] != "general.architecture" and x[1] != []
    ):
        kind, items = kinds.get(key) or (types.get_type(value), None)
        kind = types.UINT32 if key not in kinds and kind == types.INT32 else types(kind)
        items = types.STRING if isinstance(value, list) and isinstance(value[0], str) else items
        writer.add_key_value(key, _as_bytes(value), kind, None if items is None else types(items))
    for x in tensors:
        writer.add_tensor_info(
            x.name, x.shape, FLOAT32, x.size, gguf.GGMLQuantizationType(x.storage.code)
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for raw in map(raw_of, tensors) if raw_of else ():
            writer.write_tensor_data(raw)
    finally:
        writer.close()
    if not raw_of:
        os.truncate(
            path, path.stat().st_size + sum(x.size + 2 * writer.data_alignment for x in tensors)
        )


def _as_bytes(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_bytes, value))
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value
