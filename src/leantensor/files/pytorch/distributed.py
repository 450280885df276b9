"""A torch.distributed.checkpoint: an index of chunks, each in some rank's file.

A chunk is a `torch.save` of its own, or one tensor of the safetensors data that ends that file.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.blocks import Block, blocks
from leantensor.arrays.dtypes import Array, DType
from leantensor.files.detection import starts_safetensors
from leantensor.files.entries import Entry, Listing, TensorEntry, UnreadableEntry, open_at
from leantensor.files.locations import locate_beside
from leantensor.files.pytorch.containers import Record, Saved, read_saved
from leantensor.files.pytorch.dense import Dense, UnreadValueError, as_dense, numpy_dtype
from leantensor.files.pytorch.leaves import index_value
from leantensor.files.pytorch.pickles import parse_pickle
from leantensor.files.safetensors_format import DTYPES, read_header
from leantensor.files.streams import Pieces, open_pieces, open_window
from leantensor.files.trouble import naming

_PIECE_BYTES = 1 << 22


@dataclass(frozen=True)
class _FileSpan:
    file: Path
    offset: int
    length: int
    transforms: Sequence[str]
    headers: dict[tuple[Path, int], Any] = field(compare=False)  # shared by all of an index

    def safetensors(self) -> tuple[dict[str, Any], int] | None:
        """The header that begins here, if one does, and where its data begins."""
        key = self.file, self.offset
        if key not in self.headers:
            with naming(f"shard {self.file.name!r}"), open_at(*key) as stream:
                is_one = starts_safetensors(stream.read(16))
                self.headers[key] = read_header(*key) if is_one else None
        return self.headers[key]  # type: ignore[no-any-return]

    def read(self) -> Saved:
        with naming(f"shard {self.file.name!r}"):
            return read_saved(partial(open_window, self.file, self.offset, self.length))


@dataclass
class _Chunk:
    origin: tuple[int, ...]
    shape: tuple[int, ...]
    place: _FileSpan
    name: str

    @cached_property
    def dense(self) -> Dense | None:
        if stored := self.place.safetensors():
            return _in_safetensors(self, *stored)
        saved = self.place.read()
        try:
            return as_dense(saved.content, saved)
        except UnreadValueError:
            return None


def _in_safetensors(chunk: _Chunk, header: dict[str, Any], start: int) -> Dense | None:
    """None if it is not there. Of two chunks of one tensor on one rank, torch keeps the last."""
    try:
        fields, file = header[chunk.name], chunk.place.file
        kept = json.loads(header["__metadata__"]["DCP_SHARDING_INFO"])[chunk.name]["saved_offsets"]
        name, shape, (begin, end) = DTYPES[fields["dtype"]], fields["shape"], fields["data_offsets"]
        is_sound = 0 <= begin <= end and (tuple(kept), tuple(shape)) == (chunk.origin, chunk.shape)
    except (LookupError, TypeError, ValueError):
        return None
    if not is_sound:
        return None
    record = Record(lambda: file.open("rb"), end - begin, start + begin)
    strides = tuple(math.prod(chunk.shape[axis + 1 :]) for axis in range(len(shape)))
    return Dense(record, name, numpy_dtype(name), 0, chunk.shape, strides).check_bounds()


class _Item(NamedTuple):
    fields: Any  # None for anything but a tensor
    chunks: dict[tuple[int, ...], _Chunk]  # by origin


def index_distributed(path: Path) -> Listing:
    """From `.metadata`. Ranks that do not communicate each write one, and all of those are read."""
    indexes = sorted(path.parent.glob("__*.metadata")) if path.match("__*.metadata") else [path]
    items: dict[str, _Item] = {}
    try:
        for index in indexes:
            for name, item in _read_items(index).items():
                if name not in items:
                    items[name] = item
                elif items[name].chunks.keys().isdisjoint(item.chunks):
                    items[name].chunks.update(item.chunks)
                else:  # Each rank's own copy may differ, as the state of its RNG does.
                    items[f"{name} ({index.name})"] = item
        entries = [entry for name, item in items.items() for entry in _index_item(name, item)]
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            "is a damaged index of a distributed checkpoint, or one of another layout"
        ) from error
    files = {chunk.place.file for item in items.values() for chunk in item.chunks.values()}
    return Listing(entries, files=[*indexes, *sorted(files)])


def _read_items(index: Path) -> dict[str, _Item]:
    with index.open("rb") as stream:
        metadata = parse_pickle(stream).state
    items = {name: _Item(x.state, {}) for name, x in metadata["state_dict_metadata"].items()}
    shapes = {
        (name, chunk.state["offsets"]): chunk.state["sizes"]
        for name, item in items.items()
        if item.fields
        for chunk in item.fields["chunks"]
    }
    for name, origin, place in _read_places(metadata["storage_data"], index):
        shape = shapes[name, origin] if items[name].fields else ()
        items[name].chunks[origin] = _Chunk(origin, shape, place, name)
    return items


def _read_places(stored: Any, index: Path) -> Iterator[tuple[str, tuple[int, ...], _FileSpan]]:
    files: dict[str, tuple[Path, int]] = {}
    headers: dict[tuple[Path, int], Any] = {}
    for key, info in stored.items():
        location, offset, length = (info.state[x] for x in ("relative_path", "offset", "length"))
        if location not in files:
            file = locate_beside(index, location, "shard")
            files[location] = file, file.stat().st_size
        file, size = files[location]
        if not 0 <= offset <= offset + length <= size:
            raise ValueError(
                f"shard {location!r} is truncated: it has {size} bytes, and {offset + length} "
                "are needed"
            )
        transforms = info.state.get("transform_descriptors") or ()
        place = _FileSpan(file, offset, length, transforms, headers)
        yield key.state["fqn"], key.state.get("offset") or (), place


def _index_item(name: str, item: _Item) -> list[Entry]:
    fields = item.fields
    if transforms := [x for chunk in item.chunks.values() for x in chunk.place.transforms]:
        return [UnreadableEntry(name, f"a value stored through the extension {transforms[0]}")]
    if not fields:
        return index_value(name, item.chunks[()].place.read())
    try:
        dtype = numpy_dtype(fields["properties"].state[0].dotted.removeprefix("torch."))
    except UnreadValueError as error:
        return [UnreadableEntry(name, str(error))]
    shape = tuple(map(int, fields["size"]))
    chunks = [chunk for chunk in item.chunks.values() if math.prod(chunk.shape)]
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
        return [UnreadableEntry(name, "a tensor whose stored chunks do not add up to its shape")]

    def pieces() -> Pieces:
        for block in blocks(shape, _PIECE_BYTES // dtype.itemsize):
            yield _assemble(name, dtype, block, chunks)

    return [TensorEntry(name, dtype, shape, partial(open_pieces, pieces))]


def _assemble(name: str, dtype: DType, block: Block, chunks: list[_Chunk]) -> Array:
    origin = [axis.start for axis in block]
    piece = np.empty([axis.stop - axis.start for axis in block], dtype)
    is_filled = np.zeros(piece.shape, bool)
    for chunk in chunks:
        shared = [
            (max(axis.start, start), min(axis.stop, start + size))
            for axis, start, size in zip(block, chunk.origin, chunk.shape, strict=True)
        ]
        if any(low >= high for low, high in shared):
            continue
        dense = chunk.dense
        if dense is None or (dense.shape, dense.dtype.name) != (chunk.shape, dtype.name):
            raise ValueError(f"shard {chunk.place.file.name!r} lacks its chunk of {name!r}")
        target = _counted_from(origin, shared)
        with naming(f"shard {chunk.place.file.name!r}"):
            piece[target] = dense.part(_counted_from(chunk.origin, shared)).read(name)
        is_filled[target] = True
    if not is_filled.all():
        raise ValueError(f"the chunks of tensor {name!r} leave a gap")
    return piece


def _counted_from(origin: Sequence[int], ranges: list[tuple[int, int]]) -> Block:
    return tuple(slice(low - x, high - x) for (low, high), x in zip(ranges, origin, strict=True))
