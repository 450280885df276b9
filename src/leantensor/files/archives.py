"""Zip archives, which hold both `.npz` files and PyTorch checkpoints."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

# RuntimeError is how zipfile refuses encrypted members and unknown compression.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def open_archive(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except _ARCHIVE_ERRORS as error:
        raise ValueError("is a truncated or damaged .npz or PyTorch archive") from error


@contextmanager
def open_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, offset: int = 0
) -> Iterator[IO[bytes]]:
    """The member's checksum is verified when its last byte is read."""
    try:
        with archive.open(member) as stream:
            stream.read(offset)  # Seeking would switch the checksum off.
            yield stream
    except _ARCHIVE_ERRORS as error:
        raise ValueError(f"member {member.filename!r} cannot be read: {error}") from error
