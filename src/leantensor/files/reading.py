"""Tell a tensor file's format from its first bytes, and read it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from leantensor.files.entries import TensorEntry
from leantensor.files.numpy_format import index_npy, index_npz
from leantensor.files.safetensors_format import LENGTH_BYTES, index_safetensors


def read_tensors(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Every tensor in the file. That of an `.npy` file is named after the file.

    Raises FileNotFoundError for a missing file and ValueError for any other trouble.
    """
    with open_tensors(path) as entries, _naming(path):
        return {name: entry.read() for name, entry in entries.items()}


@contextmanager
def open_tensors(path: str | os.PathLike[str]) -> Iterator[dict[str, TensorEntry]]:
    """The file's entries by name, with only their headers read. Use them inside the context."""
    with ExitStack() as stack:
        with _naming(path):
            entries = stack.enter_context(_index(Path(path)))
        yield {entry.name: entry for entry in entries}


def _index(path: Path) -> AbstractContextManager[list[TensorEntry]]:
    if path.exists() and not path.is_file():
        raise ValueError("is a folder, not a file" if path.is_dir() else "is not a regular file")
    with path.open("rb") as stream:
        start = stream.read(LENGTH_BYTES + 1)
    if start.startswith(b"\x93NUMPY"):
        return nullcontext(index_npy(path))
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return index_npz(path)
    if start[LENGTH_BYTES:] == b"{":
        return nullcontext(index_safetensors(path))
    raise ValueError("is not an .npz, .npy or safetensors file" if start else "is empty")


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}: no such file") from None
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror or error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
