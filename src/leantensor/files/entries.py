"""One tensor in a file, described without reading its values."""

import io
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

UNREAD = "(unread bytes)"
_CHUNK_BYTES = 1 << 22
_LONGEST_METADATA = 200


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
    file: Path | None = None  # if it is a whole file, which can still be compared byte for byte


ArrayEntry: TypeAlias = TensorEntry | LoadedEntry
Entry: TypeAlias = ArrayEntry | PlainEntry | UnreadableEntry
_E = TypeVar("_E", bound=Entry)


@dataclass(frozen=True)
class Listing:
    """What one file holds."""

    entries: Sequence[Entry]
    metadata: dict[str, Any] = field(default_factory=dict)
    is_bare: bool = False  # It is one array, which may have only the file's name to go by.
    files: Sequence[Path] = ()  # others that its entries read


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


def check_room(name: str, size: int, available: int) -> None:
    if size > available:
        raise ValueError(
            f"tensor {name!r} is truncated: its header claims {size} bytes, "
            f"but only {max(available, 0)} follow"
        )


def unread_bytes(count: int, name: str = UNREAD) -> list[UnreadableEntry]:
    """The entry for bytes outside every tensor, as when two files were written into one."""
    return [UnreadableEntry(name, f"{count:,} bytes that belong to no tensor")] if count else []


def brief(value: Any) -> Any:
    """A value of a file's metadata as JSON can hold it, or a checksum in place of a long one."""
    if isinstance(value, bool | int | float):
        return value
    text = value if isinstance(value, str) else repr(value)
    if len(text) <= _LONGEST_METADATA:
        return text
    return f"{text[:40]}... (CRC-32 {zlib.crc32(text.encode(errors='replace')):08x})"
