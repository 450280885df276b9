"""Objects over a socket pair between the audit and its own worker. Arrays are not copied."""

import io
import pickle
import socket
import struct
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

_COUNT = struct.Struct("Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_SMALLEST_SEPARATE_BYTES = 16 * 1024  # below this, a copy is cheaper than a system call


def send(connection: socket.socket, message: object) -> None:
    arrays: list[memoryview] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= _SMALLEST_SEPARATE_BYTES:
            arrays.append(raw)
        return raw.nbytes < _SMALLEST_SEPARATE_BYTES

    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=5, buffer_callback=stays_inline)
    pickler.dispatch_table = {MappingProxyType: _as_dict}
    pickler.dump(message)
    parts = [stream.getbuffer(), *arrays]
    sizes = [len(parts), *(part.nbytes for part in parts)]
    for chunk in (memoryview(b"".join(map(_COUNT.pack, sizes))), *parts):
        connection.sendall(chunk, _NO_SIGPIPE)


def receive(connection: socket.socket) -> Any:
    """Raises EOFError if the other side is gone."""
    (count,) = _COUNT.unpack(_read(connection, _COUNT.size))
    sizes = _COUNT.iter_unpack(_read(connection, count * _COUNT.size))
    pickled, *arrays = (_read(connection, size) for (size,) in sizes)
    return pickle.loads(pickled, buffers=arrays)


def _as_dict(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return dict, (dict(mapping),)


def _read(connection: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while rest.nbytes:
        received = connection.recv_into(rest)
        if not received:
            raise EOFError
        rest = rest[received:]
    return whole
