"""From a `Graph` back to ONNX, for runtimes."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import (
    ModelProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from leantensor.arrays.dtypes import Array
from leantensor.graph import wire
from leantensor.graph.element_types import onnx_type_of
from leantensor.graph.structure import Graph
from leantensor.program.errors import ModelError
from leantensor.program.values import TensorSpec

# Before this version of the format, every weight had to be an input too.
_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4


def with_outputs(graph: Graph, outputs: Sequence[str] | None) -> Graph:
    """`graph` itself if these are all its own outputs; else just the part that computes them."""
    names = graph.select_outputs(outputs)
    if set(names) == set(graph.output_names):
        return graph
    nodes = graph.upstream(names)
    used = {name for node in nodes for name in node.reads}.union(names)
    present = used.union(name for node in nodes for name in node.writes)
    return replace(
        graph,
        nodes=tuple(nodes),
        inputs=tuple(spec for spec in graph.inputs if spec.name in used),
        optional_inputs=tuple(spec for spec in graph.optional_inputs if spec.name in used),
        outputs=tuple(graph.value_types.get(name, TensorSpec(name)) for name in names),
        weights={name: array for name, array in graph.weights.items() if name in used},
        value_types={name: spec for name, spec in graph.value_types.items() if name in present},
        path=None,
    )


def to_proto(graph: Graph, outputs: Sequence[str] | None = None) -> ModelProto:
    """A self-contained model that computes `outputs`. Raises ModelError past 2 GiB."""
    model = ModelProto()
    model.ParseFromString(to_bytes(with_outputs(graph, outputs)))
    return model


def to_bytes(graph: Graph) -> bytes:
    """The serialised model, made with a single copy of each weight."""
    chunks: list[bytes | memoryview] = [model_without_weights(graph).SerializeToString()]
    for name, array in graph.weights.items():
        if onnx_type_of(array.dtype) == TensorProto.STRING:
            strings = numpy_helper.from_array(array.astype(object), name)
            chunks += wire.weight([strings.SerializeToString()])
        else:
            chunks += wire.inline_weight(weight_header(name, array), array)
    size = sum(map(len, chunks))
    if size > wire.LARGEST_MESSAGE:
        raise ModelError(
            f"this graph takes {size / 2**30:.1f} GiB, but an ONNX model in memory ends at 2 GiB"
        )
    return b"".join(chunks)


def weight_header(name: str, array: Array) -> bytes:
    """A TensorProto with all but the data."""
    header = TensorProto(name=name, data_type=onnx_type_of(array.dtype), dims=array.shape)
    return bytes(header.SerializeToString())


def model_without_weights(graph: Graph) -> ModelProto:
    model = ModelProto(
        ir_version=max(graph.ir_version, _FIRST_IR_WITH_CONSTANT_WEIGHTS),
        opset_import=[helper.make_opsetid(*opset) for opset in graph.opsets.items()],
        producer_name="leantensor",
    )
    proto = model.graph
    proto.name = "graph"
    for node in graph.nodes:
        copy = proto.node.add()
        copy.CopyFrom(node.payload)
        copy.name = node.name

    proto.input.extend(map(_value_info, graph.inputs))
    if graph.ir_version >= _FIRST_IR_WITH_CONSTANT_WEIGHTS:
        proto.input.extend(map(_value_info, graph.optional_inputs))
    proto.output.extend(map(_value_info, graph.outputs))
    declared = {value.name for value in (*proto.input, *proto.output)}
    proto.value_info.extend(
        _value_info(spec) for name, spec in graph.value_types.items() if name not in declared
    )
    return model


def _value_info(spec: TensorSpec) -> ValueInfoProto:
    if spec.proto is not None or spec.dtype is None:
        return ValueInfoProto(name=spec.name, type=spec.proto)
    value_type = helper.make_tensor_type_proto(onnx_type_of(spec.dtype), spec.shape)
    if spec.is_sequence:
        value_type = helper.make_sequence_type_proto(value_type)
    if spec.is_optional:
        value_type = helper.make_optional_type_proto(value_type)
    return ValueInfoProto(name=spec.name, type=value_type)
