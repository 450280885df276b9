"""The index of a safetensors file: a length, that many bytes of JSON, then the data."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from leantensor.files.entries import TensorEntry, check_room, open_at

LENGTH_BYTES = 8
_LARGEST_HEADER = 100_000_000  # The format's own limit.

_DTYPES: dict[str, Any] = {
    "BOOL": "?",
    "U8": "u1",
    "I8": "i1",
    "U16": "<u2",
    "I16": "<i2",
    "U32": "<u4",
    "I32": "<i4",
    "U64": "<u8",
    "I64": "<i8",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


def index_safetensors(path: Path) -> list[TensorEntry]:
    file_size = path.stat().st_size
    with path.open("rb") as stream:
        header_size = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        if header_size > min(file_size - LENGTH_BYTES, _LARGEST_HEADER):
            raise ValueError(
                f"is truncated or damaged: it claims a safetensors header of {header_size} bytes, "
                f"and has {file_size} in all"
            )
        try:
            header = json.loads(stream.read(header_size))
        except (ValueError, RecursionError) as error:
            raise ValueError("has a safetensors header that is not valid JSON") from error
    header.pop("__metadata__", None)
    return [
        _index_tensor(path, name, fields, LENGTH_BYTES + header_size, file_size)
        for name, fields in header.items()
    ]


def _index_tensor(path: Path, name: str, fields: Any, start: int, file_size: int) -> TensorEntry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            pass
        case _:
            raise ValueError(f"tensor {name!r} has an invalid safetensors header")
    if dtype not in _DTYPES:
        raise ValueError(f"tensor {name!r} has the unsupported dtype {dtype!r}")

    open_bytes = partial(open_at, path, start + begin)
    entry = TensorEntry(name, np.dtype(_DTYPES[dtype]), tuple(shape), open_bytes)
    if end - begin != entry.nbytes:
        raise ValueError(
            f"tensor {name!r} has {end - begin} bytes, but {dtype} {shape} takes {entry.nbytes}"
        )
    # Checked against the end of the file, since the offsets are only a claim too.
    check_room(entry, file_size - start - begin)
    return entry
