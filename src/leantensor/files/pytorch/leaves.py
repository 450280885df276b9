"""The entries of what `torch.save` wrote, named by their dotted paths."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.files.entries import (
    Entry,
    Listing,
    LoadedEntry,
    PlainEntry,
    UnreadableEntry,
    unread_bytes,
)
from leantensor.files.pytorch.containers import Saved, read_saved
from leantensor.files.pytorch.dense import UnreadValueError, as_dense
from leantensor.files.pytorch.encoded import index_quantised, index_sparse
from leantensor.files.pytorch.pickles import PERSISTENT, Made, Name
from leantensor.files.streams import Opener

_REBUILD = "torch._utils._rebuild_"
_WRAPPERS = ("parameter", "device_tensor_from_cpu_tensor", "device_tensor_from_numpy", "xla_tensor")
_PLAIN_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
_USER_DICTS = ("UserDict", ".BatchEncoding", ".BatchFeature")
_NEVER_READ = {
    f"{_REBUILD}meta_tensor_no_storage": "a meta tensor, which has no values",
    f"{_REBUILD}nested_tensor": "a nested tensor",
    PERSISTENT: "a bare storage",
}


def index_torch(reopen: Opener, bare_name: str) -> Listing:
    """`bare_name` is for a file that holds one value and no container."""
    saved = read_saved(reopen)
    content = _unwrap_mapping(saved.content)
    is_bare = not isinstance(content, dict | list | tuple)
    entries = index_value(bare_name if is_bare else None, saved)
    if is_bare and isinstance(entries[0], UnreadableEntry):
        raise ValueError(f"holds {entries[0].reason}; save tensors, such as a state_dict")
    return Listing([*entries, *unread_bytes(saved.unread_bytes)], is_bare=is_bare)


def index_value(name: str | None, saved: Saved) -> list[Entry]:
    try:
        return list(_walk(name, saved.content, saved))
    except RecursionError:
        raise ValueError("holds a container that contains itself") from None


def _walk(name: str | None, value: Any, saved: Saved) -> Iterator[Entry]:
    value = _unwrap_mapping(value)
    if isinstance(value, dict | list | tuple) and (value or name is None):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(f"{key}" if name is None else f"{name}.{key}", child, saved)
        return
    value, attributes = _unwrap_tensor(value)
    try:
        yield _leaf(name or "", value, saved)
    except UnreadValueError as error:
        yield UnreadableEntry(name or "", str(error))
    # Frameworks hang flags on parameters, which are no part of the values, but also tensors.
    for entry in _walk(name, attributes, saved) if attributes else ():
        if not isinstance(entry, PlainEntry):
            yield entry


def _unwrap_mapping(value: Any) -> Any:
    """A subclass of dict that holds nothing but its items, or what a tokenizer returns."""
    match value:
        case Made(callee, state={"data": dict(items)}) if callee.endswith(_USER_DICTS):
            return items
        case Made(args=(), items=items) if items and not value.state:
            return items
    return value


def _unwrap_tensor(value: Any) -> tuple[Any, Any]:
    """The tensor inside a parameter or a subclass, and its attributes."""
    match value:
        case Made(callee, (data, *_)) if callee.removeprefix(_REBUILD) in _WRAPPERS:
            return _unwrap_tensor(data)
        case Made("torch._utils._rebuild_parameter_with_state", (data, _, _, state)):
            return _unwrap_tensor(data)[0], state
        case Made("torch._tensor._rebuild_from_type_v2", (Name(maker), Name(kind), args, state)):
            if kind in _PLAIN_CLASSES or (not state and "wrapper" not in maker):
                return Made(maker, args), state
            return Made(kind, ()), None
    return value, None


def _leaf(name: str, value: Any, saved: Saved) -> Entry:
    if isinstance(value, dict | list | tuple):  # an empty one
        return PlainEntry(name, {} if isinstance(value, dict) else [])
    if isinstance(value, set | frozenset) and any(isinstance(x, Made) for x in value):
        raise UnreadValueError("a set of pickled Python objects, which are never loaded")
    if not isinstance(value, Made):
        return PlainEntry(name, value)
    if dense := as_dense(value, saved):
        return dense.entry(name)
    if value.callee == f"{_REBUILD}qtensor":
        return index_quantised(name, value.args, saved)
    if value.callee == f"{_REBUILD}sparse_tensor":
        return index_sparse(name, value.args, saved)
    if value.callee in ("torch.device", "torch.serialization._get_layout"):
        return PlainEntry(name, Name(repr(value)))
    if (array := _numpy_value(value)) is not None:
        if value.callee.endswith(".scalar"):  # a loss or an epoch, like Python's own numbers
            return PlainEntry(name, array.item())
        return LoadedEntry(name, array.dtype, array.shape, array.view)
    foreign = f"a pickled Python object ({value.callee}), which is never loaded"
    raise UnreadValueError(_NEVER_READ.get(value.callee, foreign))


def _numpy_value(call: Made) -> Array | None:
    """A NumPy scalar or array of numbers or text, from its bytes."""
    match re.sub(r"^numpy\._?core\.\w+\.", "numpy.", call.callee), call.args, call.state:
        case "numpy.scalar", (described, raw), _:
            shape, is_fortran = (), False
        case "numpy._reconstruct", (Name("numpy.ndarray"), *_), (
            _,
            shape,
            described,
            is_fortran,
            raw,
        ):
            pass
        case "numpy._frombuffer", (raw, described, shape, "C" | "F" as order), _:
            is_fortran = order == "F"
        case _:
            return None
    match described:
        case Made("numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" as byte_order, *_)) if (
            re.fullmatch(r"[biufcSU]\d+", code)
        ):
            try:
                flat = np.frombuffer(raw, byte_order + code)
                return flat.reshape(shape, order="F" if is_fortran else "C")
            except (TypeError, ValueError):
                return None
    return None
