"""The files that a path given as inputs stands for."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from leantensor.files.checkpoint import open_checkpoint
from leantensor.files.polygraphy_format import starts_polygraphy

_SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth", ".pb")


def expand(path: Path, role: str = "input") -> list[Path]:
    if not path.is_dir():
        return [path]
    children = sorted(x for x in path.iterdir() if x.name[0] != ".")
    if numbered := _numbered(children, rf"{role}_(\d+)\.pb"):
        return numbered
    files = [x for x in children if not x.is_dir() and _holds_inputs(x)]
    for folder in _numbered(children, r"test_data_set_(\d+)"):
        files += expand(folder, role)
    if not files:
        raise ValueError(
            f"{path}: the folder holds no test_data_set, no Polygraphy JSON, "
            f"and no file that ends in {', '.join(_SUFFIXES)}"
        )
    return files


def _numbered(paths: list[Path], pattern: str) -> list[Path]:
    matches = ((re.fullmatch(pattern, x.name, re.IGNORECASE), x) for x in paths)
    return [path for _, path in sorted((int(match[1]), x) for match, x in matches if match)]


def _holds_inputs(file: Path) -> bool:
    suffix = file.suffix.lower()
    return suffix in _SUFFIXES or (suffix == ".json" and starts_polygraphy(file))


def files_of_inputs(paths: Iterable[Path], role: str = "input") -> set[Path]:
    """With shards and external data. Trouble is left for whoever loads them to report."""
    files: set[Path] = set()
    for path in paths:
        with contextlib.suppress(ValueError, OSError):
            files.update(expand(path, role))
    for file in list(files):
        with contextlib.suppress(ValueError, OSError, ImportError), open_checkpoint(file) as opened:
            files.update(opened.files)
    return files
