"""The index of a safetensors file: a length, that many bytes of JSON, then the data."""

import itertools
import math
from functools import partial
from pathlib import Path
from typing import Any

from leantensor.arrays.dtypes import named_dtype
from leantensor.files.entries import Listing, TensorEntry, check_room, open_at, unread_bytes
from leantensor.files.json_documents import parse_json
from leantensor.files.packed_types import bits_of, packed_entry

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
_READABLE = DTYPES | {"F4": "float4_e2m1fn", "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"}


def read_header(path: Path, offset: int = 0) -> tuple[dict[str, Any], int]:
    """The header that begins at `offset`, and where the data after it begins."""
    available = path.stat().st_size - offset
    with open_at(path, offset) as stream:
        header_size = int.from_bytes(stream.read(LENGTH_BYTES), "little")
        if header_size > min(available - LENGTH_BYTES, LARGEST_HEADER):
            raise ValueError(
                f"is truncated or damaged: it claims a safetensors header of {header_size} bytes, "
                f"and has {available} in all"
            )
        header = parse_json(stream.read(header_size), "has a safetensors header")
    return header, offset + LENGTH_BYTES + header_size


def index_safetensors(path: Path) -> Listing:
    """The entries in the header's order, and its metadata."""
    (header, start), file_size = read_header(path), path.stat().st_size
    metadata = header.pop("__metadata__", None)
    entries = [_index_tensor(path, name, x, start, file_size) for name, x in header.items()]
    covered = _count_covered({name: fields["data_offsets"] for name, fields in header.items()})
    rest = unread_bytes(file_size - start - covered)
    return Listing([*entries, *rest], metadata if isinstance(metadata, dict) else {})


def _count_covered(offsets: dict[str, list[int]]) -> int:
    spans = sorted((begin, end, name) for name, (begin, end) in offsets.items() if end > begin)
    for (_, end, first), (begin, _, second) in itertools.pairwise(spans):
        if begin < end:
            raise ValueError(f"the offsets of tensors {first!r} and {second!r} overlap")
    return sum(end - begin for begin, end, _ in spans)


def _index_tensor(path: Path, name: str, fields: Any, start: int, file_size: int) -> TensorEntry:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            pass
        case _:
            raise ValueError(f"tensor {name!r} has an invalid safetensors header")
    if code not in _READABLE:
        raise ValueError(f"tensor {name!r} has the unsupported dtype {code!r}")

    dtype = named_dtype(_READABLE[code])
    size, rest = divmod(math.prod(shape) * bits_of(dtype), 8)
    if rest:
        raise ValueError(f"tensor {name!r} is {code} {shape}, which does not fill whole bytes")
    if end - begin != size:
        raise ValueError(
            f"tensor {name!r} has {end - begin} bytes, but {code} {shape} takes {size}"
        )
    # Checked against the end of the file, since the offsets are only a claim too.
    check_room(name, size, file_size - start - begin)
    return packed_entry(name, dtype, tuple(shape), partial(open_at, path, start + begin))
