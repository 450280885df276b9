"""Zip archives, which hold `.npz` files, Keras models and PyTorch checkpoints."""

import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from leantensor.files.streams import read_exactly

# RuntimeError is how zipfile refuses encrypted members and unknown compression.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)
_CHUNK_BYTES = 1 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extras
_END_MARK, _END_BYTES = b"PK\x05\x06", 22


def open_archive(source: Path | IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(source)
    except _ARCHIVE_ERRORS as error:
        raise ValueError("is a truncated or damaged .npz, Keras or PyTorch archive") from error


def fills_file(archive: zipfile.ZipFile, path: Path) -> bool:
    """zipfile reads the last archive in a file, and passes over whatever surrounds it."""
    with path.open("rb") as stream:
        stream.seek(-_END_BYTES - len(archive.comment), io.SEEK_END)
        ends_there = stream.read(len(_END_MARK)) == _END_MARK
    return ends_there and not min((x.header_offset for x in archive.infolist()), default=0)


@contextmanager
def open_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, offset: int = 0
) -> Iterator[IO[bytes]]:
    """The member's checksum is verified when its last byte is read."""
    try:
        with archive.open(member) as stream:
            for left in range(offset, 0, -_CHUNK_BYTES):  # Seeking would switch the checksum off.
                stream.read(min(left, _CHUNK_BYTES))
            yield stream
    except _ARCHIVE_ERRORS as error:
        raise ValueError(f"member {member.filename!r} cannot be read: {error}") from error


def locate_stored(stream: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where an uncompressed member's bytes begin, once they have passed their checksum."""
    subject = f"member {member.filename!r}"
    stream.seek(member.header_offset)
    lengths = _LOCAL_HEADER.unpack(read_exactly(stream, _LOCAL_HEADER.size, subject))
    start = stream.seek(sum(lengths), io.SEEK_CUR)
    if member.CRC:  # torch can be told to write none
        checksum = 0
        for left in range(member.file_size, 0, -_CHUNK_BYTES):
            checksum = zlib.crc32(read_exactly(stream, min(left, _CHUNK_BYTES), subject), checksum)
        if checksum != member.CRC:
            raise ValueError(f"{subject} cannot be read: it fails its checksum")
    return start
