"""Streams of bytes that are not simply a file: a part of one, or values decoded on the way."""

import io
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from leantensor.arrays.dtypes import Array

Opener = Callable[[], IO[bytes]]  # gives a new, seekable stream each time
Pieces = Generator[Array, None, None]
PIECE_ELEMENTS = 1 << 18


class _Window(io.RawIOBase):
    def __init__(self, path: Path, start: int, length: int) -> None:
        self._start, self._length, self._position = start, length, 0
        self._file = io.FileIO(path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise OSError("a seek to before the start")
        self._position = position
        return position

    def readinto(self, out: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(out)[: max(self._length - self._position, 0)]) or 0
        self._position += count
        return count

    def close(self) -> None:
        if hasattr(self, "_file"):  # not if opening it failed
            self._file.close()
        super().close()


def open_window(path: Path, start: int, length: int) -> IO[bytes]:
    """A stretch of a file, as if it were all of it."""
    return io.BufferedReader(_Window(path, start, length))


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
