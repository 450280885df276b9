"""Messages between the audit and its worker, whose Python and NumPy may be of other versions.

A message is JSON, followed by the bytes of its arrays. It passes through a small ring in shared
memory, whose pages stay mapped and cached: a fresh page costs ten times what copying it does. The
pipes carry only the turns. A weight that is mapped from a file is sent as its place in that file.
"""

from __future__ import annotations

import json
import mmap
from collections.abc import Iterator, Mapping
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from leantensor.graph.wire import bytes_of, dtype_named, name_of, place_in_file

if TYPE_CHECKING:
    from leantensor.arrays.dtypes import Array

GREETING = b"\0leantensor worker\0"
_SLOTS, _SLOT_BYTES = 4, 2**21
_SIZE_BYTES = 8
_LEAST_SHARED_BYTES = 2**18  # of an array that is sent only once, though a message repeats it


def create_ring(path: str) -> None:
    with open(path, "wb") as file:  # Written out, since a full disk would later be a crash.
        file.write(bytes(_SLOTS * _SLOT_BYTES))


class Channel:
    """The two sides take turns to send. Raises EOFError or OSError once the other is gone."""

    def __init__(self, reading: IO[bytes], writing: IO[bytes], ring: str) -> None:
        self._reading, self._writing = reading, writing
        with open(ring, "r+b") as file:
            self._ring = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8).reshape(_SLOTS, -1)

    def send(self, message: object) -> None:
        arrays: list[Array] = []
        text = np.frombuffer(json.dumps(_encode(message, arrays)).encode(), np.uint8)
        parts = [np.array([text.size], "<u8"), text, *arrays]
        total = sum(part.nbytes for part in parts)
        slots, room = self._slots_to_fill(total), self._ring[0, :0]
        for part in map(bytes_of, parts):
            while part.size:
                room = room if room.size else next(slots)
                count = min(part.size, room.size)
                room[:count] = part[:count]
                part, room = part[count:], room[count:]
        next(slots, None)

    def receive(self) -> Any:
        slots, left = self._slots_to_empty(), self._ring[0, :0]

        def fill(array: Array) -> Array:
            nonlocal left
            part = bytes_of(array)
            while part.size:
                left = left if left.size else next(slots)
                count = min(part.size, left.size)
                part[:count] = left[:count]
                part, left = part[count:], left[count:]
            return array

        size = int(fill(np.empty(1, "<u8"))[0])
        arrays: list[Array] = []
        message = _decode(json.loads(fill(np.empty(size, np.uint8)).tobytes()), arrays, {})
        for array in arrays:
            fill(array)
        return message

    def close(self) -> None:
        del self._ring
        self._reading.close()
        self._writing.close()

    def _slots_to_fill(self, total: int) -> Iterator[Array]:
        """Asking for the next slot hands the last one over."""
        for number in range(-(-total // _SLOT_BYTES)):
            if number >= _SLOTS:
                self._read(1)
            yield self._ring[number % _SLOTS]
            self._writing.write(total.to_bytes(_SIZE_BYTES, "little"))

    def _slots_to_empty(self) -> Iterator[Array]:
        number = 0
        while True:
            total = int.from_bytes(self._read(_SIZE_BYTES), "little")
            yield self._ring[number % _SLOTS]
            if (number + _SLOTS) * _SLOT_BYTES < total:  # The sender needs this slot again.
                self._writing.write(b"\1")
            number += 1

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = self._reading.read(size - len(data))
            if not more:
                raise EOFError
            data += more
        return data


def _encode(value: Any, arrays: list[Array]) -> Any:
    """Each list stays one; all else that JSON lacks becomes an object with one key."""
    if isinstance(value, (list, tuple)):
        return [_encode(item, arrays) for item in value]
    if isinstance(value, Mapping):
        return {"map": [[_encode(k, arrays), _encode(x, arrays)] for k, x in value.items()]}
    if isinstance(value, (bytes, bytearray)):
        arrays.append(np.frombuffer(value, np.uint8))
        return {"bytes": len(value)}
    if not isinstance(value, (np.ndarray, np.generic)):
        return value
    array = np.asarray(value)
    if array.dtype.kind in "OUST":
        texts = [
            x.decode(errors="surrogateescape") if isinstance(x, bytes) else x for x in array.flat
        ]
        return {"strings": [texts, array.shape]}
    place = place_in_file(array)
    if place is None and array.nbytes > _LEAST_SHARED_BYTES:
        for at, sent in enumerate(arrays):
            if sent is array or _is_reshaped(sent, array):
                return {"again": [at, array.shape]}
    if place is None:
        arrays.append(array if array.dtype.isnative else array.astype(array.dtype.newbyteorder()))
    return {"array": [name_of(array.dtype), array.shape, place]}


def _is_reshaped(a: Array, b: Array) -> bool:
    are_alike = a.size == b.size and a.dtype == b.dtype and a.flags.c_contiguous
    return are_alike and b.flags.c_contiguous and a.ctypes.data == b.ctypes.data


def _decode(value: Any, arrays: list[Array], files: dict[str, Array]) -> Any:
    """The arrays are left for the caller to fill. Bytes arrive as a bytearray."""
    if isinstance(value, list):
        return [_decode(item, arrays, files) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "map":
        return {key: _decode(item, arrays, files) for key, item in content}
    if kind == "bytes":
        data = bytearray(content)
        arrays.append(np.frombuffer(data, np.uint8))
        return data
    if kind == "strings":
        return np.array(content[0], object).reshape(content[1])
    if kind == "again":
        return arrays[content[0]].reshape(content[1])
    name, shape, place = content
    if place is None:
        arrays.append(np.empty(shape, dtype_named(name)))
        return arrays[-1]
    path, offset = place
    if path not in files:
        files[path] = np.memmap(path, np.uint8, "r")
    return np.ndarray(shape, dtype_named(name), files[path].data, offset)
