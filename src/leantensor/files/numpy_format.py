"""The index of an `.npy` file, or of the `.npy` members of an `.npz` archive."""

import tokenize
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import IO
from zipfile import ZipFile, ZipInfo

from numpy.lib import format as npy

from leantensor.files.archives import open_archive, open_member
from leantensor.files.entries import (
    UNREAD,
    Entry,
    Listing,
    TensorEntry,
    check_room,
    open_at,
    unread_bytes,
)


def index_npy(path: Path) -> Listing:
    """Its one tensor is named after the file."""
    entries = _index_array(path.stem, partial(open_at, path), path.stat().st_size, UNREAD)
    return Listing(entries, is_bare=True)


def index_npz(path: Path, stack: ExitStack) -> Listing:
    """The entries share one open archive, so they can be read until the stack is closed."""
    archive = stack.enter_context(open_archive(path))
    entries: list[Entry] = []
    for member in archive.infolist():
        if not member.is_dir():
            _check_is_array(archive, member)
            name, opener = (
                member.filename.removesuffix(".npy"),
                partial(open_member, archive, member),
            )
            entries += _index_array(name, opener, member.file_size, f"{name} {UNREAD}")
    return Listing(entries)


def _check_is_array(archive: ZipFile, member: ZipInfo) -> None:
    if not member.filename.endswith(".npy"):
        with open_member(archive, member) as stream:
            if stream.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                raise ValueError(
                    "is a zip archive, but not of NumPy, Keras or torch.save: "
                    f"it holds {member.filename!r}"
                )


def _index_array(
    name: str,
    open_from: Callable[[int], AbstractContextManager[IO[bytes]]],
    size: int,
    name_of_rest: str,
) -> list[Entry]:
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
    check_room(name, entry.nbytes, size - offset)
    return [entry, *unread_bytes(size - offset - entry.nbytes, name_of_rest)]
