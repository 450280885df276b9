"""From an ONNX file or proto to a checked `Graph`."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TypeAlias

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
)

from leantensor.arrays.dtypes import Array
from leantensor.files.onnx_models import ModelFile, parse_model
from leantensor.graph.element_types import onnx_type_of
from leantensor.graph.functions import inline_functions
from leantensor.graph.order import name_nodes, sort_nodes
from leantensor.graph.structure import Graph, canonical_domain, numpy_dtype, subgraphs
from leantensor.graph.weights import WeightReader
from leantensor.program.errors import LimitError, ModelError, list_names
from leantensor.program.nodes import Node
from leantensor.program.values import Dim, TensorSpec

ModelSource: TypeAlias = str | os.PathLike[str] | ModelProto


def load_graph(path_or_proto: ModelSource) -> Graph:
    """Load and check a model. A proto is left unchanged, and the graph keeps no part of it.

    Raises FileNotFoundError for a missing file, LimitError for functions that expand too far,
    and ModelError for any other trouble.
    """
    if isinstance(path_or_proto, ModelProto):
        return _read_model(path_or_proto, None)
    if not isinstance(path_or_proto, str | os.PathLike):
        raise TypeError(
            f"a model is a path or an onnx.ModelProto, not {type(path_or_proto).__name__}"
        )
    path = Path(path_or_proto)
    try:
        model, suits_runtimes = _parse_file(path)
        # Not resolved: external data lies beside a link to the model, not beside its target.
        graph = _read_model(model, path.absolute())
        return graph if suits_runtimes else replace(graph, path=None)
    except (ModelError, LimitError) as error:
        raise type(error)(f"{path}: {error}") from error


def load_subgraph(body: GraphProto, owner: Node, outer: Graph) -> Graph:
    """One of `owner`'s graph attributes. Its nodes may also read `owner.captured`."""
    weights = _read_weights(body, WeightReader())
    return _assemble(body, weights, outer.opsets, outer.ir_version, owner.captured)


def _parse_file(path: Path) -> ModelFile:
    try:
        return parse_model(path)
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}: no such file") from None
    except OSError as error:
        raise ModelError(f"cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(str(error)) from error


def _read_model(model: ModelProto, path: Path | None) -> Graph:
    # Protobuf parses many foreign files, and any file cut between two fields, without complaint.
    if not model.HasField("graph"):
        raise ModelError("is not an ONNX model, or is truncated: it holds no graph")
    if not model.opset_import:
        raise ModelError("the model names no opset; it may be truncated")
    if not model.graph.output:
        raise ModelError("the model has no outputs")

    reader = WeightReader(path)
    weights = _read_weights(model.graph, reader)
    skeleton = _copy_without_weights(model, weights)
    if skeleton.functions:
        skeleton = inline_functions(skeleton)
    _embed_tensors(skeleton.graph.node, reader)

    opsets = {canonical_domain(opset.domain): opset.version for opset in skeleton.opset_import}
    graph = _assemble(skeleton.graph, weights, opsets, model.ir_version)
    _check_nodes(graph)
    if path is None or not reader.external_files:
        return replace(graph, path=path)
    beside = all(x.is_relative_to(path.parent.resolve()) for x in reader.external_files)
    return replace(
        graph, path=path, external_data="files" if beside and not path.is_symlink() else "links"
    )


def _read_weights(proto: GraphProto, reader: WeightReader) -> dict[str, Array]:
    named = [(tensor.name, reader.read(tensor)) for tensor in proto.initializer]
    named += [(item.values.name, reader.read_sparse(item)) for item in proto.sparse_initializer]
    _check_distinct("weight", (name for name, _ in named))
    return dict(named)


def _copy_without_weights(model: ModelProto, weights: Mapping[str, Array]) -> ModelProto:
    """Any part of a parsed proto keeps all of it alive, with a second copy of each weight."""
    graph = GraphProto(
        node=model.graph.node,
        input=model.graph.input,
        output=model.graph.output,
        value_info=model.graph.value_info,
        # Without their values: inlining functions needs their names and types.
        initializer=[
            TensorProto(name=name, data_type=onnx_type_of(array.dtype), dims=array.shape)
            for name, array in weights.items()
        ],
    )
    return ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=graph,
    )


def _embed_tensors(nodes: Iterable[NodeProto], reader: WeightReader) -> None:
    """Make nodes self-contained, so that they can run away from the model's folder."""
    for node in nodes:
        tensors: list[TensorProto] = []
        sparse_tensors: list[SparseTensorProto] = []
        for attribute in node.attribute:
            tensors += [attribute.t] if attribute.HasField("t") else attribute.tensors
            if attribute.HasField("sparse_tensor"):
                sparse_tensors.append(attribute.sparse_tensor)
        for body in subgraphs(node):
            tensors += body.initializer
            sparse_tensors += body.sparse_initializer
            _embed_tensors(body.node, reader)
        tensors += [part for item in sparse_tensors for part in (item.values, item.indices)]
        for tensor in tensors:
            reader.embed(tensor)


def _assemble(
    proto: GraphProto,
    weights: dict[str, Array],
    opsets: Mapping[str, int],
    ir_version: int,
    captured: Collection[str] = (),
) -> Graph:
    inputs = [read_spec(value) for value in proto.input]
    outputs = [read_spec(value) for value in proto.output]
    declared = [*map(read_spec, proto.value_info), *outputs, *inputs]
    _check_distinct("input", (spec.name for spec in inputs))

    named = name_nodes(proto.node)
    outer = set(captured).difference(name for node in named for name in node.outputs)
    given = outer.union(weights, (spec.name for spec in inputs))
    return Graph(
        nodes=sort_nodes(named, given, [spec.name for spec in outputs]),
        inputs=tuple(spec for spec in inputs if spec.name not in weights),
        optional_inputs=tuple(spec for spec in inputs if spec.name in weights),
        outputs=tuple(outputs),
        weights=MappingProxyType(weights),
        opsets=MappingProxyType(dict(opsets)),
        ir_version=ir_version,
        value_types=MappingProxyType({spec.name: spec for spec in declared}),
    )


def _check_nodes(graph: Graph) -> None:
    for node in graph.nodes:
        # Protobuf hands back bytes for a string field that is not UTF-8.
        if not all(isinstance(text, str) for text in (node.name, node.op_type, *node.outputs)):
            raise ModelError(f"node {node.name!r} has a name that is not valid UTF-8")
        if node.domain not in graph.opsets:
            raise ModelError(
                f"node {node.name!r} is in the domain {node.domain!r}, "
                f"but the model has opsets only for {list_names(graph.opsets)}"
            )
        for body in subgraphs(node.payload):
            try:
                _check_nodes(load_subgraph(body, node, graph))
            except ModelError as error:
                raise ModelError(f"inside node {node.name!r}: {error}") from error


def _check_distinct(role: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ModelError(f"{role} {name!r} is defined twice")
        seen.add(name)


def read_spec(value: ValueInfoProto) -> TensorSpec:
    inner: TypeProto = value.type
    is_optional = inner.HasField("optional_type")
    if is_optional:
        inner = inner.optional_type.elem_type
    is_sequence = inner.HasField("sequence_type")
    if is_sequence:
        inner = inner.sequence_type.elem_type

    tensor = inner.tensor_type
    if tensor.elem_type not in TensorProto.DataType.values():
        raise ModelError(f"tensor {value.name!r} has the unknown element type {tensor.elem_type}")
    return TensorSpec(
        name=value.name,
        dtype=numpy_dtype(tensor.elem_type) if tensor.elem_type else None,
        shape=tuple(map(_read_dim, tensor.shape.dim)) if tensor.HasField("shape") else None,
        is_sequence=is_sequence,
        is_optional=is_optional,
        proto=value.type if value.HasField("type") else None,
    )


def _read_dim(dim: TensorShapeProto.Dimension) -> Dim:
    # Exporters also write -1 and these placeholders for sizes that have nothing in common.
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1", "None") else dim.dim_param
