"""One tensor in a file, described without reading its values."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True, slots=True)
class TensorEntry:
    """`open_bytes` gives a stream that stands at the first of `nbytes` bytes, in `order`."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    open_bytes: Callable[[], AbstractContextManager[IO[bytes]]] = field(repr=False)
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> NDArray[Any]:
        """The whole tensor, with no second copy on the way."""
        try:
            raw = np.empty(self.nbytes, np.uint8)
        except (MemoryError, ValueError):
            raise ValueError(
                f"tensor {self.name!r} claims {self.nbytes} bytes, which do not fit in memory"
            ) from None
        with self.open_bytes() as stream:
            filled = 0
            while filled < raw.size:
                chunk = stream.read(min(_CHUNK_BYTES, raw.size - filled))
                if not chunk:
                    raise ValueError(f"tensor {self.name!r} is truncated")
                raw[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                filled += len(chunk)
        return np.ndarray(self.shape, self.dtype, raw, order=self.order)


@contextmanager
def open_at(path: Path, offset: int) -> Iterator[io.BufferedReader]:
    with path.open("rb") as stream:
        stream.seek(offset)
        yield stream


def check_room(entry: TensorEntry, available: int) -> None:
    if entry.nbytes > available:
        raise ValueError(
            f"tensor {entry.name!r} is truncated: its header claims {entry.nbytes} bytes, "
            f"but only {max(available, 0)} follow"
        )
