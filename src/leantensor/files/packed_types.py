"""Types of under a byte, which ONNX, safetensors and PyTorch all pack from the lowest bit up."""

import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import IO

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.files.entries import TensorEntry
from leantensor.files.streams import PIECE_ELEMENTS, Pieces, open_pieces, read_exactly


@cache
def bits_of(dtype: DType) -> int:
    narrow = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    return int(narrow[1]) if narrow else 8 * dtype.itemsize


def packed_size(dtype: DType, count: int) -> int:
    return (count * bits_of(dtype) + 7) // 8


def unpack(raw: Array, dtype: DType, count: int) -> Array:
    """Flat values from their bytes: a view, unless the type is packed."""
    bits = bits_of(dtype)
    if bits >= 8:
        return raw.view(dtype)
    per_group = 8 // math.gcd(bits, 8)  # Each group of values fills whole bytes.
    group_bytes = per_group * bits // 8
    if raw.size % group_bytes:
        raw = np.pad(raw, (0, -raw.size % group_bytes))
    groups = raw.reshape(-1, group_bytes)
    codes = np.empty((len(groups), per_group), np.uint8)
    for place in range(per_group):
        byte, shift = divmod(place * bits, 8)
        column = groups[:, byte] >> shift
        if shift + bits > 8:
            column |= groups[:, byte + 1] << (8 - shift)
        np.bitwise_and(column, (1 << bits) - 1, out=codes[:, place])
    return codes.reshape(-1)[:count].view(dtype)


def packed_entry(
    name: str,
    dtype: DType,
    shape: tuple[int, ...],
    open_raw: Callable[[], AbstractContextManager[IO[bytes]]],
) -> TensorEntry:
    """The entry for stored bytes in C order, which unpacks them if their type is packed."""
    if bits_of(dtype) >= 8:
        return TensorEntry(name, dtype, shape, open_raw)

    def pieces() -> Pieces:
        with open_raw() as stream:
            for left in range(math.prod(shape), 0, -PIECE_ELEMENTS):
                count = min(left, PIECE_ELEMENTS)
                raw = read_exactly(stream, packed_size(dtype, count), f"tensor {name!r}")
                yield unpack(np.frombuffer(raw, np.uint8), dtype, count)

    return TensorEntry(name, dtype, shape, partial(open_pieces, pieces))
