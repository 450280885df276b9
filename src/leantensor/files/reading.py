"""Read a file of plain arrays: `.npy`, `.npz` or safetensors."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from leantensor.files.detection import detect_format
from leantensor.files.entries import TensorEntry, by_name
from leantensor.files.numpy_format import index_npy, index_npz
from leantensor.files.safetensors_format import index_safetensors


def read_tensors(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Every tensor in the file. That of an `.npy` file is named after the file.

    Raises FileNotFoundError for a missing file and ValueError for any other trouble.
    """
    with open_tensors(path) as entries, naming(path):
        return {name: entry.read() for name, entry in entries.items()}


@contextmanager
def open_tensors(path: str | os.PathLike[str]) -> Iterator[dict[str, TensorEntry]]:
    """The file's entries by name, with only their headers read. Use them inside the context."""
    with ExitStack() as stack:
        with naming(path):
            entries = by_name(stack.enter_context(_index(Path(path))))
        yield entries


def _index(path: Path) -> AbstractContextManager[list[TensorEntry]]:
    match detect_format(path):
        case "npy":
            return nullcontext(index_npy(path))
        case "npz":
            return index_npz(path)
        case "safetensors":
            return nullcontext(index_safetensors(path)[0])
        case "pytorch":
            raise ValueError("is a PyTorch pickle, which is not loaded here; use safetensors")
    raise ValueError("is not an .npz, .npy or safetensors file")


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name in front of any trouble with it."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}: no such file") from None
    except OSError as error:
        raise ValueError(f"{path}: cannot be read: {error.strerror or error}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
