"""The index of an `.npy` file, or of the `.npy` members of an `.npz` archive."""

import lzma
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from numpy.lib import format as npy

from leantensor.files.entries import TensorEntry, check_room, open_at

# RuntimeError is how zipfile refuses encrypted members and unknown compression.
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def index_npy(path: Path) -> list[TensorEntry]:
    """Its one tensor is named after the file."""
    return [_index_array(path.stem, partial(open_at, path), path.stat().st_size)]


@contextmanager
def index_npz(path: Path) -> Iterator[list[TensorEntry]]:
    """The entries share one open archive, so they can be read until the context ends."""
    try:
        archive = zipfile.ZipFile(path)
    except _ARCHIVE_ERRORS as error:
        raise ValueError("is a truncated or damaged .npz archive") from error
    with archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        if any(member.filename.endswith("data.pkl") for member in members):
            raise ValueError("is a PyTorch pickle, which is never loaded; save it as safetensors")
        yield [
            _index_array(
                member.filename.removesuffix(".npy"),
                partial(_open_member, archive, member),
                member.file_size,
            )
            for member in members
        ]


@contextmanager
def _open_member(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, offset: int
) -> Iterator[IO[bytes]]:
    try:
        with archive.open(member) as stream:
            stream.read(offset)  # Seeking would switch the checksum off.
            yield stream
    except _ARCHIVE_ERRORS as error:
        raise ValueError(f"member {member.filename!r} cannot be read: {error}") from error


def _index_array(
    name: str, open_from: Callable[[int], AbstractContextManager[IO[bytes]]], size: int
) -> TensorEntry:
    with open_from(0) as stream:
        try:
            major, _ = npy.read_magic(stream)
            # Version 3 differs from 2 only in field names, and records are refused below.
            read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(stream)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise ValueError(f"tensor {name!r} has a truncated or invalid .npy header") from error
        offset = stream.tell()

    if dtype.hasobject:
        raise ValueError(f"tensor {name!r} holds pickled Python objects, which are never loaded")
    if dtype.kind == "V":
        raise ValueError(
            f"tensor {name!r} holds records or untyped bytes ({dtype}); "
            "NumPy's files cannot name bfloat16 or float8, so use safetensors for those"
        )
    if any(dim < 0 for dim in shape):
        raise ValueError(f"tensor {name!r} has the negative shape {shape}")
    entry = TensorEntry(name, dtype, shape, partial(open_from, offset), "F" if is_fortran else "C")
    check_room(entry, size - offset)
    return entry
