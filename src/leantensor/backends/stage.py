"""From a `Graph` to the `Model` that a backend is given. No weight is copied."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import ModelProto, helper, shape_inference

from leantensor.backends.model import Model, Purpose
from leantensor.backends.protocol import Backend
from leantensor.graph.element_types import onnx_type_of
from leantensor.graph.loader import read_spec
from leantensor.graph.protos import to_bytes, weight_header
from leantensor.graph.structure import Graph
from leantensor.program.values import TensorSpec, Value

# Smaller weights stay inside the model, where shape inference can read them.
_SMALLEST_DETACHED_BYTES = 64 * 1024
_HIGHEST_RANK = 8


def stage(graph: Graph, backend: type[Backend], purpose: Purpose, *, as_copy: bool) -> Model:
    """The model's own file where the backend can read that, unless it is wanted `as_copy`."""
    used = {name for node in graph.upstream(graph.output_names) for name in node.reads}
    used.update(graph.output_names)
    model = Model(
        inputs=[spec.name for spec in graph.inputs],
        outputs=list(graph.output_names),
        unused_inputs=[spec.name for spec in graph.inputs if spec.name not in used],
        output_types={},
        purpose=purpose,
    )
    if graph.path and not as_copy and _can_read_file(graph, backend):
        model._file = str(graph.path.absolute())
    else:
        # ONNX Runtime drops unread weights first, and then refuses data for them.
        read = {name for node in graph.nodes for name in node.reads}
        large = {
            name: array
            for name, array in graph.weights.items()
            if array.nbytes >= _SMALLEST_DETACHED_BYTES and name in read and array.dtype != object
        }
        model._weights = {name: (weight_header(name, x), x) for name, x in large.items()}
        graph = replace(graph, weights={n: x for n, x in graph.weights.items() if n not in large})
        if backend.needs_output_types and not all(map(_is_declared, graph.outputs)):
            graph = _with_output_types(graph, model)
        model._outline = to_bytes(graph)
    model.output_types = {x.name: x.dtype.name for x in graph.outputs if x.dtype is not None}
    return model


def suit_piece(graph: Graph, feeds: Mapping[str, Value], backend: type[Backend]) -> Graph:
    """Turn the sizes that a piece is fed into the constants that they are in the whole model."""
    is_piece = all(spec.dtype is None for spec in graph.outputs)
    if not (backend.needs_constant_sizes and is_piece):
        return graph
    sizes = {
        spec.name: feeds[spec.name]
        for spec in graph.inputs
        if isinstance(value := feeds.get(spec.name), np.ndarray)
        and value.dtype == np.int64
        and value.ndim <= 1
        and value.size <= _HIGHEST_RANK
    }
    inputs = tuple(spec for spec in graph.inputs if spec.name not in sizes)
    return replace(graph, inputs=inputs, weights={**graph.weights, **sizes}, path=None)


def _can_read_file(graph: Graph, backend: type[Backend]) -> bool:
    if backend.needs_output_types and not all(map(_is_declared, graph.outputs)):
        return False
    if graph.external_data == "links":
        return backend.external_data == "links"
    return graph.external_data == "none" or backend.external_data != "none"


def _is_declared(spec: TensorSpec) -> bool:
    return spec.dtype is not None and (spec.shape is not None or not spec.is_numeric_tensor)


def _with_output_types(graph: Graph, model: Model) -> Graph:
    """Only types and ranks are filled in, so that the backend still works out the sizes."""
    proto = ModelProto.FromString(to_bytes(graph))
    proto.graph.input.extend(
        helper.make_tensor_value_info(name, onnx_type_of(array.dtype), array.shape)
        for name, (_, array) in model._weights.items()
    )
    try:
        inferred = shape_inference.infer_shapes(proto, data_prop=True).graph
    except (shape_inference.InferenceError, ValueError):
        return graph
    specs = {
        x.name: read_spec(x) for x in (*inferred.input, *inferred.value_info, *inferred.output)
    }
    ranks = {name: len(x.shape) for name, x in specs.items() if x.shape is not None}
    for node in graph.nodes:  # ONNX gives a Reshape no rank unless it knows the sizes too.
        if node.op_type == "Reshape" and node.inputs[-1] in specs:
            length, *_ = specs[node.inputs[-1]].shape or (None,)
            if isinstance(length, int):
                ranks.setdefault(node.outputs[0], length)

    def declare(name: str) -> TensorSpec:
        return replace(
            specs[name], shape=(None,) * ranks[name] if name in ranks else None, proto=None
        )

    return replace(
        graph, outputs=tuple(x if _is_declared(x) else declare(x.name) for x in graph.outputs)
    )
