"""One tensor in a file, described without reading its values."""

import io
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias, TypeVar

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
    storage: str | None = None  # the quantised form in the file, which the stream decodes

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


@dataclass(frozen=True, slots=True)
class LoadedEntry:
    """A tensor that another library decodes, whole. `storage` names a form other than dense."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]] = field(repr=False)
    storage: str | None = None


@dataclass(frozen=True, slots=True)
class PlainEntry:
    """What a checkpoint holds beside its tensors, such as the epoch."""

    name: str
    value: object


@dataclass(frozen=True, slots=True)
class UnreadableEntry:
    name: str
    reason: str


ArrayEntry: TypeAlias = TensorEntry | LoadedEntry
Entry: TypeAlias = ArrayEntry | PlainEntry | UnreadableEntry
_E = TypeVar("_E", bound=Entry)


def by_name(entries: Iterable[_E]) -> dict[str, _E]:
    named: dict[str, _E] = {}
    for entry in entries:
        if named.setdefault(entry.name, entry) is not entry:
            raise ValueError(f"holds two tensors named {entry.name!r}")
    return named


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
