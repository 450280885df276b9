"""Write a safetensors file tensor by tensor, though its header comes first."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from leantensor.arrays.blocks import blocks
from leantensor.arrays.dtypes import Array
from leantensor.files.safetensors_format import DTYPES, LARGEST_HEADER, LENGTH_BYTES
from leantensor.files.writing import replacing

DTYPE_CODES = {name: code for code, name in DTYPES.items()}
_CHUNK_BYTES = 1 << 20
_ALIGNMENT = 8


class SafetensorsWriter:
    """Data goes after a gap. The header fills that gap at the end, or first widens it."""

    def __init__(self, stream: IO[bytes], header_room: int) -> None:
        self.metadata: dict[str, str] = {}
        self.size = 0  # of the data so far
        self._stream = stream
        self._room = _aligned(min(header_room, LARGEST_HEADER))
        self._header: dict[str, Any] = {}
        stream.seek(LENGTH_BYTES + self._room)

    def __contains__(self, name: object) -> bool:
        return name in self._header or name == "__metadata__"

    def add(self, name: str, array: Array) -> None:
        """`array` has any strides, and a dtype in `DTYPE_CODES`."""
        self._header[name] = {
            "dtype": DTYPE_CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": (self.size, self.size + array.nbytes),
        }
        self.size += array.nbytes
        stored = array.dtype.newbyteorder("<") if array.dtype.kind in "iufc" else array.dtype
        most = _CHUNK_BYTES // array.itemsize
        for piece in (
            [array] if array.size <= most else (array[x] for x in blocks(array.shape, most))
        ):
            self._stream.write(np.ascontiguousarray(piece, stored).reshape(-1).view(np.uint8).data)

    def finish(self) -> None:
        document = {"__metadata__": self.metadata, **self._header}
        header = json.dumps(document, separators=(",", ":")).encode()
        if len(header) > LARGEST_HEADER:
            raise ValueError(
                f"{len(self._header):,} tensors need a header of {len(header):,} bytes, "
                f"but safetensors allows {LARGEST_HEADER:,}; keep fewer"
            )
        if len(header) > self._room:
            self._widen_gap(_aligned(len(header)))
        self._stream.seek(0)
        self._stream.write(self._room.to_bytes(LENGTH_BYTES, "little") + header.ljust(self._room))

    def _widen_gap(self, room: int) -> None:
        # From the end, so that no chunk lands on one that has yet to move.
        for start in reversed(range(0, self.size, _CHUNK_BYTES)):
            self._stream.seek(LENGTH_BYTES + self._room + start)
            chunk = self._stream.read(min(_CHUNK_BYTES, self.size - start))
            self._stream.seek(LENGTH_BYTES + room + start)
            self._stream.write(chunk)
        self._room = room


@contextmanager
def writing_safetensors(
    path: str | os.PathLike[str], header_room: int = 0
) -> Iterator[SafetensorsWriter]:
    """The file appears whole or not at all. A header past `header_room` costs a second pass."""
    with replacing(path) as target, _rewindable(target) as stream:
        writer = SafetensorsWriter(stream, header_room)
        yield writer
        writer.finish()


@contextmanager
def _rewindable(target: IO[bytes]) -> Iterator[IO[bytes]]:
    if target.seekable() and target.readable():
        yield target
        return
    with tempfile.TemporaryFile() as spool:
        yield spool
        spool.seek(0)
        shutil.copyfileobj(spool, target)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
