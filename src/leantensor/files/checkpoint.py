"""Open a checkpoint or dump of any format as entries by name."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from leantensor.files.detection import Format
from leantensor.files.dump_format import read_kinds
from leantensor.files.entries import Entry, by_name
from leantensor.files.folders import list_folder
from leantensor.files.formats import Opened
from leantensor.files.trouble import naming


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: Format
    entries: dict[str, Entry]  # in the file's order
    metadata: dict[str, Any] = field(default_factory=dict)
    is_bare: bool = False  # It is one array, which may have only the file's name to go by.
    kinds: dict[str, str] | None = None  # Only a dump has them, and its order is that of the run.
    files: tuple[Path, ...] = ()  # all that are read
    optional: dict[str, list[str]] = field(default_factory=dict)  # as in `FolderListing`
    skipped: tuple[str, ...] = ()


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """Use the entries inside the context. Leaving it is an error if a file has changed."""
    with ExitStack() as stack:
        opened = Opened(stack)
        with naming(path):
            checkpoint = _open_folder(path, opened) if path.is_dir() else _open_file(path, opened)
        yield replace(checkpoint, files=tuple(opened.watch.stamps))


def _open_file(path: Path, opened: Opened) -> Checkpoint:
    kind, listing = opened.list_file(path)
    entries = listing.entries
    kinds = read_kinds(listing.metadata) if kind == "safetensors" else None
    if kinds:
        # Another tool may have rewritten the file, with its header in another order.
        places = {name: place for place, name in enumerate(kinds)}
        entries = sorted(entries, key=lambda entry: places.get(entry.name, len(places)))
    return Checkpoint(path, kind, by_name(entries), listing.metadata, listing.is_bare, kinds)


def _open_folder(path: Path, opened: Opened) -> Checkpoint:
    found = list_folder(path, opened)
    return Checkpoint(
        path,
        "sharded",
        by_name(found.entries),
        found.metadata,
        optional=found.optional,
        skipped=tuple(found.skipped),
    )
