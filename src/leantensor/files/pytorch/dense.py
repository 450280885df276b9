"""A strided tensor in a storage, of which any block can be read."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from leantensor.arrays.blocks import Block
from leantensor.arrays.dtypes import Array, DType, is_ml_dtype, named_dtype
from leantensor.files.entries import ArrayEntry, LoadedEntry, TensorEntry
from leantensor.files.packed_types import packed_entry
from leantensor.files.pytorch.containers import Record, Saved, damaged
from leantensor.files.pytorch.pickles import Made, Name
from leantensor.files.pytorch.storage_types import storage_dtype

FLOAT4_PAIRS = "float4_e2m1fn_x2"
_BYTES_OR_CODES = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
    "quint4x2": "uint8",
    "quint2x4": "uint8",
    FLOAT4_PAIRS: "uint8",
}


class UnreadValueError(Exception):
    """A sound value that is not read. The message says what it is."""


@dataclass(frozen=True)
class Dense:
    record: Record
    torch_dtype: str
    dtype: DType
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conjugated: bool = False
    is_negated: bool = False

    @property
    def span(self) -> int:
        """The elements from its first to its last, gaps included."""
        steps = ((size - 1) * x for size, x in zip(self.shape, self.strides, strict=True))
        return 1 + sum(steps) if math.prod(self.shape) else 0

    def part(self, block: Block) -> "Dense":
        skipped = sum(axis.start * x for axis, x in zip(block, self.strides, strict=True))
        shape = tuple(axis.stop - axis.start for axis in block)
        return replace(self, offset=self.offset + skipped, shape=shape)

    def read(self, name: str) -> Array:
        width = self.dtype.itemsize
        opener = partial(self.record.open, self.offset * width)
        flat = TensorEntry(name, self.dtype, (self.span,), opener).read()
        flat = np.conj(flat) if self.is_conjugated else flat
        flat = -flat if self.is_negated else flat
        return np.ndarray(self.shape, flat.dtype, flat, 0, [x * width for x in self.strides])

    def entry(self, name: str) -> ArrayEntry:
        opener = partial(self.record.open, self.offset * self.dtype.itemsize)
        if self.torch_dtype == FLOAT4_PAIRS:
            if not (self.shape and self._is_compact(-1)):
                raise UnreadValueError("a float4 tensor that is not contiguous")
            shape = (*self.shape[:-1], 2 * self.shape[-1])
            return packed_entry(name, named_dtype("float4_e2m1fn"), shape, opener)
        if not (self.is_conjugated or self.is_negated):
            if self._is_compact(-1):
                return TensorEntry(name, self.dtype, self.shape, opener)
            if self._is_compact(1):
                return TensorEntry(name, self.dtype, self.shape, opener, "F")
        return LoadedEntry(name, self.dtype, self.shape, partial(self.read, name))

    def check_bounds(self) -> "Dense":
        needed = (self.offset + self.span) * self.dtype.itemsize
        if self.span and needed > self.record.size:
            raise damaged(f"a tensor needs {needed} bytes of a storage of {self.record.size}")
        return self

    def _is_compact(self, direction: int) -> bool:
        """In C order for -1, and in Fortran order for 1."""
        expected = 1
        for size, stride in zip(self.shape[::direction], self.strides[::direction], strict=True):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True


def as_dense(value: Any, saved: Saved) -> Dense | None:
    """None for anything but a plain strided tensor."""
    match value:
        case Made("torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2", args):
            dense, flags = locate(args, saved), args[6:]
        case Made("torch._utils._rebuild_tensor_v3", (_, _, _, _, _, _, Name(dtype), *flags)):
            dense = locate(value.args, saved, dtype.removeprefix("torch."))
        case _:
            return None
    marks = flags[0] if flags and isinstance(flags[0], dict) else {}
    dense = replace(dense, is_conjugated=bool(marks.get("conj")), is_negated=bool(marks.get("neg")))
    return dense.check_bounds()


def locate(args: tuple[Any, ...], saved: Saved, torch_dtype: str | None = None) -> Dense:
    """From the arguments with which all of torch's functions for rebuilding begin."""
    match args:
        case (
            Made(_, ("storage", kind, key, _, _, *view)),
            offset,
            [*shape],
            [*strides],
            *_,
        ) if len(shape) == len(strides) and all(
            type(x) is int and x >= 0 for x in (offset, *shape, *strides)
        ):
            pass
        case _:
            raise damaged("a tensor's description is malformed")
    if any(view):
        raise UnreadValueError("a view of a storage, from before PyTorch 0.4")
    if not isinstance(key, str) or key not in saved.records:
        raise damaged(f"the storage {key!r} is missing")
    torch_dtype = torch_dtype or storage_dtype(kind)[0]
    dtype = numpy_dtype(torch_dtype)
    if saved.is_big_endian and dtype.itemsize > 1:
        if is_ml_dtype(dtype):
            raise UnreadValueError(f"a big-endian {dtype} tensor")
        dtype = dtype.newbyteorder(">")
    return Dense(saved.records[key], torch_dtype, dtype, offset, tuple(shape), tuple(strides))


def numpy_dtype(torch_dtype: str) -> DType:
    try:
        dtype = named_dtype(_BYTES_OR_CODES.get(torch_dtype, torch_dtype))
    except TypeError:
        dtype = None
    if dtype is None or dtype.name not in (torch_dtype, _BYTES_OR_CODES.get(torch_dtype)):
        raise UnreadValueError(f"a tensor of the unsupported dtype {torch_dtype}")
    if dtype.hasobject:  # Its bytes would be taken for pointers.
        raise damaged(f"it names the dtype {torch_dtype}")
    return dtype
