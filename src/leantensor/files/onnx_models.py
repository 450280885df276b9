"""Parse an ONNX model's file, binary or text, or say what the file is instead."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, parser
from onnx.checker import MAXIMUM_PROTOBUF

from leantensor.files.detection import (
    Format,
    OnnxSyntax,
    decode_text,
    detect_format,
    is_text,
    onnx_syntax,
    peek,
)
from leantensor.files.onnx_tensors import external_file

_OTHER_FORMATS: dict[Format | None, str] = {
    "npy": "a NumPy array",
    "npz": "a zip archive",
    "safetensors": "a safetensors file",
    "sharded": "JSON",
    "pytorch": "a PyTorch file",
    "dcp": "a PyTorch distributed checkpoint",
    "hdf5": "an HDF5 file",
    "keras": "a Keras model",
    "gguf": "a GGUF file",
}


class ModelFile(NamedTuple):
    model: ModelProto
    suits_runtimes: bool  # They can be given its path.


def parse_model(path: Path) -> ModelFile:
    """Raises OSError, or ValueError with a message that is to follow the file's name."""
    if path.is_dir():
        raise ValueError("is a folder, not an ONNX file")
    kind = detect_format(path)
    if kind in _OTHER_FORMATS:
        raise ValueError(f"is {_OTHER_FORMATS[kind]}, not an ONNX model")
    if path.stat().st_size > MAXIMUM_PROTOBUF:
        raise ValueError("is not an ONNX model: the format ends at 2 GiB")
    start = peek(path)
    if syntax := onnx_syntax(start):
        return ModelFile(_parse_text(decode_text(path.read_bytes()), syntax), False)
    if is_text(start):
        raise ValueError("is text, and not an ONNX model in any of its text forms")
    try:
        return ModelFile(ModelProto.FromString(path.read_bytes()), _has_plain_name(path))
    except (DecodeError, UnicodeDecodeError) as error:
        raise ValueError("is not an ONNX model, or is truncated") from error


def _has_plain_name(path: Path) -> bool:
    """Runtimes take only paths in UTF-8, and choose their reader by the suffix."""
    try:
        str(path.absolute()).encode()
    except UnicodeEncodeError:
        return False
    return path.suffix.lower() != ".ort"


def _parse_text(text: str, syntax: OnnxSyntax) -> ModelProto:
    try:
        if syntax == "onnxtxt":
            return parser.parse_model(text)
        model = ModelProto()
        (json_format if syntax == "json" else text_format).Parse(text, model)
    except Exception as error:  # Each parser has errors of its own, with no common base.
        cause = error.args[0] if error.args else ""
        detail = cause.decode(errors="replace") if isinstance(cause, bytes) else str(error)
        detail = " ".join(detail.split())[:300]
        raise ValueError(f"is ONNX as text ({syntax}), with a mistake: {detail}") from error
    return model


def files_of_model(path: Path) -> set[Path]:
    """The file and its external data. Trouble is left for whoever loads the model to report."""
    try:
        return {path, *external_files(parse_model(path).model, path)}
    except (OSError, ValueError):
        return {path}


def external_files(model: ModelProto, path: Path) -> set[Path]:
    tensors = (x for owner in (model.graph, *model.functions) for x in _tensors_in(owner))
    return {external_file(x, path) for x in tensors if x.data_location == TensorProto.EXTERNAL}


def _tensors_in(owner: Any) -> Iterator[TensorProto]:
    """Of a graph, a function or an attribute, however deep."""
    if isinstance(owner, AttributeProto):
        dense, sparse = [owner.t, *owner.tensors], [owner.sparse_tensor, *owner.sparse_tensors]
        inner = [owner.g] if owner.HasField("g") else list(owner.graphs)
    else:
        is_graph = isinstance(owner, GraphProto)
        dense, sparse = (owner.initializer, owner.sparse_initializer) if is_graph else ([], [])
        inner = [attribute for node in owner.node for attribute in node.attribute]
    yield from dense
    for each in sparse:
        yield from (each.values, each.indices)
    for each in inner:
        yield from _tensors_in(each)
