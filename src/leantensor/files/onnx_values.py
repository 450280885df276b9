"""One value in a `.pb` file, as in ONNX's test data and in our reproducers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import OptionalProto, SequenceProto, TensorProto
from onnx.checker import MAXIMUM_PROTOBUF

from leantensor.files.onnx_tensors import decode

ValueProto: TypeAlias = TensorProto | SequenceProto | OptionalProto


def parse_value(path: Path, kinds: Iterable[type[ValueProto]]) -> ValueProto | None:
    """The first of `kinds` that accounts for every byte. A protobuf file does not name its type."""
    if path.stat().st_size > MAXIMUM_PROTOBUF:
        return None
    content = path.read_bytes()
    for kind in kinds:
        try:
            value: ValueProto = kind.FromString(content)
        except (DecodeError, UnicodeDecodeError):
            continue
        if _is_whole(value):
            return value
    return None


def _is_whole(value: ValueProto) -> bool:
    if len(UnknownFieldSet(value)):
        return False
    if isinstance(value, TensorProto):
        return bool(value.data_type) and not value.HasField("segment")
    fields = {described.name for described, _ in value.ListFields()} - {"name", "elem_type"}
    if isinstance(value, SequenceProto):
        is_typed = value.HasField("elem_type") and fields <= {"tensor_values"}
        return is_typed and all(map(_is_whole, value.tensor_values))
    is_typed = value.HasField("elem_type") and fields <= {"tensor_value", "sequence_value"}
    return is_typed and all(_is_whole(getattr(value, name)) for name in fields)


def read_value(value: ValueProto, path: Path) -> Any:
    """An array, a list of arrays, or None for an empty optional."""
    if isinstance(value, TensorProto):
        return decode(value, path)
    if isinstance(value, SequenceProto):
        return [decode(tensor, path) for tensor in value.tensor_values]
    held = [x for x in ("tensor_value", "sequence_value") if value.HasField(x)]
    return read_value(getattr(value, held[0]), path) if held else None
