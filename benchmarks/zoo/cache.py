"""Files that are made once and kept."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from filelock import FileLock
from huggingface_hub import hf_hub_download

from benchmarks.models import CACHE

FOLDER = CACHE / "zoo"
File: TypeAlias = Callable[[], Path]
"""Gives the path of a file, which it first makes if need be."""


def cached(name: str, write: Callable[[Path], object]) -> File:
    def file() -> Path:
        path = FOLDER / name
        partial = FOLDER / "partial" / name
        partial.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{partial}.lock"):  # Tests ask for it from several processes.
            if not path.exists():
                write(partial)
                partial.replace(path)
        return path

    return file


def model(write: Callable[[Path], object]) -> File:
    """Decorates a function that writes a model, which is kept under the function's name."""
    return cached(f"{write.__name__}.onnx", write)


def arrays(make: Callable[[], Mapping[str, Any]]) -> File:
    """Decorates a function that returns a model's inputs."""
    return cached(f"{make.__name__}.npz", lambda path: np.savez(path, **make()))


def downloaded(repository: str, name: str) -> File:
    return functools.cache(lambda: Path(hf_hub_download(repository, name)))
