"""Open a checkpoint or dump of any format as entries by name."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from leantensor.files.detection import Format, detect_format
from leantensor.files.dump_format import read_kinds
from leantensor.files.entries import Entry, by_name
from leantensor.files.numpy_format import index_npy, index_npz
from leantensor.files.reading import naming
from leantensor.files.safetensors_format import index_safetensors
from leantensor.files.shards import find_shards
from leantensor.files.torch_format import index_torch


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: Format
    entries: dict[str, Entry]  # in the file's order
    metadata: dict[str, Any] = field(default_factory=dict)
    is_bare: bool = False  # It is one array, which has only the file's name to go by.
    kinds: dict[str, str] | None = None  # Only a dump has them, and its order is that of the run.


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """Use the entries inside the context."""
    with ExitStack() as stack:
        with naming(path):
            kind = "sharded" if path.is_dir() else detect_format(path)
            opened = _open_shards(path, stack) if kind == "sharded" else _open(path, kind, stack)
        yield opened


def _open(path: Path, kind: Format | None, stack: ExitStack) -> Checkpoint:
    entries: Sequence[Entry]
    metadata: dict[str, Any] = {}
    is_bare, kinds = False, None
    match kind:
        case "npy":
            entries, is_bare = index_npy(path), True
        case "npz":
            entries = stack.enter_context(index_npz(path))
        case "safetensors":
            entries, metadata = index_safetensors(path)
            if kinds := read_kinds(metadata):
                # Another tool may have rewritten the file, with its header in another order.
                places = {name: place for place, name in enumerate(kinds)}
                entries = sorted(entries, key=lambda entry: places.get(entry.name, len(places)))
        case "pytorch":
            entries, is_bare = index_torch(path)
        case "onnx":
            from leantensor.files.onnx_format import index_onnx  # onnx is slow to import

            entries = index_onnx(path)
        case _:
            raise ValueError("is not a safetensors, .npy, .npz, PyTorch or ONNX file")
    return Checkpoint(path, kind, by_name(entries), metadata, is_bare, kinds)


def _open_shards(path: Path, stack: ExitStack) -> Checkpoint:
    whole = Checkpoint(path, "sharded", {})
    homes: dict[str, str] = {}
    for shard in find_shards(path):
        with naming(f"shard {shard.name!r}"):
            part = _open(shard.path, detect_format(shard.path), stack)
            for name in shard.promised:
                if name not in part.entries:
                    raise ValueError(f"lacks tensor {name!r}, which the index places there")
        for name in part.entries:
            if homes.setdefault(name, shard.name) != shard.name:
                raise ValueError(f"tensor {name!r} is in both {homes[name]!r} and {shard.name!r}")
        whole.entries.update(part.entries)
        whole.metadata.update(part.metadata)
    return whole
