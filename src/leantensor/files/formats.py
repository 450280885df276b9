"""List what one file holds, whatever its format."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from leantensor.files.detection import Format, decode_text, detect_format, is_text, peek
from leantensor.files.entries import UNREAD, Entry, Listing, by_name
from leantensor.files.numpy_format import index_npy, index_npz
from leantensor.files.safetensors_format import index_safetensors
from leantensor.files.shards import Shard, read_index
from leantensor.files.trouble import Watch, naming

FORMAT_NAMES = "safetensors, NumPy, PyTorch, ONNX, Keras, HDF5 or GGUF"


class Opened:
    """Files that stay open, and watched, until the stack is closed."""

    def __init__(self, stack: ExitStack) -> None:
        self.watch = stack.enter_context(Watch())
        self._stack = stack

    def list_file(self, path: Path) -> tuple[Format, Listing]:
        self.watch.add([path])
        kind = detect_format(path)
        if kind is None and is_text(start := peek(path)):
            begins = decode_text(start).lstrip()[:20]
            raise ValueError(f"is text that begins {begins!r}, and so neither JSON nor ONNX")
        if kind is None:
            raise ValueError(f"is not a {FORMAT_NAMES} file")
        listing = self._list(path, kind)
        self.watch.add(listing.files)
        return kind, replace(listing, files=[path, *listing.files])

    def list_shards(self, shards: list[Shard]) -> Listing:
        parts = {}
        for shard in shards:
            with naming(f"shard {shard.name!r}"):
                if detect_format(shard.path) == "sharded":
                    raise ValueError("is JSON, not a file of tensors")
                parts[shard.name] = self.list_file(shard.path)[1]
                held = set(by_name(parts[shard.name].entries))
                held |= {f"/{x.rpartition('/')[0]}" for x in held} if shard.by_group else set()
                for name in shard.promised:
                    if name not in held:
                        raise ValueError(f"lacks tensor {name!r}, which the index places there")
        return merge_shards(parts)

    def _list(self, path: Path, kind: Format) -> Listing:
        # The rarer formats are imported on demand: onnx alone takes longer than a small diff.
        match kind:
            case "npy":
                return index_npy(path)
            case "npz":
                return index_npz(path, self._stack)
            case "safetensors":
                return index_safetensors(path)
            case "sharded":
                return self.list_shards(read_index(path))
            case "pytorch":
                from leantensor.files.pytorch.leaves import index_torch

                return index_torch(lambda: path.open("rb"), path.stem)
            case "pt2":
                from leantensor.files.pytorch.exported import index_exported

                return index_exported(path)
            case "dcp":
                from leantensor.files.pytorch.distributed import index_distributed

                return index_distributed(path)
            case "onnx":
                from leantensor.files.onnx_format import index_onnx

                return index_onnx(path)
            case "hdf5" | "keras":
                from leantensor.files.hdf5_format import index_hdf5, index_keras

                return (index_keras if kind == "keras" else index_hdf5)(path, self._stack)
            case "gguf":
                from leantensor.files.gguf_format import index_gguf

                return index_gguf(path)


class RepeatedTensorError(ValueError):
    """Two files that were taken for shards of one checkpoint are not."""


def merge_shards(parts: dict[str, Listing]) -> Listing:
    homes: dict[str, str] = {}
    entries: list[Entry] = []
    for shard, part in parts.items():
        for entry in part.entries:
            name = f"{shard} {UNREAD}" if entry.name == UNREAD else entry.name
            if homes.setdefault(name, shard) != shard:
                raise RepeatedTensorError(
                    f"tensor {name!r} is in both {homes[name]!r} and {shard!r}"
                )
            entries.append(entry if name == entry.name else replace(entry, name=name))
    metadata = {key: value for part in parts.values() for key, value in part.metadata.items()}
    return Listing(entries, metadata, files=[x for part in parts.values() for x in part.files])
