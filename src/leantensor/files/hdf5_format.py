"""The datasets of an HDF5 file, on its own or inside a `.keras` archive."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from leantensor.arrays.blocks import blocks
from leantensor.arrays.dtypes import Array, is_ml_dtype, named_dtype
from leantensor.files.archives import locate_stored, open_archive, open_member
from leantensor.files.entries import (
    Entry,
    Listing,
    LoadedEntry,
    TensorEntry,
    UnreadableEntry,
    brief,
)
from leantensor.files.extras import import_extra
from leantensor.files.streams import Pieces, open_pieces, open_window

_PIECE_BYTES = 1 << 22
_CHUNK_CACHE_BYTES = 1 << 26  # A compressed chunk that several pieces share is unpacked once.
_KERAS_WEIGHTS = "model.weights.h5"
_KERAS_SETTINGS = ("config.json", "metadata.json")


def index_hdf5(path: Path, stack: ExitStack) -> Listing:
    # Given a path, HDF5 would lock the file against the training run that writes it.
    return _index_stream(stack.enter_context(path.open("rb")), stack)


def index_keras(path: Path, stack: ExitStack) -> Listing:
    archive = stack.enter_context(open_archive(path))
    members = {x.filename: x for x in archive.infolist() if not x.is_dir()}
    if _KERAS_WEIGHTS not in members:
        raise ValueError(f"is a Keras archive without {_KERAS_WEIGHTS}; name its weights' file")
    weights = members.pop(_KERAS_WEIGHTS)
    if weights.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as stream:
            start = locate_stored(stream, weights)
        inner = stack.enter_context(open_window(path, start, weights.file_size))
    else:
        inner = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with open_member(archive, weights) as stream:
            shutil.copyfileobj(stream, inner)
    listing = _index_stream(inner, stack)
    assets = [
        TensorEntry(name, np.dtype(np.uint8), (x.file_size,), partial(open_member, archive, x))
        for name, x in members.items()
        if name not in _KERAS_SETTINGS
    ]
    return Listing([*listing.entries, *assets], listing.metadata)


def _index_stream(stream: IO[bytes], stack: ExitStack) -> Listing:
    h5py = import_extra("h5py", "hdf5", "an HDF5 or Keras file")
    entries: list[Entry] = []
    attributes: dict[str, Any] = {}
    with _translating("is a truncated or damaged HDF5 file"):
        file = stack.enter_context(h5py.File(stream, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES))
        links: list[tuple[str, Any]] = [("", None)]
        file.visititems_links(lambda *named: links.append(named))
        for name, link in links:
            if isinstance(link, h5py.ExternalLink):
                entries.append(UnreadableEntry(name, "a link to another file"))
            elif isinstance(link, h5py.SoftLink):  # What it leads to is listed under its own name.
                attributes[name] = f"a link to {link.path}"
            else:
                node = file[name or "/"]
                attributes |= {f"{name}@{key}": _attribute(node, key) for key in node.attrs}
                if isinstance(node, h5py.Dataset):
                    entries.append(_index_dataset(h5py, file, name))
    return Listing(entries, attributes)


def _attribute(node: Any, key: str) -> Any:
    try:
        return brief(np.asarray(node.attrs[key]).tolist())
    except (OSError, TypeError):  # a type that h5py cannot read
        return None


def _index_dataset(h5py: Any, file: Any, name: str) -> Entry:
    dataset = file[name]
    dtype, shape = dataset.dtype, dataset.shape
    if dataset.is_virtual or dataset.external:
        return UnreadableEntry(name, "a dataset whose values are in other files")
    if shape is None:
        return UnreadableEntry(name, "a dataset with no values")

    # Opened anew each time, because an open dataset keeps its cache of chunks.
    def read_strings() -> Array:
        with _translating(f"dataset {name!r} cannot be read"):
            return np.asarray(file[name][...], object)

    def pieces() -> Pieces:
        with _translating(f"dataset {name!r} cannot be read"):
            opened = file[name]
            for block in blocks(shape, max(1, _PIECE_BYTES // dtype.itemsize)):
                yield np.asarray(opened[block or ...])

    if dtype.hasobject and h5py.check_string_dtype(dtype):
        return LoadedEntry(name, np.dtype(object), shape, read_strings)
    if dtype.kind == "V" and not dtype.names:
        dtype = _declared_dtype(dataset)
    if dtype.hasobject or (dtype.kind == "V" and not is_ml_dtype(dtype)):
        return UnreadableEntry(name, "a dataset of records, references or untyped bytes")
    return TensorEntry(name, dtype, shape, partial(open_pieces, pieces))


def _declared_dtype(dataset: Any) -> Any:
    """Keras stores bfloat16 as opaque bytes, and names it in an attribute."""
    is_bfloat16 = str(dataset.attrs.get("dtype")) == "bfloat16" and dataset.dtype.itemsize == 2
    return named_dtype("bfloat16") if is_bfloat16 else dataset.dtype


@contextmanager
def _translating(problem: str) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError, TypeError, OverflowError) as error:
        raise ValueError(f"{problem}: {error}") from error
