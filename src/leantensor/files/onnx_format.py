"""The tensors in an ONNX file: a model's weights, in bodies and functions too, or a `.pb` value."""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from onnx import (
    AttributeProto,
    GraphProto,
    NodeProto,
    SequenceProto,
    SparseTensorProto,
    TensorProto,
    helper,
)

from leantensor.arrays.dtypes import Array
from leantensor.files.entries import ArrayEntry, Listing, LoadedEntry, brief, open_at
from leantensor.files.onnx_models import external_files, parse_model
from leantensor.files.onnx_tensors import decode, densify, describe, external_extent, external_file
from leantensor.files.onnx_values import parse_value
from leantensor.files.packed_types import packed_entry

_LITERAL_DTYPES: dict[int, str] = {
    AttributeProto.FLOAT: "float32",
    AttributeProto.FLOATS: "float32",
    AttributeProto.INT: "int64",
    AttributeProto.INTS: "int64",
    AttributeProto.STRING: "object",
    AttributeProto.STRINGS: "object",
}


def index_onnx(path: Path) -> Listing:
    try:
        model = parse_model(path).model
    except ValueError:
        if (value := _index_value(path)) is None:
            raise
        return value
    # Protobuf parses a file cut between two fields without complaint; the opsets follow the graph.
    if not (model.HasField("graph") and model.opset_import):
        if (value := _index_value(path)) is None:
            raise ValueError("is a truncated or damaged ONNX model, or no tensor file at all")
        return value
    entries = list(_index_graph(model.graph, "", path))
    for function in model.functions:
        scope = ".".join(filter(None, (function.domain, function.name, function.overload)))
        entries += _index_nodes(function.node, f"{scope}/", path)
    for position, training in enumerate(model.training_info):
        for part in ("initialization", "algorithm"):
            entries += _index_graph(getattr(training, part), f"{part}.{position}/", path)
    metadata = {x.key: brief(x.value) for x in model.metadata_props}
    metadata["graph"] = f"{len(model.graph.node)} nodes (CRC-32 {_checksum(model.graph):08x})"
    return Listing(entries, metadata, files=sorted(external_files(model, path)))


def _checksum(graph: GraphProto) -> int:
    """Of the operators, their wiring and their settings, apart from any tensors."""
    checksum = 0
    for node in graph.node:
        settings = [
            (x.name, x.i, x.f, x.s, *x.ints, *x.floats, *x.strings, _checksum(x.g))
            for x in node.attribute
        ]
        text = ascii((node.op_type, list(node.input), list(node.output), sorted(settings, key=str)))
        checksum = zlib.crc32(text.encode(), checksum)
    return checksum


def _index_value(path: Path) -> Listing | None:
    value = parse_value(path, [TensorProto, SequenceProto])
    if value is None:
        return None
    name = value.name or path.stem
    if isinstance(value, TensorProto):
        files = [external_file(value, path)] if value.data_location == TensorProto.EXTERNAL else []
        return Listing([_index_tensor(name, value, path)], is_bare=True, files=files)
    tensors = enumerate(value.tensor_values)
    return Listing([_index_tensor(f"{name}/{n}", x, path) for n, x in tensors])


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
            # The trees and linear models of ai.onnx.ml keep their weights in lists.
            is_list = attribute.floats or attribute.ints or attribute.strings
            holds_tensor = attribute.HasField("t") or attribute.HasField("sparse_tensor")
            if is_constant and not attribute.ref_attr_name:
                yield _index_attribute(name, attribute, path)
            elif holds_tensor or (is_list and node.domain == "ai.onnx.ml"):
                yield _index_attribute(f"{name}/{attribute.name}", attribute, path)
            elif attribute.HasField("g"):
                yield from _index_graph(attribute.g, f"{name}/{attribute.name}/", path)
            for position, body in enumerate(attribute.graphs):
                yield from _index_graph(body, f"{name}/{attribute.name}.{position}/", path)


def _index_attribute(name: str, attribute: AttributeProto, path: Path) -> ArrayEntry:
    if attribute.HasField("t"):
        return _index_tensor(name, attribute.t, path)
    if attribute.HasField("sparse_tensor"):
        return _index_sparse(name, attribute.sparse_tensor, path)
    dtype = _LITERAL_DTYPES.get(attribute.type)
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
