"""Quantised and sparse tensors, which are made dense one at a time."""

import math
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array, named_dtype
from leantensor.arrays.views import as_numpy
from leantensor.files.entries import LoadedEntry
from leantensor.files.extras import import_extra
from leantensor.files.packed_types import packed_size, unpack
from leantensor.files.pytorch.containers import Saved, damaged
from leantensor.files.pytorch.dense import Dense, UnreadValueError, as_dense, locate
from leantensor.files.pytorch.pickles import Made

_MOST_DENSIFIED_BYTES = 1 << 30
_PACKED_CODES = {"quint4x2": "uint4", "quint2x4": "uint2"}
_COMPRESSED_LAYOUTS = ("sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc")


def index_quantised(name: str, args: tuple[Any, ...], saved: Saved) -> LoadedEntry:
    stored = locate(args, saved)
    match args[4:5]:
        case [(_, float() | int() as scale, int() as zero)]:
            scales, zeros, axis = scale, zero, len(stored.shape) - 1
        case [(_, scales, zeros, int() as axis)]:
            pass
        case _:
            raise damaged(f"tensor {name!r} has malformed quantisation parameters")

    def along_axis(values: Any) -> Array:
        dense = as_dense(values, saved)
        array = dense.read(name) if dense else np.array(values, np.float64)
        return array.reshape(array.shape + (1,) * (len(stored.shape) - axis - 1) * array.ndim)

    def read() -> Array:
        values = _read_codes(name, stored).astype(FLOAT32)
        with np.errstate(all="ignore"):
            values -= along_axis(zeros).astype(FLOAT32)
            values *= along_axis(scales).astype(FLOAT32)
        return values

    return LoadedEntry(name, FLOAT32, stored.shape, read, stored.torch_dtype)


def _read_codes(name: str, stored: Dense) -> Array:
    if stored.torch_dtype not in _PACKED_CODES:
        return stored.check_bounds().read(name)
    dtype = named_dtype(_PACKED_CODES[stored.torch_dtype])
    count = math.prod(stored.shape)
    raw = replace(stored, shape=(packed_size(dtype, count),), strides=(1,))
    return unpack(raw.check_bounds().read(name), dtype, count).reshape(stored.shape)


def index_sparse(name: str, args: tuple[Any, ...], saved: Saved) -> LoadedEntry:
    match args:
        case (Made(_, ("torch.sparse_coo",)), (indices, values, [*shape], *_)):
            layout, described = "sparse_coo", [indices, values]
        case (Made(_, (str(dotted),)), (*described, [*shape])) if dotted[6:] in _COMPRESSED_LAYOUTS:
            layout = dotted[6:]
        case _:
            raise UnreadValueError("a sparse tensor of an unknown layout")
    parts = [part for x in described if (part := as_dense(x, saved))]
    if not parts or len(parts) < len(described) or any(type(x) is not int for x in shape):
        raise damaged(f"the sparse tensor {name!r} is malformed")
    if math.prod(shape) * parts[-1].dtype.itemsize > _MOST_DENSIFIED_BYTES:
        raise UnreadValueError("a sparse tensor of more than 1 GiB when dense")
    return LoadedEntry(
        name, parts[-1].dtype, tuple(shape), lambda: _densify(name, layout, parts, shape)
    )


def _densify(name: str, layout: str, parts: list[Dense], shape: list[int]) -> Array:
    torch = import_extra("torch", "torch", f"the sparse tensor {name!r}")

    def as_tensor(part: Dense) -> Any:
        array, dtype = part.read(name), getattr(torch, part.torch_dtype)
        if not array.size:
            return torch.empty(part.shape, dtype=dtype)
        flat = array.astype(array.dtype.newbyteorder("="), order="C").reshape(-1)
        return torch.from_numpy(flat.view(np.uint8)).view(dtype).reshape(part.shape)

    try:
        tensors = list(map(as_tensor, parts))
        if layout == "sparse_coo":
            sparse = torch.sparse_coo_tensor(*tensors, shape, check_invariants=True)
        else:
            with warnings.catch_warnings(action="ignore"):  # that these layouts are in beta
                sparse = torch.sparse_compressed_tensor(
                    *tensors, shape, layout=getattr(torch, layout), check_invariants=True
                )
        return as_numpy(sparse.to_dense(), f"tensor {name!r}")
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"tensor {name!r} cannot be made dense: {error}") from error
