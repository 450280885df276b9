"""The index of a safetensors file: a length, that many bytes of JSON, then the data."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from leantensor.arrays.dtypes import named_dtype
from leantensor.files.entries import TensorEntry, check_room, open_at

LENGTH_BYTES = 8
LARGEST_HEADER = 100_000_000  # The format's own limit.

DTYPES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def index_safetensors(path: Path) -> tuple[list[TensorEntry], dict[str, Any]]:
    """The entries in the header's order, and its metadata."""
    file_size = path.stat().st_size
    with path.open("rb") as stream:
        header_size = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        if header_size > min(file_size - LENGTH_BYTES, LARGEST_HEADER):
            raise ValueError(
                f"is truncated or damaged: it claims a safetensors header of {header_size} bytes, "
                f"and has {file_size} in all"
            )
        try:
            header = json.loads(stream.read(header_size))
        except (ValueError, RecursionError) as error:
            raise ValueError("has a safetensors header that is not valid JSON") from error
    metadata = header.pop("__metadata__", None)
    entries = [
        _index_tensor(path, name, fields, LENGTH_BYTES + header_size, file_size)
        for name, fields in header.items()
    ]
    return entries, metadata if isinstance(metadata, dict) else {}


def _index_tensor(path: Path, name: str, fields: Any, start: int, file_size: int) -> TensorEntry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            pass
        case _:
            raise ValueError(f"tensor {name!r} has an invalid safetensors header")
    if dtype not in DTYPES:
        raise ValueError(f"tensor {name!r} has the unsupported dtype {dtype!r}")

    open_bytes = partial(open_at, path, start + begin)
    entry = TensorEntry(name, named_dtype(DTYPES[dtype]), tuple(shape), open_bytes)
    if end - begin != entry.nbytes:
        raise ValueError(
            f"tensor {name!r} has {end - begin} bytes, but {dtype} {shape} takes {entry.nbytes}"
        )
    # Checked against the end of the file, since the offsets are only a claim too.
    check_room(entry, file_size - start - begin)
    return entry
