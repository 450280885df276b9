"""A dump: a safetensors file whose metadata gives the order and the kinds of a run's tensors."""

import json
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.files.safetensors_writer import DTYPE_CODES, SafetensorsWriter, writing_safetensors

Kind: TypeAlias = Literal["input", "weight", "intermediate", "output"]

METADATA_KEY = "leantensor.dump"
FORMAT = 1
_HEADER_BYTES_PER_TENSOR = 128  # apart from its name


def unused_name(name: str, taken: Container[str]) -> str:
    """The name of a tensor in a body or a sequence can clash with one that the model chose."""
    while name in taken:
        name += "'"
    return name


class DumpWriter:
    def __init__(self, file: SafetensorsWriter) -> None:
        self.kinds: dict[str, Kind] = {}  # in execution order
        self.notes: dict[str, str] = {}  # on each value that is not stored as it was
        self.file = file

    def add(self, name: str, kind: Kind, value: Any) -> None:
        if isinstance(value, list):
            count = len(value)
            self.notes[name] = f"a sequence of {count}, stored as one tensor for each position"
            for position, item in enumerate(value):
                self.add(f"{name}/{position}", kind, item)
        elif isinstance(value, np.ndarray | np.generic):
            stored_name = unused_name(name, self.file)
            array, note = _storable(np.asarray(value))
            self.file.add(stored_name, array)
            self.kinds[stored_name] = kind
            if note:
                self.notes[stored_name] = note
        else:
            what = "an empty optional" if value is None else f"a {type(value).__name__}"
            self.notes[name] = f"{what}, not stored"


def _storable(array: Array) -> tuple[Array, str | None]:
    """The values, with none lost, in a type that safetensors has."""
    dtype = array.dtype
    if dtype.name in DTYPE_CODES:
        return array, None
    if dtype.kind in "OSUT":
        text = json.dumps(array.tolist(), default=lambda raw: raw.decode(errors="surrogateescape"))
        return np.frombuffer(text.encode(), np.uint8), "strings, stored as the bytes of JSON"
    if dtype.kind == "c":
        parts = np.stack([array.real, array.imag], axis=-1)
        return parts, f"{dtype}, stored with a last axis for the real and imaginary parts"
    wider = "int8" if "int" in dtype.name else "float32"
    return array.astype(wider), f"{dtype}, stored as {wider}"


@contextmanager
def writing_dump(
    path: str | os.PathLike[str], backend: str, expected_names: Iterable[str]
) -> Iterator[DumpWriter]:
    """`expected_names` only size the room for the header: any name can be added."""
    room = sum(2 * len(name) + _HEADER_BYTES_PER_TENSOR for name in (backend, *expected_names))
    with writing_safetensors(path, room) as file:
        writer = DumpWriter(file)
        yield writer
        tensors = list(writer.kinds.items())
        facts = {"format": FORMAT, "backend": backend, "tensors": tensors, "notes": writer.notes}
        file.metadata[METADATA_KEY] = json.dumps(facts, separators=(",", ":"))


def read_kinds(metadata: Mapping[str, Any]) -> dict[str, str] | None:
    """The kind of each tensor, in execution order. None for a file that is not a dump."""
    if METADATA_KEY not in metadata:
        return None
    try:
        facts = json.loads(metadata[METADATA_KEY])
        version = facts["format"]
        if version == FORMAT:
            return {str(name): str(kind) for name, kind in facts["tensors"]}
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"has damaged {METADATA_KEY!r} metadata") from error
    raise ValueError(f"is a dump of format {version!r}, but this leantensor reads format {FORMAT}")
