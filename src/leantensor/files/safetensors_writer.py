"""Write a safetensors file tensor by tensor, though its header comes first."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from leantensor.arrays.blocks import blocks
from leantensor.arrays.dtypes import Array
from leantensor.files.destinations import replacing
from leantensor.files.safetensors_format import DTYPES, LARGEST_HEADER, LENGTH_BYTES

DTYPE_CODES = {name: code for code, name in DTYPES.items()}
_CHUNK_BYTES = 1 << 20
_ALIGNMENT = 8


class _Placed(NamedTuple):
    code: str
    shape: tuple[int, ...]
    lane: int
    start: int
    end: int


class SafetensorsWriter:
    """Data goes after a gap. The header fills that gap at the end, or first widens it.

    The format allows no padding, yet each tensor is to begin at a multiple of its element's size.
    So one whose length would misalign the next waits in a spool, which is appended at the end.
    """

    def __init__(self, stream: IO[bytes], header_room: int, spools: dict[int, IO[bytes]]) -> None:
        self.metadata: dict[str, str] = {}
        self.size = 0  # of the data so far
        self._stream = stream
        self._lanes = {_ALIGNMENT: stream, **spools}  # by what divides each length in them
        self._lane_sizes = dict.fromkeys(self._lanes, 0)
        self._room = _aligned(min(header_room, LARGEST_HEADER))
        self._header: dict[str, _Placed] = {}
        stream.seek(LENGTH_BYTES + self._room)

    def __contains__(self, name: object) -> bool:
        return name in self._header or name == "__metadata__"

    def add(self, name: str, array: Array) -> None:
        """`array` has any strides, and a dtype in `DTYPE_CODES`."""
        lane = math.gcd(array.nbytes, _ALIGNMENT)
        code, start = DTYPE_CODES[array.dtype.name], self._lane_sizes[lane]
        self._header[name] = _Placed(code, array.shape, lane, start, start + array.nbytes)
        self._lane_sizes[lane] += array.nbytes
        self.size += array.nbytes
        stored = array.dtype.newbyteorder("<") if array.dtype.kind in "iufc" else array.dtype
        most = _CHUNK_BYTES // array.itemsize
        for piece in (
            [array] if array.size <= most else (array[x] for x in blocks(array.shape, most))
        ):
            flat = np.ascontiguousarray(piece, stored).reshape(-1)
            self._lanes[lane].write(flat.view(np.uint8).data)

    def finish(self) -> None:
        starts, end = {}, 0
        for lane in sorted(self._lanes, reverse=True):
            starts[lane], end = end, end + self._lane_sizes[lane]
            if lane != _ALIGNMENT:
                self._lanes[lane].seek(0)
                shutil.copyfileobj(self._lanes[lane], self._stream)
        document: dict[str, Any] = {"__metadata__": self.metadata}
        for name, (code, shape, lane, start, end) in self._header.items():
            offsets = starts[lane] + start, starts[lane] + end
            document[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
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
    with replacing(path) as target, _rewindable(target) as stream, ExitStack() as stack:
        # Beside the file, since the system's temporary folder may be memory.
        folder = os.path.dirname(os.path.realpath(path)) if stream is target else None
        spool = partial(tempfile.SpooledTemporaryFile, _CHUNK_BYTES, dir=folder)
        spools: dict[int, IO[bytes]] = {lane: stack.enter_context(spool()) for lane in (4, 2, 1)}
        writer = SafetensorsWriter(stream, header_room, spools)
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
