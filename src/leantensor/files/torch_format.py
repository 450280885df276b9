"""The entries of a PyTorch checkpoint, loaded with `weights_only` and in no other way."""

import re
import sys
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from leantensor.arrays.dtypes import FLOAT32, Array, named_dtype
from leantensor.arrays.views import as_numpy, dtype_name, is_tensor
from leantensor.files.archives import open_archive, open_member
from leantensor.files.detection import peek
from leantensor.files.entries import Entry, LoadedEntry, PlainEntry, UnreadableEntry

_CHUNK_BYTES = 1 << 22
_MOST_DENSIFIED_BYTES = 1 << 30


def index_torch(path: Path) -> tuple[list[Entry], bool]:
    """The leaves, named by their dotted paths, and whether the file is one bare tensor."""
    record_sizes = _verify_archive(path) if peek(path).startswith(b"PK") else Counter()
    # torch goes by the suffix when it is given a path, and can map nothing but a path.
    can_map = bool(record_sizes) and path.suffix != ".safetensors"
    content = _load(path, can_map)
    # A mapped storage can run past the end of its record. Unmapped, torch checks that itself.
    if can_map and not _storage_sizes(_flatten(path, content)) <= record_sizes:
        content = _load(path, can_map=False)
    return [_leaf(*named) for named in _flatten(path, content)], is_tensor(content)


def _storage_sizes(leaves: list[tuple[str, Any]]) -> Counter[int]:
    dense = [x for _, x in leaves if is_tensor(x) and not (_is_sparse(x) or x.is_meta)]
    storages = (x.untyped_storage() for x in dense if x.numel())
    return Counter({x.data_ptr(): x.nbytes() for x in storages}.values())


def _flatten(path: Path, content: Any) -> list[tuple[str, Any]]:
    if not isinstance(content, dict | list | tuple):
        return [(path.stem, content)]
    try:
        return list(_children("", content))
    except RecursionError:
        raise ValueError("holds a container that contains itself") from None


def _load(path: Path, can_map: bool) -> Any:
    try:
        import torch
    except ImportError:
        raise ImportError(
            f"{path} is a PyTorch file, which needs torch: pip install 'leantensor[torch]'"
        ) from None
    try:
        with warnings.catch_warnings(), path.open("rb") as stream:
            warnings.simplefilter("ignore")
            with torch.sparse.check_sparse_tensor_invariants():
                source = path if can_map else stream
                return torch.load(source, "cpu", weights_only=True, mmap=can_map)
    except Exception as error:  # A damaged pickle can raise anything.
        raise ValueError(_explain(error)) from error


def _verify_archive(path: Path) -> Counter[int]:
    """Check the checksums, which torch does not. The storages' sizes, if they can be mapped."""
    with open_archive(path) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("/constants.pkl") for member in members):
            raise ValueError("is a TorchScript program, which is never loaded; save its state_dict")
        for member in members:
            if member.CRC:  # torch can be told to write none
                with open_member(archive, member) as stream:
                    while stream.read(_CHUNK_BYTES):
                        pass
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        return Counter()
    return Counter(member.file_size for member in members if "/data/" in member.filename)


def _explain(error: Exception) -> str:
    """torch's own message is a page long, and suggests switching the safeguard off."""
    message = str(error)
    if refused := re.search(r"GLOBAL (\S+)", message):
        return (
            f"holds a pickled Python object ({refused[1]}), which is never loaded; "
            "save only tensors and plain values, such as a state_dict"
        )
    if "weights_only" in message:
        return "is damaged, or holds pickled data that torch.load(weights_only=True) refuses"
    cause = re.split(r"\n|\. ", message)[0] or type(error).__name__
    return f"is a truncated or damaged PyTorch file: {cause}"


def _children(prefix: str, container: Any) -> Iterator[tuple[str, Any]]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, dict | list | tuple) and value:
            yield from _children(f"{prefix}{key}.", value)
        else:
            yield f"{prefix}{key}", value


def _leaf(name: str, value: Any) -> Entry:
    if is_tensor(value):
        return _index_tensor(name, value)
    if isinstance(value, dict | list | tuple):  # an empty one
        return PlainEntry(name, {} if isinstance(value, dict) else [])
    torch = sys.modules["torch"]
    plain = (int, float, complex, str, bytes, bytearray, torch.dtype, torch.device, torch.qscheme)
    if value is None or isinstance(value, (*plain, set)):
        return PlainEntry(name, value)
    return UnreadableEntry(name, f"a {type(value).__name__}")


def _index_tensor(name: str, tensor: Any) -> Entry:
    if tensor.is_meta:
        return UnreadableEntry(name, "a meta tensor, which has no values")
    if tensor.is_nested:
        return UnreadableEntry(name, "a nested tensor")
    try:
        dtype = FLOAT32 if tensor.is_quantized else named_dtype(dtype_name(tensor))
    except TypeError:
        return UnreadableEntry(name, f"a tensor of the unsupported dtype {dtype_name(tensor)}")
    if _is_sparse(tensor) and tensor.numel() * dtype.itemsize > _MOST_DENSIFIED_BYTES:
        return UnreadableEntry(name, "a sparse tensor of more than 1 GiB when dense")
    storage = dtype_name(tensor) if tensor.is_quantized else None
    return LoadedEntry(name, dtype, tuple(tensor.shape), partial(_values, name, tensor), storage)


def _is_sparse(tensor: Any) -> bool:
    return tensor.layout is not sys.modules["torch"].strided


def _values(name: str, tensor: Any) -> Array:
    try:
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        elif _is_sparse(tensor):
            tensor = tensor.detach().to_dense()
    except RuntimeError as error:
        raise ValueError(f"tensor {name!r} cannot be made dense: {error}") from error
    return as_numpy(tensor, f"tensor {name!r}")
