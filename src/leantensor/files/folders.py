"""Everything in a checkpoint's folder and below it.

Each folder may have one main checkpoint, whose tensors go by their own names. The tensors of any
other file go by the file's name too, as in `optimizer.pt/state.0.step`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from leantensor.files.detection import is_lfs_pointer, is_text, peek, starts_safetensors
from leantensor.files.entries import Entry, Listing, UnreadableEntry
from leantensor.files.formats import Opened, RepeatedTensorError
from leantensor.files.shards import NUMBERED, without_index
from leantensor.files.trouble import naming

_INDEX = re.compile(r"(?i).*\.(index(\.\w+)?|weights)\.json")
_DISTRIBUTED_INDEX = re.compile(r"(__\d+)?\.metadata")
_TORCH_MODEL = re.compile(r"(\w*pytorch_model|adapter_model)(-\d+-of-\d+)?\.bin")
# What a repository calls the same weights in another format, beside their safetensors.
_COPY = re.compile(r"(\w*(pytorch|tf|flax|rust|adapter)_model|model|consolidated)\b.*")
_WEIGHTS = re.compile(
    r"(?i).*\.(safetensors|bin|pth?|pt2|ckpt|distcp|npy|npz|onnx|onnxtxt|pb|h5|hdf5|keras|gguf"
    r"|msgpack|pkl|tflite|ort|engine|pdparams|data-\d+-of-\d+)"
)


@dataclass
class FolderListing:
    entries: list[Entry] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    # By file, the names that count only if the other side has that file too.
    optional: dict[str, list[str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # files of text


def list_folder(folder: Path, opened: Opened) -> FolderListing:
    walk = _FolderTree(opened)
    walk.visit(folder, "", ())
    if not walk.holds_weights:
        raise ValueError("is a folder with no file of tensors")
    return walk.found


class _FolderTree:
    def __init__(self, opened: Opened) -> None:
        self.found = FolderListing()
        self.holds_weights = False
        self._opened = opened
        self._parts: set[Path] = set()  # files that another one has accounted for

    def visit(self, folder: Path, prefix: str, ancestors: tuple[Path, ...]) -> None:
        if folder.resolve() in ancestors:  # a link that leads back up
            return
        children = sorted(
            x for x in folder.iterdir() if x.name[0] != "." or _DISTRIBUTED_INDEX.fullmatch(x.name)
        )
        files = [x for x in children if not x.is_dir()]
        main = self._list_main(files)
        if main:
            self._add(main, prefix)
        # Those that name others come first, so that their parts are not listed twice.
        for file in sorted(files, key=lambda x: (not _is_index(x), x.suffix.lower() != ".onnx")):
            if not (main and file in main.files) and file.resolve() not in self._parts:
                self._add_other(file, prefix + file.name, has_main=main is not None)
        for child in children:
            if child.is_dir():
                with naming(f"folder {child.name!r}"):
                    self.visit(child, f"{prefix}{child.name}/", (*ancestors, folder.resolve()))

    def _list_main(self, files: list[Path]) -> Listing | None:
        if indexes := list(filter(_is_index, files)):
            # A repository often holds the same weights as PyTorch files, or in half precision.
            return self._list(
                min(indexes, key=lambda x: ("safetensors" not in x.name, len(x.name)))
            )
        for shards in _candidates(files):
            try:
                listing = self._opened.list_shards(without_index(shards))
            except RepeatedTensorError:  # several checkpoints, such as one for each epoch
                continue
            return replace(listing, files=[*listing.files, *shards])
        weights = [x for x in files if _WEIGHTS.fullmatch(x.name)]
        if len(weights) == 1:
            try:
                listing = self._opened.list_file(weights[0])[1]
            except ValueError:  # It is listed with its reason among the others.
                return None
            return None if listing.is_bare else listing
        return None

    def _list(self, file: Path) -> Listing:
        with naming(repr(file.name)):
            return self._opened.list_file(file)[1]

    def _add_other(self, file: Path, label: str, has_main: bool) -> None:
        start = peek(file) if file.is_file() else b""
        is_weights = bool(_WEIGHTS.fullmatch(file.name)) or _is_index(file)
        if not is_weights and is_text(start) and not is_lfs_pointer(start):
            self.found.skipped.append(label)
            return
        first = len(self.found.entries)
        try:
            listing = self._opened.list_file(file)[1]
        except (ValueError, OSError, ImportError) as error:
            reason = f"a file that was not read: {error}"
            self.found.entries.append(UnreadableEntry(label, reason, file))
            self.holds_weights |= is_weights
        else:
            is_weights = True
            if listing.is_bare:
                value, *rest = listing.entries
                self.found.entries.append(replace(value, name=label))
                listing = replace(listing, entries=rest)
            self._add(listing, f"{label}/")
        if not is_weights or (has_main and _COPY.fullmatch(file.name)):
            self.found.optional[label] = [x.name for x in self.found.entries[first:]]

    def _add(self, listing: Listing, prefix: str) -> None:
        self.holds_weights = True
        self.found.entries += [replace(x, name=prefix + x.name) for x in listing.entries]
        self.found.metadata |= {prefix + key: value for key, value in listing.metadata.items()}
        self._parts.update(x.resolve() for x in listing.files[1:])


def _is_index(file: Path) -> bool:
    return bool(_INDEX.fullmatch(file.name) or _DISTRIBUTED_INDEX.fullmatch(file.name))


def _candidates(files: list[Path]) -> Sequence[list[Path]]:
    """The sets of files that may be a checkpoint's shards, the likeliest first."""
    # The suffix counts too, so that a damaged shard is reported and not passed over.
    safetensors = [
        x
        for x in files
        if x.suffix.lower() == ".safetensors" or (x.is_file() and starts_safetensors(peek(x)))
    ]
    plain = [x for x in safetensors if x.name.count(".") == 1]  # not model.fp16.safetensors
    torch = [x for x in files if _TORCH_MODEL.fullmatch(x.name)]
    numbered = [x for x in files if NUMBERED.fullmatch(x.name) and x.suffix.lower() == ".gguf"]
    return [shards for shards in (safetensors, plain, torch, numbered) if shards]
