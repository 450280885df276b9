"""Read whole tensors into memory."""

import os
from pathlib import Path
from typing import Any

from leantensor.files.checkpoint import open_checkpoint
from leantensor.files.entries import Entry, PlainEntry, UnreadableEntry
from leantensor.files.trouble import naming


def read_tensors(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Every tensor in a file of any format. That of an `.npy` file is named after the file.

    Raises FileNotFoundError for a missing file and ValueError for any other trouble.
    """
    with open_checkpoint(Path(path)) as checkpoint, naming(path):
        return {name: read_entry(entry) for name, entry in checkpoint.entries.items()}


def read_entry(entry: Entry) -> Any:
    if isinstance(entry, UnreadableEntry):
        raise ValueError(f"holds {entry.reason}, as {entry.name!r}")
    return entry.value if isinstance(entry, PlainEntry) else entry.read()
