"""The tensors of a GGUF file. The `gguf` package decodes the quantised ones.

Its reader is not used: it maps the file, and takes many seconds over a tokenizer's vocabulary.
"""

import math
import struct
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, named_dtype
from leantensor.files.entries import (
    Entry,
    Listing,
    TensorEntry,
    UnreadableEntry,
    brief,
    open_at,
)
from leantensor.files.extras import import_extra
from leantensor.files.streams import PIECE_ELEMENTS, Pieces, open_pieces, read_exactly

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32
_PLAIN_TYPES = {"BF16": "bfloat16"} | {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind in (("F", "float"), ("I", "int"))
    for bits in (8, 16, 32, 64)
}


class _Header:
    def __init__(self, stream: IO[bytes], size: int, errors: str) -> None:
        self._stream, self._size, self._errors = stream, size, errors
        self.item_kind: int | None = None  # of the last array

    def take(self, count: int) -> bytes:
        return read_exactly(self._stream, min(count, self._size + 1), "its GGUF header")

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def numbers(self, code: str, count: int) -> list[Any]:
        return list(np.frombuffer(self.take(count * struct.calcsize(code)), f"<{code}").tolist())

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors=self._errors)

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset. GGUF lists a shape from its fastest axis."""
        name, shape = self.text(), self.numbers("Q", self.number("I"))
        return name, tuple(reversed(shape)), self.number("I"), self.number("Q")

    def value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise ValueError(f"has a GGUF header with the unknown value type {kind}")
        kind, count = self.number("I"), self.number("Q")
        self.item_kind = kind
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind], count)
        return [self.value(kind) for _ in range(count)]


class GgufContents(NamedTuple):
    metadata: dict[str, Any]
    kinds: dict[str, tuple[int, int | None]]  # of each value, and of an array's items
    tensors: list[tuple[str, tuple[int, ...], int, int]]  # name, shape, type and place in the file


def read_contents(path: Path, errors: str = "backslashreplace") -> GgufContents:
    """`errors` says what becomes of text that is not UTF-8."""
    metadata, kinds = {}, {}
    with open_at(path, len(b"GGUF")) as stream:
        header = _Header(stream, path.stat().st_size, errors)
        if (version := header.number("I")) not in (2, 3):
            raise ValueError(f"is GGUF of version {version}; only little-endian 2 and 3 are read")
        tensors, fields = header.numbers("Q", 2)
        for _ in range(fields):
            key, kind = header.text(), header.number("I")
            metadata[key], kinds[key] = (
                header.value(kind),
                (kind, header.item_kind if kind == _ARRAY else None),
            )
        described = [header.tensor() for _ in range(tensors)]
        start = stream.tell()
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not (isinstance(alignment, int) and alignment > 0):
        raise ValueError(f"has the invalid alignment {alignment!r}")
    start += -start % alignment
    return GgufContents(metadata, kinds, [(a, b, c, start + at) for a, b, c, at in described])


def index_gguf(path: Path) -> Listing:
    gguf, found = import_extra("gguf", "gguf", "a GGUF file"), read_contents(path)
    entries = [_index_tensor(gguf, path, *x) for x in found.tensors]
    return Listing(entries, {key: brief(x) for key, x in found.metadata.items()})


def _index_tensor(
    gguf: Any, path: Path, name: str, shape: tuple[int, ...], code: int, offset: int
) -> Entry:
    if code not in gguf.GGML_QUANT_SIZES:
        return UnreadableEntry(name, f"a tensor of the type {code}, which gguf does not know")
    kind = gguf.GGMLQuantizationType(code)
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count, rest = divmod(math.prod(shape), per_block)
    if rest:
        raise ValueError(f"tensor {name!r} does not fill whole blocks of {kind.name}")
    if count and offset + count * block_bytes > path.stat().st_size:
        raise ValueError(f"tensor {name!r} is truncated")
    open_raw = partial(open_at, path, offset)
    if kind.name in _PLAIN_TYPES:
        return TensorEntry(name, named_dtype(_PLAIN_TYPES[kind.name]), shape, open_raw)

    def pieces() -> Pieces:
        step = PIECE_ELEMENTS // per_block
        with open_raw() as stream:
            for left in range(count, 0, -step):
                raw = read_exactly(stream, min(left, step) * block_bytes, f"tensor {name!r}")
                with np.errstate(all="ignore"):
                    values = gguf.dequantize(np.frombuffer(raw, np.uint8), kind)
                yield values.astype(FLOAT32, copy=False)

    try:
        gguf.dequantize(np.zeros(block_bytes, np.uint8), kind)
    except NotImplementedError:
        return UnreadableEntry(name, f"a {kind.name} tensor, which gguf cannot decode")
    return TensorEntry(name, FLOAT32, shape, partial(open_pieces, pieces), storage=kind.name)
