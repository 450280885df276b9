"""The types of the tensors that nodes write, which most models leave undeclared."""

from onnx import helper, shape_inference

from leantensor.graph.encoding import onnx_type_of
from leantensor.graph.loading import read_spec
from leantensor.graph.serializing import model_without_weights
from leantensor.graph.structure import Graph, TensorSpec

_WRITE_SEQUENCES = frozenset(
    {"SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SplitToSequence"}
)


def computed_types(graph: Graph) -> dict[str, TensorSpec]:
    """A spec for each, in running order. Only a size that the model declares and fixes is kept."""
    inferred = _infer(graph)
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


def _infer(graph: Graph) -> dict[str, TensorSpec]:
    model = model_without_weights(graph)
    declared = {value.name for value in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(name, onnx_type_of(array.dtype), array.shape)
        for name, array in graph.weights.items()
        if name not in declared
    )
    try:
        typed = shape_inference.infer_shapes(model).graph
    except (shape_inference.InferenceError, ValueError):
        return {}  # The model may still run, on the types that it declares.
    return {value.name: read_spec(value) for value in (*typed.value_info, *typed.output)}
