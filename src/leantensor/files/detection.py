"""Tell a tensor file's format from its content."""

import codecs
import json
import re
from pathlib import Path
from typing import Literal, TypeAlias

from leantensor.files.archives import fills_file, open_archive

Format: TypeAlias = Literal[
    "npy", "npz", "safetensors", "sharded", "pytorch", "pt2", "dcp", "onnx", "hdf5", "keras", "gguf"
]
OnnxSyntax: TypeAlias = Literal["onnxtxt", "textproto", "json"]

LFS_POINTER = "is a Git LFS pointer, not the file itself; run `git lfs pull`"

_PEEK_BYTES = 4096
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# Protobuf has no signature. These tag the first field of a model, a tensor or a sequence.
_PROTOBUF_STARTS = (b"\x08", b"\x0a", b"\x10")
_EXPORTED = re.compile(r"([^/]*/)?archive_format|serialized_exported_program\.json")
_SIGNATURES: dict[bytes, Format] = {
    b"\x93NUMPY": "npy",
    b"\x89HDF\r\n\x1a\n": "hdf5",
    b"GGUF": "gguf",
}
_NEVER_READ = {
    rb"(?s).{4}ORTM": "is in ONNX Runtime's own .ort format; use the .onnx file it was made from",
    rb"(?s).{4}TFL3": "is a TensorFlow Lite model; convert it to ONNX",
    rb"(?s)\x1f\x8b\x08|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": (
        "is a compressed file or a tar archive; unpack it first"
    ),
    rb"(?i)\s*<(!doctype html|html)": "is a web page, as a failed download leaves",
}
_ONNX_SYNTAXES: dict[OnnxSyntax, str] = {
    "onnxtxt": r"<\s*\w+\s*:|\w+\s*\([^()]*\)\s*=>",
    "textproto": r"(ir_version|producer_name)\s*:|(graph|opset_import)\s*:?\s*\{",
    "json": r'(?s)\{.*"(ir_version|irVersion|op_type|opType)"|\{\s*"graph"',
}


def peek(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_PEEK_BYTES)


def decode_text(content: bytes) -> str:
    """Text in UTF-8, 16 or 32, with or without a byte-order mark. It may end in mid-character."""
    return codecs.getincrementaldecoder(json.detect_encoding(content))("replace").decode(content)


def is_text(start: bytes) -> bool:
    text = decode_text(start)
    return not re.search(r"[\0-\x08\x0e-\x19]", text) and text.count("\ufffd") <= len(text) / 10


def is_lfs_pointer(start: bytes) -> bool:
    return decode_text(start).lstrip().startswith("version https://git-lfs")


def starts_safetensors(start: bytes) -> bool:
    # The length's high bytes are zero, which sets it apart from text with a brace in that place.
    return start[4:9] == b"\0\0\0\0{"


def onnx_syntax(start: bytes) -> OnnxSyntax | None:
    """Which of ONNX's three text forms this is, if any."""
    if not is_text(start):
        return None
    text = re.sub(r"(?m)^\s*#.*", "", decode_text(start)).lstrip()
    return next((name for name, begins in _ONNX_SYNTAXES.items() if re.match(begins, text)), None)


def detect_format(path: Path) -> Format | None:
    """Any JSON but ONNX's counts as "sharded". A known file that is never read is an error."""
    if path.exists() and not path.is_file():
        raise ValueError("is a folder, not a file" if path.is_dir() else "is not a regular file")
    start = peek(path)
    if not start:
        raise ValueError("is empty")
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _detect_archive(path)
    # Before the rest, because its length can begin with any of their bytes.
    if starts_safetensors(start):
        return "safetensors"
    if start.startswith(_PICKLE_STARTS):
        return _detect_pickle(start)
    if is_lfs_pointer(start):
        raise ValueError(LFS_POINTER)
    for begins, what in _NEVER_READ.items():
        if re.match(begins, start):
            raise ValueError(what)
    if is_text(start):
        is_json = decode_text(start).lstrip().startswith(("{", "["))
        return "onnx" if onnx_syntax(start) else "sharded" if is_json else None
    if start.startswith(_PROTOBUF_STARTS):
        return "onnx"
    return "safetensors" if start[8:9] == b"{" else None  # with a damaged length


def _detect_archive(path: Path) -> Format:
    with open_archive(path) as archive:
        names = archive.namelist()
        if not fills_file(archive, path):
            raise ValueError(
                "holds more than one archive; if it is a rank's file from "
                "torch.distributed.checkpoint, name its folder"
            )
    if any(map(_EXPORTED.fullmatch, names)):
        return "pt2"
    if any(name.endswith("data.pkl") for name in names):
        return "pytorch"
    return "keras" if {"config.json", "metadata.json"} <= set(names) else "npz"


def _detect_pickle(start: bytes) -> Format:
    if _LEGACY_TORCH_MAGIC in start[:64]:
        return "pytorch"
    if b"torch.distributed.checkpoint.metadata" in start[:64]:
        return "dcp"
    raise ValueError("holds pickled Python objects, which are never loaded")
