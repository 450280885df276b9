"""Between a user's file, the form that is edited (onnx-ir's), and the form that runs (`Graph`)."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnx_ir as ir
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, checker, helper, numpy_helper
from onnx.checker import MAXIMUM_PROTOBUF

from leantensor.arrays.dtypes import Array
from leantensor.files.destinations import put_in_place
from leantensor.files.onnx_models import external_files, parse_model
from leantensor.files.termination import unwinding_on_termination
from leantensor.graph.element_types import onnx_type_of
from leantensor.graph.functions import inline_functions
from leantensor.graph.loader import ModelSource, load_graph
from leantensor.graph.order import name_nodes
from leantensor.graph.protos import model_without_weights
from leantensor.graph.structure import Graph, subgraphs
from leantensor.graph.weights import WeightReader, replaceable
from leantensor.program.errors import one_line

_LARGE_BYTES = 1024  # smaller weights may be shapes or axes, which inference has to read
_RUNTIMES_OWN = ("SimplifiedLayerNormalization", "LayerNormalization")  # the second before 17
_IS_EXTERNAL = "leantensor.is_external"


def open_model(source: ModelSource, graph: Graph) -> ir.Model:
    """`graph` is the same model, loaded, and lends its weights. Every node gets its own name."""
    path, proto = None, ModelProto()
    if isinstance(source, ModelProto):
        proto.CopyFrom(source)
    else:
        path = Path(source).absolute()
        proto = parse_model(path).model
    is_external = bool(path and external_files(proto, path))
    reader = WeightReader(path)
    for tensor in proto.graph.initializer:
        if tensor.data_type != tensor.STRING:
            for field, _ in tensor.ListFields():
                if field.name.endswith(("_data", "data_location")):
                    tensor.ClearField(field.name)
    for owner in (proto.graph, *proto.functions):
        _prepare(owner, reader, is_main=owner is proto.graph)
    # A parsed proto frees nothing while any part of it lives.
    model = _with_weights(ModelProto.FromString(proto.SerializeToString()), graph.weights)
    model.meta[_IS_EXTERNAL] = is_external
    model.graph.sort()
    for function in model.functions.values():
        function.sort()
    return model


def _prepare(owner: GraphProto | FunctionProto, reader: WeightReader, *, is_main: bool) -> None:
    """Name the nodes, embed what lies in other files, and fill in what onnx-ir would drop."""
    nodes: list[NodeProto] = list(owner.node)
    for proto, named in zip(nodes, name_nodes(nodes), strict=True):
        proto.name = named.name
        for attribute in proto.attribute:
            for tensor in [attribute.t] if attribute.HasField("t") else attribute.tensors:
                reader.embed(tensor)
            if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
                dense = numpy_helper.from_array(reader.read_sparse(attribute.sparse_tensor))
                attribute.CopyFrom(helper.make_attribute("value", dense))
        for body in subgraphs(proto):
            _prepare(body, reader, is_main=False)
    if isinstance(owner, GraphProto):
        for tensor in () if is_main else owner.initializer:
            reader.embed(tensor)
        for item in owner.sparse_initializer:
            dense = numpy_helper.from_array(reader.read_sparse(item), item.values.name)
            owner.initializer.append(dense)
        owner.ClearField("sparse_initializer")


def _with_weights(proto: ModelProto, weights: Mapping[str, Array]) -> ir.Model:
    declared = {x.name for x in (*proto.graph.value_info, *proto.graph.input, *proto.graph.output)}
    model = ir.serde.deserialize_model(proto)
    for name, value in model.graph.initializers.items():
        if name in weights and not weights[name].dtype.hasobject:
            value.const_value = tensor_of(weights[name], value.const_value)
        if name not in declared:
            value.type = value.shape = None
    return model


def tensor_of(array: Array, like: ir.TensorProtocol | None = None) -> ir.Tensor[Array]:
    """It shares the array's memory, and keeps the documentation of the tensor that it replaces."""
    return ir.Tensor(
        np.asarray(array),
        ir.DataType(onnx_type_of(array.dtype)),
        doc_string=like.doc_string if like else None,
        metadata_props=dict(like.metadata_props) if like else None,
    )


def from_graph(graph: Graph) -> ir.Model:
    """A piece of a model, to try an edit on."""
    proto = model_without_weights(graph)
    for name, array in graph.weights.items():
        data = array if array.dtype.hasobject or array.nbytes < _LARGE_BYTES else None
        if data is None:
            proto.graph.initializer.add(
                name=name, data_type=onnx_type_of(array.dtype), dims=array.shape
            )
        else:
            proto.graph.initializer.append(numpy_helper.from_array(data, name))
    return _with_weights(proto, graph.weights)


def copy_of(model: ir.Model) -> ir.Model:
    """The weights are shared."""
    copy = model.clone()
    copy.meta.update(model.meta)
    return copy


def _skeleton(model: ir.Model) -> tuple[ModelProto, dict[str, Array]]:
    """The model with its large weights left empty, and those weights."""
    large = {
        value: value.const_value
        for value in model.graph.initializers.values()
        if isinstance(value.const_value, ir.Tensor) and value.const_value.nbytes >= _LARGE_BYTES
    }
    try:
        for value, tensor in large.items():
            value.const_value = tensor_of(np.empty(0, tensor.dtype.numpy()), tensor)
        proto = ir.serde.serialize_model(model)
    finally:
        for value, tensor in large.items():
            value.const_value = tensor
    return proto, {str(value.name): tensor.numpy() for value, tensor in large.items()}


def as_graph(model: ir.Model) -> Graph:
    """No large weight is copied, so there is no limit of 2 GiB."""
    proto, weights = _skeleton(model)
    graph = load_graph(proto)
    return replace(graph, weights=MappingProxyType({**graph.weights, **weights}))


def without_functions(model: ir.Model) -> ir.Model:
    """With the names that an audit gives to the nodes and tensors inside them."""
    proto, weights = _skeleton(model)
    inlined = _with_weights(inline_functions(proto), weights)
    inlined.meta.update(model.meta)
    return inlined


def size_of(model: ir.Model) -> int:
    """Of its files, to within a few bytes for each weight."""
    proto, _ = _skeleton(model)
    tensors = (x.const_value for x in model.graph.initializers.values())
    large = (x.nbytes for x in tensors if isinstance(x, ir.Tensor) and x.nbytes >= _LARGE_BYTES)
    return int(proto.ByteSize()) + sum(large)


def data_file_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.data")


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """A file of the same name, in a folder that is removed, on the disk that `output` is on."""
    output = output.resolve()
    with (
        unwinding_on_termination(),
        tempfile.TemporaryDirectory(prefix=".leantensor-", dir=output.parent) as folder,
        replaceable(Path(folder)),
    ):
        yield Path(folder, output.name)


def save(model: ir.Model, path: Path) -> None:
    """The weights go beside it if they did before, or if they must."""
    is_external = model.meta.get(_IS_EXTERNAL) or size_of(model) > 0.99 * MAXIMUM_PROTOBUF
    data = data_file_of(path)
    data.unlink(missing_ok=True)
    external = data.name if is_external else None
    ir.save(model, path, "protobuf", external, size_threshold_bytes=_LARGE_BYTES)


def publish(staged: Path, output: Path) -> None:
    """A link stays a link, and the weights of a private file stay private."""
    output = output.resolve()
    if data_file_of(staged).exists():
        put_in_place(data_file_of(staged), data_file_of(output).resolve(), like=output)
    put_in_place(staged, output)


def checker_problem(path: Path) -> str | None:
    """ONNX Runtime has operators of its own in ONNX's domain, where the checker refuses them.

    A model with one is checked as a copy, in which they are in ONNX Runtime's domain.
    """
    copy = path.with_name(f"{path.name}.checked")
    try:
        try:
            checker.check_model(path)
        except checker.ValidationError as error:
            if not any(x in str(error) for x in _RUNTIMES_OWN):
                raise
            model = ir.load(path, "protobuf")
            owners: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
            for owner in owners:
                owner.opset_imports.setdefault("com.microsoft", 1)
                for node in (x for x in owner.all_nodes() if x.op_type in _RUNTIMES_OWN):
                    node.domain = node.domain or "com.microsoft"
            ir.save(model, copy, "protobuf")
            checker.check_model(copy)
    except (checker.ValidationError, ValueError) as error:
        return one_line(error)
    finally:
        copy.unlink(missing_ok=True)
    return None
