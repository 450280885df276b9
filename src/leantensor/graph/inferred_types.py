"""The types of the tensors that nodes write, which most models leave undeclared."""

from onnx import ModelProto, helper, numpy_helper, shape_inference

from leantensor.graph.element_types import onnx_type_of
from leantensor.graph.loader import read_spec
from leantensor.graph.protos import model_without_weights
from leantensor.graph.structure import Graph
from leantensor.program.values import TensorSpec

_MOST_SETTINGS = 64
_WRITE_SEQUENCES = frozenset(
    {"SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SplitToSequence"}
)


def computed_types(graph: Graph) -> dict[str, TensorSpec]:
    """A spec for each, in running order. Only a size that the model declares and fixes is kept."""
    inferred = infer_types(graph)
    specs = {}
    for node in graph.nodes:
        for name in node.writes:
            declared = graph.value_types.get(name, TensorSpec(name))
            typed = inferred.get(name, declared)
            shape = declared.shape and tuple(
                dim if isinstance(dim, int) else None for dim in declared.shape
            )
            is_sequence = typed.is_sequence or node.op_type in _WRITE_SEQUENCES
            specs[name] = TensorSpec(name, typed.dtype, shape, is_sequence, typed.is_optional)
    return specs


def infer_types(graph: Graph) -> dict[str, TensorSpec]:
    try:
        typed = shape_inference.infer_shapes(typed_model(graph), data_prop=True).graph
    except (shape_inference.InferenceError, ValueError):
        return {}  # The model may still run, on the types that it declares.
    return {value.name: read_spec(value) for value in (*typed.value_info, *typed.output)}


def typed_model(graph: Graph) -> ModelProto:
    """The model for inference: of the weights, only those that may be shapes or axes have data."""
    model = model_without_weights(graph)
    declared = {value.name for value in model.graph.input}
    for name, array in graph.weights.items():
        if name not in declared and array.size <= _MOST_SETTINGS:
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        elif name not in declared:
            info = helper.make_tensor_value_info(name, onnx_type_of(array.dtype), array.shape)
            model.graph.input.append(info)
    return model
