"""Find an array's memory from inside a kernel. From Python, a tensor's takes four calls.

A kernel gets the `id` of an ndarray or of a tensor. It reads the first as NumPy's ABI lays it out,
and asks about the second through the C interface that torch keeps stable for compiled models.
"""

import array
import ctypes
import struct
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.arrays.tensors import internals, owns_its_elements
from leantensor.arrays.views import address_of
from leantensor.kernels.cpu.base.calls import ask
from leantensor.kernels.cpu.base.launch import kernel
from leantensor.kernels.cpu.base.memory import Pointer, advance
from leantensor.kernels.cpu.base.patience import is_due
from leantensor.kernels.cpu.base.registry import inline

# A reader has torch's functions, and then where a Python object holds its tensor.
_GETTERS = ("data_ptr", "storage_size", "storage_offset", "numel", "dim", "sizes", "strides")
_DATA, _STORED, _OFFSET, _COUNT, _RANK, _SIZES, _STRIDES, _HANDLE = range(8)
NDARRAY_READER = np.zeros(_HANDLE + 1, INT64)
_HEAD = object.__basicsize__


@cache
def tensor_reader() -> Array | None:
    """None unless this torch has the interface, and a trial agrees with what Python says."""
    torch = sys.modules["torch"]
    try:
        library = ctypes.CDLL(_library_of(torch))
        functions = [getattr(library, f"aoti_torch_get_{name}") for name in _GETTERS]
    except (OSError, AttributeError):
        return None
    getters = [ctypes.cast(x, ctypes.c_void_p).value for x in functions]
    trial = torch.empty(5, 7, dtype=torch.float32, device="cpu")[1:, 2::2]
    expected, item = trial.data_ptr(), np.array([trial.itemsize], INT64)
    for handle in (_HEAD, _HEAD + 8):  # before 2.10 a flag comes first
        if ctypes.c_size_t.from_address(id(trial) + handle).value == internals().handle_of(trial):
            reader = np.array([*getters, handle], INT64)
            found, too_wide = (_locate_natively([trial], x, reader) for x in (item, item + 1))
            is_right = found is not None and found[0] == expected and too_wide is None
            return reader if is_right else None
    return None


def _library_of(torch: Any) -> str:
    """Elsewhere than on Windows, a library's symbols include those of what it links to."""
    return "torch_cpu.dll" if sys.platform == "win32" else str(torch._C.__file__)


def locate(tensors: Sequence[Any], items: Array) -> Array | None:
    """The addresses of strided tensors with these int64 item sizes. None if one has lost memory."""
    if is_due(locate) and (reader := tensor_reader()) is not None:
        return _locate_natively(tensors, items, reader)
    is_whole = all(map(owns_its_elements, tensors))
    return np.array([x.data_ptr() for x in tensors], INT64) if is_whole else None


def _locate_natively(tensors: Sequence[Any], items: Array, reader: Array) -> Array | None:
    count = len(tensors)
    records = np.empty(count, INT64)
    struct.pack_into(f"{count}q", records.data, 0, *map(id, tensors))
    _locate.variant((INT64, INT64, INT64, INT64, int)).launch(
        1, 0, address_of(reader), address_of(records), address_of(items), count
    )
    return None if records.item(0) == -1 else records


@kernel
def _locate(
    task: int, null: Pointer, reader: Pointer, records: Pointer, items: Pointer, count: int
) -> None:
    for number in range(count):
        records[number], stored, reach, _, _, _ = describe(null, reader, records[number])
        if reach * items[number] > stored:
            records[0] = -1
            return


def locate_rows(rows: Sequence[Any], values: Sequence[Any], limits: Sequence[int]) -> Array | None:
    """An address and a count for each int64 CPU tensor of shape (1, count) in `rows`.

    None unless each is contiguous, as long as its `values`, and increases within [0, limit).
    """
    if not is_due(locate_rows) or (reader := tensor_reader()) is None:
        return None
    found, count = np.empty((len(rows), 2), INT64), len(rows)
    given = array.array("q", [*map(id, rows), *map(id, values), *limits])
    _locate_rows.variant((INT64, INT64, INT64, INT64, int)).launch(
        1, 0, address_of(reader), address_of(found), given.buffer_info()[0], count
    )
    return None if found.item(0) == -1 else found


@kernel
def _locate_rows(
    task: int, null: Pointer, reader: Pointer, found: Pointer, given: Pointer, lists: int
) -> None:
    for number in range(lists):
        address, stored, reach, span, _, count = describe(null, reader, given[number])
        height, rows = describe(null, reader, given[lists + number])[4], advance(null, address)
        is_sound = 8 * reach <= stored and span == count == height
        if is_sound and count:
            is_sound = (rows[0] >= 0) & (rows[count - 1] < given[2 * lists + number])
            for position in range(1, count):
                is_sound &= rows[position] > rows[position - 1]
        if not is_sound:
            found[0] = -1
            return
        found[2 * number], found[2 * number + 1] = address, count


@inline
def describe(null: Pointer, reader: Pointer, tensor: int) -> tuple[int, int, int, int, int, int]:
    """Its address; its storage's bytes, or -1 without one; in elements, how far it reaches into
    that, and from its first to its last one; and the lengths of its first and its last axis."""
    handle = tensor + reader[_HANDLE]
    address, sizes = ask(reader[_DATA], handle), ask(reader[_SIZES], handle)
    strides, span, first, last = ask(reader[_STRIDES], handle), 1, 1, 1
    if address == -1 or sizes == -1 or strides == -1:
        return 0, -1, 0, 0, 0, 0
    for axis in range(ask(reader[_RANK], handle)):
        last = advance(null, sizes)[axis]
        first = last if axis == 0 else first
        span = span + (last - 1) * advance(null, strides)[axis] if span and last else 0
    reach = ask(reader[_OFFSET], handle) + span if span else 0
    return address, ask(reader[_STORED], handle), reach, span, first, last


@inline
def row_step(null: Pointer, reader: Pointer, tensor: int) -> int:
    """In elements, of a tensor that has been described."""
    return advance(null, ask(reader[_STRIDES], tensor + reader[_HANDLE]))[0]  # type: ignore[no-any-return]


@inline
def ndarray_data(null: Pointer, held: int) -> Pointer:
    return advance(null, advance(null, held + _HEAD)[0])


@inline
def contents(null: Pointer, reader: Pointer, held: int, item: int) -> tuple[int, int]:
    """A contiguous array's address and size. 0 and 0 if it has lost some of its memory."""
    if reader[_HANDLE] == 0:
        fields, count = advance(null, held + _HEAD), 1  # its data, rank and shape
        for axis in range(fields[1] & 0xFF):
            count *= advance(null, fields[2])[axis]
        return fields[0], count
    handle = held + reader[_HANDLE]
    address, count = ask(reader[_DATA], handle), ask(reader[_COUNT], handle)
    if address <= 0 or (ask(reader[_OFFSET], handle) + count) * item > ask(reader[_STORED], handle):
        return 0, 0
    return address, count
