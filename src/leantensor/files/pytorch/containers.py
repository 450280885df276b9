"""The two layouts of `torch.save`: a zip archive, and the legacy run of pickles."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from leantensor.files.archives import locate_stored, open_archive, open_member
from leantensor.files.pytorch.pickles import PERSISTENT, Made, parse_pickle
from leantensor.files.pytorch.storage_types import storage_dtype
from leantensor.files.streams import Opener, read_exactly


@dataclass
class Record:
    """The bytes of one storage."""

    reopen: Opener
    size: int
    place: int | zipfile.ZipInfo  # A member that is not compressed becomes an offset once read.

    @contextmanager
    def open(self, offset: int) -> Iterator[IO[bytes]]:
        with self.reopen() as stream:
            place = self.place
            if not isinstance(place, int) and place.compress_type == zipfile.ZIP_STORED:
                place = self.place = locate_stored(stream, place)
            if isinstance(place, int):
                stream.seek(place + offset)
                yield stream
            else:
                with open_archive(stream) as archive, open_member(archive, place, offset) as inner:
                    yield inner


class Saved(NamedTuple):
    content: Any  # as `parse_pickle` gives it
    records: dict[str, Record]
    is_big_endian: bool = False
    unread_bytes: int = 0


def damaged(cause: object) -> ValueError:
    return ValueError(f"is a truncated or damaged PyTorch file: {cause}")


def read_saved(reopen: Opener) -> Saved:
    with reopen() as stream:
        is_archive = stream.read(2) == b"PK"
        stream.seek(0)
        if is_archive:
            return _read_archive(stream, reopen)
        try:
            return _read_legacy(stream, reopen)
        except (ValueError, TypeError, KeyError) as error:
            raise damaged(error) from error


def _read_archive(stream: IO[bytes], reopen: Opener) -> Saved:
    with open_archive(stream) as archive:
        members = {member.filename: member for member in archive.infolist()}
        indexes = [name for name in members if name.endswith("data.pkl")]
        if len(indexes) != 1:
            raise damaged(f"it holds {len(indexes)} members named data.pkl, not one")
        root = indexes[0].removesuffix("data.pkl")
        if f"{root}constants.pkl" in members:
            raise ValueError("is a TorchScript program, which is never loaded; save its state_dict")

        def read(name: str) -> bytes:
            with open_member(archive, members[root + name]) as inner:
                return inner.read()

        index = read("data.pkl")
        is_big_endian = f"{root}byteorder" in members and read("byteorder") == b"big"
    records = {
        name.removeprefix(f"{root}data/"): Record(reopen, member.file_size, member)
        for name, member in members.items()
    }
    try:
        return Saved(parse_pickle(io.BytesIO(index)), records, is_big_endian)
    except ValueError as error:
        raise damaged(error) from error


def _read_legacy(stream: IO[bytes], reopen: Opener) -> Saved:
    _magic, _version, _system, content, keys = (parse_pickle(stream) for _ in range(5))
    # Each storage follows its number of elements, whose size only the pickle tells.
    widths = {key: storage_dtype(kind)[1] for kind, key in _storages(content)}
    records = {}
    for key in keys:
        count = int.from_bytes(read_exactly(stream, 8, "a storage"), "little")
        records[key] = Record(reopen, count * widths[key], stream.tell())
        stream.seek(records[key].size, io.SEEK_CUR)
    end = stream.tell()
    rest = stream.seek(0, io.SEEK_END) - end
    if rest < 0:
        raise ValueError(f"its last {-rest} bytes are missing")
    return Saved(content, records, unread_bytes=rest)


def _storages(content: Any) -> Iterator[tuple[Any, str]]:
    seen, pending = set(), [content]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        match value:
            case Made(callee, ("storage", kind, key, *_)) if callee == PERSISTENT:
                yield kind, key
            case Made():
                pending += [value.args, value.state, value.items, value.elements]
            case dict():
                pending += [*value, *value.values()]
            case list() | tuple() | set() | frozenset():
                pending += value
