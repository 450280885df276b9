"""ONNX's bytes without the onnx package, which a runtime's own environment may lack.

Protobuf merges concatenated messages. So weights can follow the rest of a model as views of their
arrays, where filling in a proto and serialising it would copy each three times.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from leantensor.arrays.dtypes import Array, DType

    Chunks = list[bytes | memoryview]

LARGEST_MESSAGE = 2**31 - 1
# The types that NumPy lacks, by their names in ml_dtypes: ONNX's number, and the bits of each.
NARROW_TYPES = {
    "bfloat16": (16, 16),
    "float8_e4m3fn": (17, 8),
    "float8_e4m3fnuz": (18, 8),
    "float8_e5m2": (19, 8),
    "float8_e5m2fnuz": (20, 8),
    "uint4": (21, 4),
    "int4": (22, 4),
    "float4_e2m1fn": (23, 4),
    "float8_e8m0fnu": (24, 8),
    "uint2": (25, 2),
    "int2": (26, 2),
    "float6_e2m3fn": (27, 6),
    "float6_e3m2fn": (28, 6),
}
_GRAPH, _INITIALIZER, _RAW_DATA, _EXTERNAL_DATA = 7, 5, 9, 13
_IS_EXTERNAL = bytes([14 << 3, 1])


def name_of(dtype: DType) -> str:
    return dtype.names[0] if dtype.names else dtype.name


def dtype_named(name: str) -> DType:
    """Without ml_dtypes, a narrow type is a record whose one field has that name."""
    if name not in NARROW_TYPES:
        return np.dtype(name)
    try:
        import ml_dtypes

        narrow: DType = np.dtype(getattr(ml_dtypes, name))
        return narrow
    except (ImportError, AttributeError):
        return np.dtype([(name, "u2" if NARROW_TYPES[name][1] == 16 else "u1")])


def raw_size(dtype: DType, shape: Sequence[int]) -> int:
    return (math.prod(shape) * _bits(dtype) + 7) // 8


def bytes_of(array: Array) -> Array:
    """A numeric array's memory as flat uint8: a view, where the layout allows."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def to_raw(array: Array) -> Array:
    """As `bytes_of`, but types of under a byte are packed."""
    bits, raw = _bits(array.dtype), bytes_of(array)
    if bits >= 8:
        return raw
    if bits == 4:  # The type of large weights, so it avoids a byte for each bit.
        packed = raw[::2] & 15
        packed[: raw.size // 2] |= raw[1::2] << 4
        return packed
    each = np.unpackbits(raw[:, None], axis=1, count=bits, bitorder="little")
    return np.packbits(each, bitorder="little")


def from_raw(raw: Array, dtype: DType, shape: Sequence[int]) -> Array:
    """The inverse of `to_raw`: a view of `raw`, unless the type is packed."""
    bits = _bits(dtype)
    if bits < 8:
        each = np.unpackbits(raw, count=math.prod(shape) * bits, bitorder="little")
        raw = np.packbits(each.reshape(-1, bits), axis=1, bitorder="little").reshape(-1)
    return raw.view(dtype).reshape(tuple(shape))


def place_in_file(array: Array) -> tuple[str, int] | None:
    """The file and the offset, for an array that is mapped read-only."""
    if array.flags.writeable or not (array.flags.c_contiguous and array.dtype.isnative):
        return None
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not (isinstance(owner, np.memmap) and owner.mode == "r" and owner.filename and array.size):
        return None
    path = os.fspath(owner.filename)
    return (
        (path, owner.offset + array.ctypes.data - owner.ctypes.data)
        if os.path.isfile(path)
        else None
    )


def inline_weight(header: bytes, array: Array) -> Chunks:
    """What to append to a model. `header` is a TensorProto that has all but the data."""
    return weight([header, *_field(_RAW_DATA, [to_raw(array).data])])


def external_weight(header: bytes, **entries: Any) -> Chunks:
    chunks: Chunks = [header, _IS_EXTERNAL]
    for key, value in entries.items():
        pair = [*_field(1, [key.encode()]), *_field(2, [str(value).encode()])]
        chunks += _field(_EXTERNAL_DATA, pair)
    return weight(chunks)


def weight(tensor: Chunks) -> Chunks:
    return _field(_GRAPH, _field(_INITIALIZER, tensor))


def _bits(dtype: DType) -> int:
    return NARROW_TYPES.get(name_of(dtype), (0, 8 * dtype.itemsize))[1]


def _field(number: int, content: Chunks) -> Chunks:
    """A length-delimited field."""
    return [_varint(number << 3 | 2) + _varint(sum(map(len, content))), *content]


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
