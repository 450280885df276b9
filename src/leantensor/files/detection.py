"""Tell a tensor file's format from its content."""

import json
from pathlib import Path
from typing import Literal, TypeAlias

from leantensor.files.archives import open_archive
from leantensor.files.safetensors_format import LENGTH_BYTES

Format: TypeAlias = Literal["npy", "npz", "safetensors", "sharded", "pytorch", "onnx"]

_PEEK_BYTES = 256
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_ONNX_START = b"\x08"  # Protobuf's tag for ir_version, the first field of a model.


def peek(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_PEEK_BYTES)


def starts_safetensors(start: bytes) -> bool:
    # The length's high bytes are zero, which sets it apart from text with a brace in that place.
    return start[LENGTH_BYTES:].startswith(b"{") and 0 in start[:LENGTH_BYTES]


def detect_format(path: Path) -> Format | None:
    if path.exists() and not path.is_file():
        raise ValueError("is a folder, not a file" if path.is_dir() else "is not a regular file")
    start = peek(path)
    if not start:
        raise ValueError("is empty")
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        with open_archive(path) as archive:
            return "pytorch" if any(x.endswith("data.pkl") for x in archive.namelist()) else "npz"
    # Before the rest, because its length can begin with any of their bytes.
    if starts_safetensors(start):
        return "safetensors"
    if start.startswith(_PICKLE_STARTS):
        if _LEGACY_TORCH_MAGIC in start:
            return "pytorch"
        raise ValueError("holds pickled Python objects, which are never loaded")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.decode(json.detect_encoding(start), "ignore").lstrip().startswith("{"):
        return "sharded"
    return "onnx" if start.startswith(_ONNX_START) else None
