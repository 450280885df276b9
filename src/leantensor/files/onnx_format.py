"""The weights of an ONNX model: initializers and Constant nodes, in bodies and functions too."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
)

from leantensor.arrays.dtypes import Array
from leantensor.files.entries import ArrayEntry, LoadedEntry, open_at
from leantensor.files.onnx_models import parse_model
from leantensor.files.onnx_tensors import decode, densify, describe, external_extent
from leantensor.files.packing import packed_entry

_LITERAL_DTYPES = {"value_float": "float32", "value_int": "int64", "value_string": "object"}


def index_onnx(path: Path) -> list[ArrayEntry]:
    model = parse_model(path).model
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
        dtype, shape = describe(tensor)
        if tensor.data_location != TensorProto.EXTERNAL:
            return LoadedEntry(name, dtype, shape, partial(_decode, name, tensor))
        file, offset, _ = external_extent(tensor, path)
    return packed_entry(name, dtype, shape, partial(open_at, file, offset))


def _index_sparse(name: str, sparse: SparseTensorProto, path: Path) -> ArrayEntry:
    values, indices = (_index_tensor(name, x, path) for x in (sparse.values, sparse.indices))
    shape = tuple(sparse.dims)

    def read() -> Array:
        stored = values.read(), indices.read()
        with _naming_weight(name):
            return densify(*stored, shape)

    return LoadedEntry(name, values.dtype, shape, read)


def _decode(name: str, tensor: TensorProto) -> Array:
    with _naming_weight(name):
        return decode(tensor, None)


@contextmanager
def _naming_weight(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, OverflowError, MemoryError) as error:
        raise ValueError(f"weight {name!r}: {error}") from error
