"""The long tail of operators, borrowed from `onnx.reference` one node at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, DType
from leantensor.graph.operators.attributes import attribute_value
from leantensor.graph.operators.long_tail import error_model_of, prepare_for_reference
from leantensor.graph.structure import numpy_dtype
from leantensor.program.dtypes import dtype_of, widen
from leantensor.program.error_models import Arithmetic
from leantensor.program.operator import Operator, UnsupportedOperatorError, as_value, round_results


class FallbackOperator(Operator):
    source = "onnx.reference"

    def __init__(
        self, node: onnx.NodeProto, schema: onnx.defs.OpSchema, opsets: Mapping[str, int]
    ) -> None:
        attributes = {each.name: attribute_value(each) for each in node.attribute}
        model = error_model_of(schema.domain, node.op_type, attributes)
        super().__init__(node.op_type, model, attributes)
        self._schema = schema
        self._opsets = dict(opsets)
        self._node = _with_positional_names(node, schema.domain)
        prepare_for_reference(self._node, schema.since_version)
        self._evaluator = _load_evaluator(self._node, self._opsets)

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        if self.arithmetic is not Arithmetic.ROUNDS:
            return self._evaluate(inputs)
        return round_results(*self._compute_in(FLOAT32, inputs, inputs))

    def _run_wide(
        self, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]:
        settings = self.error_model.settings
        inputs = [like[index] if index in settings else x for index, x in enumerate(inputs)]
        results, dtypes = self._compute_in(FLOAT64, inputs, like)
        return [widen(result, FLOAT64) for result in results], dtypes

    def _compute_in(
        self, work: DType, inputs: Sequence[Any], like: Sequence[Any]
    ) -> tuple[list[Any], list[DType | None]]:
        dtypes = self._infer_types(like)
        if dtypes is not None:
            try:
                return self._evaluate([widen(x, work) for x in inputs]), dtypes
            except (TypeError, ValueError, RuntimeError):
                pass  # Some insist on the declared types. Any other error comes up again below.
        results = self._evaluate(round_results(inputs, [dtype_of(x) for x in like]))
        return results, dtypes or [dtype_of(result) for result in results]

    def _evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        feeds = {name: x for name, x in zip(self._node.input, inputs, strict=True) if name}
        try:
            results = iter(self._evaluator.run(None, feeds))
        except (NotImplementedError, ImportError) as error:
            raise _refusal(self.op_type, error) from error
        return [_adopted(next(results)) if name else None for name in self._node.output]

    def _infer_types(self, inputs: Sequence[Any]) -> list[DType | None] | None:
        """Each output's declared dtype, or None if ONNX's type inference cannot tell."""
        given = {name: x for name, x in zip(self._node.input, inputs, strict=True) if name}
        if not all(isinstance(x, np.ndarray) for x in given.values()):
            return None
        types = {
            name: onnx.helper.make_tensor_type_proto(
                onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in given.items()
        }
        imports = [onnx.helper.make_opsetid(*opset) for opset in self._opsets.items()]
        try:
            inferred = onnx.shape_inference.infer_node_outputs(
                self._schema, self._node, types, opset_imports=imports
            )
            return [
                numpy_dtype(inferred[name].tensor_type.elem_type) if name else None
                for name in self._node.output
            ]
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, KeyError):
            return None


def _adopted(result: Any) -> Any:
    """ONNX's strings are object arrays, which `onnx.reference` does not always return."""
    value = as_value(result)
    is_text = isinstance(value, np.ndarray) and value.dtype.kind == "U"
    return value.astype(object) if is_text else value


def _with_positional_names(node: onnx.NodeProto, domain: str) -> onnx.NodeProto:
    """A copy with a name per input, so that a tensor used twice can be given two values."""
    inputs = [name and f"input{index}" for index, name in enumerate(node.input)]
    outputs = [name and f"output{index}" for index, name in enumerate(node.output)]
    return onnx.NodeProto(
        op_type=node.op_type, domain=domain, input=inputs, output=outputs, attribute=node.attribute
    )


def _load_evaluator(node: onnx.NodeProto, opsets: dict[str, int]) -> Any:
    from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names if name]
        for names in (node.input, node.output)
    )
    graph = onnx.helper.make_graph([node], node.op_type, inputs, outputs)
    try:
        return ReferenceEvaluator(graph, opsets=opsets)
    except (RuntimeError, ValueError, TypeError) as error:
        raise _refusal(node.op_type, error) from error


def _refusal(op_type: str, error: Exception) -> UnsupportedOperatorError:
    reason = str(error).partition("\n")[0][:200]
    return UnsupportedOperatorError(f"onnx.reference cannot run this {op_type}: {reason}")
