"""A model as a backend gets it."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from leantensor.graph import wire

if TYPE_CHECKING:
    from leantensor.arrays.dtypes import Array

Purpose = Literal["serving", "once", "racing"]
_DATA_FILE = "model.onnx.data"
_ALIGNMENT = 2**16  # so that a runtime can map each weight, on Windows too
_ROOM_FOR_A_HEADER = 32


@dataclass(eq=False)
class Model:
    """An ONNX model, or a piece of one, to be loaded. Backends do not make these."""

    inputs: Sequence[str]
    """The names that each run is given, in the model's order."""
    outputs: Sequence[str]
    """The names that each run must return, in the model's order."""
    unused_inputs: Sequence[str]
    """The inputs that no output depends on, which a runtime may drop."""
    output_types: Mapping[str, str]
    """The names of the outputs' dtypes, where the model declares them."""
    purpose: Purpose
    """One of "serving", for many runs; "once"; and "racing", to make a race show."""
    _file: str | None = None
    _outline: bytes = field(default=b"", repr=False)  # the model without its large weights
    _weights: Mapping[str, tuple[bytes, Array]] = field(default_factory=dict, repr=False)

    @property
    def path(self) -> Path:
        """The model's file. Do not change it. It lasts as long as the loaded model does."""
        if self._file is None:
            folder = tempfile.mkdtemp(prefix="leantensor-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self._file = str(self._write(Path(folder)))
        return Path(self._file)

    def in_one_piece(self) -> bytes | None:
        """The model's bytes, to save writing a file. None if it has one, or is over 2 GiB."""
        return b"".join(self._whole()) if self._outline and self._fits_one_file else None

    def in_parts(self, *, in_place: bool = False) -> tuple[bytes, dict[str, Array], str] | None:
        """Its bytes with the large weights as external data; those weights; and a folder.

        With `in_place`, weights that lie in files of one folder are left out of the second part,
        and the bytes refer to those files. None if the model has a file of its own.
        """
        if not self._outline:
            return None
        chunks, loose, folder = [self._outline], {}, ""
        for name, (header, array) in self._weights.items():
            path, offset = (in_place and wire.place_in_file(array)) or ("", 0)
            parent, file = os.path.split(os.path.realpath(path)) if path else ("", "")
            # Runtimes take only paths in UTF-8, and the marks of other bytes are not printable.
            if parent and folder in ("", parent) and (parent + file).isprintable():
                folder = parent
            else:
                loose[name], file, offset = array, _DATA_FILE, 0
            chunks.append(b"".join(_reference(header, array, file, offset)))
        return b"".join(chunks), loose, folder

    @property
    def _fits_one_file(self) -> bool:
        sizes = (
            len(header) + wire.raw_size(array.dtype, array.shape) + _ROOM_FOR_A_HEADER
            for header, array in self._weights.values()
        )
        return len(self._outline) + sum(sizes) <= wire.LARGEST_MESSAGE

    def _whole(self) -> Iterator[bytes | memoryview]:
        yield self._outline
        for header, array in self._weights.values():
            yield from wire.inline_weight(header, array)

    def _detached(self) -> Iterator[bytes | memoryview]:
        """The model with its large weights as external data."""
        yield self._outline
        for offset, header, array in self._placed():
            yield from _reference(header, array, _DATA_FILE, offset)

    def _placed(self) -> Iterator[tuple[int, bytes, Array]]:
        offset = 0
        for header, array in self._weights.values():
            yield offset, header, array
            offset += -(-wire.raw_size(array.dtype, array.shape) // _ALIGNMENT) * _ALIGNMENT

    def _write(self, folder: Path) -> Path:
        path, is_small = folder / "model.onnx", self._fits_one_file
        with path.open("wb") as file:
            file.writelines(self._whole() if is_small else self._detached())
        if not is_small:
            with (folder / _DATA_FILE).open("wb") as file:
                for offset, _, array in self._placed():
                    file.seek(offset)
                    file.write(wire.to_raw(array).data)
        return path


def _reference(header: bytes, array: Array, file: str, offset: int) -> list[bytes | memoryview]:
    length = wire.raw_size(array.dtype, array.shape)
    return wire.external_weight(header, location=file, offset=offset, length=length)
