"""The weights of an ONNX model: initializers and Constant nodes, in bodies and functions too."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)
from onnx.checker import MAXIMUM_PROTOBUF

from leantensor.arrays.dtypes import Array, DType
from leantensor.files.entries import ArrayEntry, LoadedEntry, TensorEntry, open_at
from leantensor.files.onnx_tensors import checked_shape, densify, external_range

_LITERAL_DTYPES = {"value_float": "float32", "value_int": "int64", "value_string": "object"}


def index_onnx(path: Path) -> list[ArrayEntry]:
    model = ModelProto()
    try:
        if path.stat().st_size <= MAXIMUM_PROTOBUF:
            model.ParseFromString(path.read_bytes())
    except (DecodeError, UnicodeDecodeError):
        model.Clear()
    # Protobuf parses a file cut between two fields without complaint; the opsets follow the graph.
    if not (model.HasField("graph") and model.opset_import):
        raise ValueError("is a truncated or damaged ONNX model, or no tensor file at all")
    entries = list(_index_graph(model.graph, "", path))
    for function in model.functions:
        scope = ".".join(filter(None, (function.domain, function.name, function.overload)))
        entries += _index_nodes(function.node, f"{scope}/", path)
    return entries


def _index_graph(graph: GraphProto, scope: str, path: Path) -> Iterator[ArrayEntry]:
    for tensor in graph.initializer:
        yield _index_tensor(scope + tensor.name, tensor, path)
    for sparse in graph.sparse_initializer:
        yield _index_sparse(scope + sparse.values.name, sparse, path)
    yield from _index_nodes(graph.node, scope, path)


def _index_nodes(nodes: Iterable[NodeProto], scope: str, path: Path) -> Iterator[ArrayEntry]:
    for node in nodes:
        # Nodes need not have names, but their outputs do, and distinct ones.
        name = scope + next(filter(None, node.output), node.name)
        is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
        for attribute in node.attribute:
            if is_constant and not attribute.ref_attr_name:
                yield _index_constant(name, attribute, path)
            elif attribute.HasField("g"):
                yield from _index_graph(attribute.g, f"{name}/{attribute.name}/", path)
            for position, body in enumerate(attribute.graphs):
                yield from _index_graph(body, f"{name}/{attribute.name}.{position}/", path)


def _index_constant(name: str, attribute: AttributeProto, path: Path) -> ArrayEntry:
    if attribute.HasField("t"):
        return _index_tensor(name, attribute.t, path)
    if attribute.HasField("sparse_tensor"):
        return _index_sparse(name, attribute.sparse_tensor, path)
    dtype = _LITERAL_DTYPES.get(attribute.name.removesuffix("s"))
    if dtype is None:
        raise ValueError(f"Constant {name!r} has the unknown attribute {attribute.name!r}")
    array = np.array(helper.get_attribute_value(attribute), dtype)
    return LoadedEntry(name, array.dtype, array.shape, lambda: array)


def _index_tensor(name: str, tensor: TensorProto, path: Path) -> ArrayEntry:
    with _naming_weight(name):
        shape = checked_shape(tensor)
        dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
        bits = _bits_of(dtype)
        size = (math.prod(shape) * bits + 7) // 8
        if tensor.data_location != TensorProto.EXTERNAL:
            return LoadedEntry(name, dtype, shape, partial(_decode, name, tensor))
        if dtype.hasobject:
            raise ValueError("strings cannot be external data")
        file, offset, length = external_range(tensor, path, size)
        if length != size:
            raise ValueError(f"has {length} bytes, but {dtype} {list(shape)} takes {size}")
    open_bytes = partial(open_at, file, offset)
    if bits >= 8:
        return TensorEntry(name, dtype, shape, open_bytes)

    def unpack() -> Array:
        with open_bytes() as stream:
            raw = stream.read(size)
        return _decode(name, TensorProto(data_type=tensor.data_type, dims=shape, raw_data=raw))

    return LoadedEntry(name, dtype, shape, unpack)


def _index_sparse(name: str, sparse: SparseTensorProto, path: Path) -> ArrayEntry:
    values, indices = (_index_tensor(name, x, path) for x in (sparse.values, sparse.indices))
    shape = tuple(sparse.dims)

    def read() -> Array:
        stored = values.read(), indices.read()
        with _naming_weight(name):
            return densify(*stored, shape)

    return LoadedEntry(name, values.dtype, shape, read)


def _bits_of(dtype: DType) -> int:
    """ONNX packs the types that are narrower than a byte."""
    packed = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    return int(packed[1]) if packed else 8 * dtype.itemsize


def _decode(name: str, tensor: TensorProto) -> Array:
    with _naming_weight(name):
        if tensor.data_type == TensorProto.STRING:  # left as bytes, which need not be UTF-8
            return np.array(list(tensor.string_data), object).reshape(tuple(tensor.dims))
        return numpy_helper.to_array(tensor)


@contextmanager
def _naming_weight(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, OverflowError, MemoryError) as error:
        raise ValueError(f"weight {name!r}: {error}") from error
