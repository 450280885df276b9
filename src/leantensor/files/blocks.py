"""Read tensors block by block, in memory that does not grow with their size."""

import itertools
import math
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from typing import IO, Any

import numpy as np

from leantensor.arrays.blocks import Block, blocks
from leantensor.arrays.dtypes import Array
from leantensor.files.entries import ArrayEntry, TensorEntry

BLOCK_BYTES = 1 << 22


class BlockPlan:
    """One way to cut two tensors of the same shape that suits how both are stored."""

    def __init__(self, *entries: ArrayEntry) -> None:
        self._shape = entries[0].shape
        self._most = max(1, BLOCK_BYTES // max(1, *(x.dtype.itemsize for x in entries)))
        self._orders = {x.order for x in entries if isinstance(x, TensorEntry)}

    @property
    def is_sequential(self) -> bool:
        """Whether each block follows the one before it in every file."""
        return len(self._orders) < 2 or math.prod(self._shape) <= self._most

    def __iter__(self) -> Iterator[Block]:
        if not math.prod(self._shape):
            return iter(())
        if not self.is_sequential:
            return _tiles(self._shape, self._most)
        if self._orders == {"F"}:
            return (block[::-1] for block in blocks(self._shape[::-1], self._most))
        return blocks(self._shape, self._most)


class BlockReader:
    """Reads into one buffer, so a block is valid only until the next is asked for."""

    def __init__(self) -> None:
        self._buffer = np.empty(BLOCK_BYTES, np.uint8)

    def read(self, entry: ArrayEntry, plan: BlockPlan) -> Generator[Array, None, None]:
        if not isinstance(entry, TensorEntry):
            whole = entry.read()
            yield from (whole[block] if block else whole for block in plan)
            return
        with entry.open_bytes() if plan.is_sequential else _open_seekable(entry) as stream:
            start = 0 if plan.is_sequential else stream.tell()
            for block in plan:
                shape = tuple(axis.stop - axis.start for axis in block)
                raw = self._room_for(math.prod(shape) * entry.dtype.itemsize)
                if plan.is_sequential:
                    _fill(stream, raw.data, entry)
                else:
                    _gather(stream, start, raw.data, entry, block)
                yield np.ndarray(shape, entry.dtype, raw, order=entry.order)

    def _room_for(self, size: int) -> Array:
        if size > self._buffer.size:  # one very long string
            self._buffer = np.empty(size, np.uint8)
        return self._buffer[:size]


def _tiles(shape: tuple[int, ...], most: int) -> Iterator[Block]:
    """Blocks that are long at both ends, so that C and Fortran order both give long runs."""
    leading = next(blocks(shape[::-1], math.isqrt(most)))[::-1]
    extents = [axis.stop for axis in leading]
    for axis in reversed(range(len(shape))):
        others = math.prod(extents) // extents[axis]
        extents[axis] = min(shape[axis], most // others)
    cuts = (
        [slice(start, min(start + extent, size)) for start in range(0, size, extent)]
        for size, extent in zip(shape, extents, strict=True)
    )
    return itertools.product(*cuts)


@contextmanager
def _open_seekable(entry: TensorEntry) -> Iterator[IO[bytes]]:
    with entry.open_bytes() as stream:
        if isinstance(stream, BufferedReader):
            yield stream
            return
        # Every step back in a zip member would decompress it again from its start.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def _gather(
    stream: IO[bytes], start: int, out: memoryview, entry: TensorEntry, block: Block
) -> None:
    direction = 1 if entry.order == "C" else -1
    firsts = _run_starts(entry.shape[::direction], block[::direction])
    length = len(out) // len(firsts)
    for place, first in zip(range(0, len(out), length), firsts, strict=True):
        stream.seek(start + first * entry.dtype.itemsize)
        _fill(stream, out[place : place + length], entry)


def _run_starts(shape: tuple[int, ...], block: Block) -> list[int]:
    """Where each of a block's stretches of consecutive elements begins, in C order."""
    cut = max(axis for axis, size in enumerate(shape) if block[axis] != slice(0, size))
    ranges: Iterable[Iterable[int]] = [
        *(range(axis.start, axis.stop) for axis in block[:cut]),
        *([axis.start] for axis in block[cut:]),
    ]
    firsts = [0]
    for size, positions in zip(shape, ranges, strict=True):
        firsts = [first * size + position for first in firsts for position in positions]
    return firsts


def _fill(stream: Any, out: memoryview, entry: TensorEntry) -> None:
    while out:
        count = stream.readinto(out)
        if not count:
            raise ValueError(f"tensor {entry.name!r} is truncated")
        out = out[count:]
