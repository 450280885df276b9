"""Streams of bytes that are not simply a file: a part of one, or values decoded on the way."""

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import IO, Any, cast

import numpy as np

from leantensor.arrays.dtypes import Array

Pieces = Generator[Array, None, None]
PIECE_ELEMENTS = 1 << 18


class _Decoded(io.RawIOBase):
    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, out: Any) -> int:
        while not self._rest:
            piece = next(self._pieces, None)
            if piece is None:
                return 0
            self._rest = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
        count = min(len(out), len(self._rest))
        out[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


@contextmanager
def open_pieces(produce: Callable[[], Pieces]) -> Iterator[IO[bytes]]:
    """The bytes of arrays that follow each other in C order, each made when it is needed."""
    with closing(produce()) as pieces:
        yield cast(IO[bytes], _Decoded(pieces))


def read_exactly(stream: IO[bytes], count: int, subject: str) -> bytes:
    content = stream.read(count)
    if len(content) < count:
        raise ValueError(f"{subject} is truncated")
    return content
