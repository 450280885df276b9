"""Change the types in a model: narrow the nodes of a plan, widen them all, clamp the masks."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from leantensor.arrays.dtypes import FLOAT32, Array, DType, float_info
from leantensor.auditor.numerics.deviation import is_half
from leantensor.graph.element_types import onnx_type_of
from leantensor.repairer import scopes
from leantensor.repairer.editor import Editor, constant_of, declare, set_constant
from leantensor.repairer.half.planner import Slots
from leantensor.repairer.storage import tensor_of

_WAS_NEEDED = "leantensor.was_needed"  # marks a Cast that changed the type before the widening
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


@dataclass
class Narrower:
    """Makes one narrowed copy of a float32 model after another, and rounds each weight once."""

    source: ir.Model
    dtype: DType
    narrow_ends: Collection[str]  # the inputs and outputs that are to be narrow
    fed: Collection[str]  # A weight that is also an input keeps its type if it is one of these.
    _rounded: dict[int, Array] = field(default_factory=dict)

    def __call__(self, plan: Mapping[str, Slots]) -> ir.Model:
        return _Rewrite(self, plan).run()

    def rounded(self, value: ir.Value, array: Array) -> Array:
        tensor = value.const_value
        if tensor is not None and id(tensor) in self._rounded:
            return self._rounded[id(tensor)]
        with np.errstate(all="ignore"):
            rounded = array.astype(self.dtype)
        if tensor is not None:  # `source` keeps it alive
            self._rounded[id(tensor)] = rounded
        return rounded


class _Rewrite:
    def __init__(self, narrower: Narrower, plan: Mapping[str, Slots]) -> None:
        self._narrower, self._dtype = narrower, narrower.dtype
        self._editor = Editor(narrower.source)
        self._model = self._editor.model
        nodes = self._editor.nodes
        self._plan = {
            nodes[name]: x
            for name, x in plan.items()
            if name in nodes and not _has_borrowed_type(nodes[name])
        }
        self._narrow: set[ir.Value] = set()
        self._twins: dict[ir.Value, ir.Value] = {}  # the same tensor in the other type

    def run(self) -> ir.Model:
        graph, ends = self._model.graph, self._narrower.narrow_ends
        for value in graph.inputs:
            if value.name in ends and not value.is_initializer():
                self._mark(value)
        self._convert(graph)
        self._settle_outputs(graph, ends)
        return self._editor.finish()

    def _convert(self, scope: scopes.Scope) -> None:
        for value in scope.initializers.values() if isinstance(scope, ir.Graph) else ():
            if value.name not in self._narrower.fed:
                self._convert_constant(value)
        for node in list(scope):
            if (function := scopes.callee(self._model, node)) is not None:
                self._convert_call(node, function)
            elif node.op_type == "Constant":
                self._convert_constant(node.outputs[0])
            elif node.op_type not in ("Shape", "Size"):
                self._convert_node(node)

    def _convert_constant(self, value: ir.Value) -> None:
        array = constant_of(value)
        if array is not None and array.dtype == FLOAT32 and set(self._wishes(value)) == {True}:
            set_constant(value, self._narrower.rounded(value, array))
            self._narrow.add(value)

    def _wishes(self, value: ir.Value) -> Iterator[bool]:
        """For each reader, whether it wants the narrow type."""
        if value.is_graph_output():
            yield False
        for node, slot in value.uses():
            if (function := scopes.callee(self._model, node)) is not None:
                yield from self._wishes(function.inputs[slot])
            elif node.op_type not in ("Shape", "Size"):
                yield node in self._plan and slot in self._plan[node].inputs

    def _convert_call(self, call: ir.Node, function: ir.Function) -> None:
        """Tensors go in and come out in whichever type they have."""
        for actual, formal in zip(call.inputs, function.inputs, strict=False):
            if actual in self._narrow:
                self._mark(formal)
        self._convert(function)
        for actual, formal in zip(call.outputs, function.outputs, strict=False):
            if formal in self._narrow:
                self._mark(actual)

    def _convert_node(self, node: ir.Node) -> None:
        inputs, outputs = self._plan.get(node, Slots(frozenset(), frozenset()))
        for slot, value in enumerate(node.inputs if node.op_type != "Cast" else ()):
            if value is not None and (value in self._narrow) != (slot in inputs):
                node.replace_input_with(slot, self._twin(value))
        for slot in outputs:
            self._mark(node.outputs[slot])
        if node.op_type == "Cast":
            self._convert_cast(node, is_narrow=bool(outputs))
        if node.op_type == "ConstantOfShape" and outputs:
            filler = node.attributes.get_tensor("value")
            array = np.zeros(1) if filler is None else filler.numpy()
            node.attributes["value"] = ir.AttrTensor("value", tensor_of(array.astype(self._dtype)))
        for body in scopes.bodies(node).values():
            self._convert(body)
            self._settle_outputs(body, ())

    def _convert_cast(self, node: ir.Node, *, is_narrow: bool) -> None:
        (source,), (result,) = node.inputs, node.outputs
        if is_narrow:
            node.attributes["to"] = ir.AttrInt64("to", onnx_type_of(self._dtype))
        if source is None or not node.meta.get(_WAS_NEEDED):
            return
        if (source in self._narrow) == is_narrow and not result.is_graph_output():
            result.replace_all_uses_with(source)

    def _mark(self, value: ir.Value) -> None:
        self._narrow.add(value)
        declare(value, self._dtype)

    def _twin(self, value: ir.Value) -> ir.Value:
        """Cast once, right where the tensor is made."""
        if value not in self._twins:
            dtype = FLOAT32 if value in self._narrow else self._dtype
            twin = ir.Value(name=self._editor.fresh(f"{value.name}_{dtype.name}"))
            name = self._editor.fresh(f"{value.name}_to_{dtype.name}")
            cast = ir.node("Cast", [value], {"to": onnx_type_of(dtype)}, outputs=[twin], name=name)
            if (producer := value.producer()) is not None:
                producer.append(cast)
            elif value.graph is not None and len(value.graph):
                value.graph[0].prepend(cast)
            elif value.graph is not None:
                value.graph.append(cast)
            self._twins[value] = twin
            self._narrow |= set() if value in self._narrow else {twin}
        return self._twins[value]

    def _settle_outputs(self, graph: ir.Graph, narrow_ends: Collection[str]) -> None:
        """They keep their names and their types."""
        for value in dict.fromkeys(graph.outputs):
            if (value in self._narrow) != (value.name in narrow_ends):
                twin = self._twin(value)
                dtype, own = (
                    (FLOAT32, self._dtype) if value in self._narrow else (self._dtype, FLOAT32)
                )
                name, value.name = value.name, self._editor.fresh(f"{value.name}_{own.name}")
                twin.name, twin.type, twin.shape = name, value.type, value.shape
                twin.doc_string = value.doc_string
                twin.metadata_props.update(value.metadata_props)
                declare(twin, dtype)
                for at in [at for at, x in enumerate(graph.outputs) if x is value]:
                    graph.outputs[at] = twin


def _has_borrowed_type(node: ir.Node) -> bool:
    """Whether an attribute that fixes its type comes from the caller of its function."""
    return any(x.is_ref() for name, x in node.attributes.items() if name in ("to", "value"))


def constants_of(editor: Editor) -> Iterator[tuple[ir.Value, Array]]:
    for value in editor.values:
        node, array = value.producer(), constant_of(value)
        if node is not None and node.op_type == "ConstantOfShape" and not _has_borrowed_type(node):
            filler = node.attributes.get_tensor("value")
            array = None if filler is None else filler.numpy()
        if array is not None:
            yield value, array


def widened(
    model: ir.Model, original: ir.Model | None, real_casts: Collection[str]
) -> tuple[ir.Model, list[str]]:
    """In float32 throughout, with the names of the inputs and outputs that were narrow.

    A constant takes back the original's values, if a namesake there was rounded or clamped to it.
    """
    editor = Editor(model)
    graph = editor.model.graph
    ends = [str(x.name) for x in (*graph.inputs, *graph.outputs) if x.dtype in _HALVES]
    theirs = Editor(original) if original else None
    namesakes = {x.name: array for x, array in constants_of(theirs)} if theirs else {}
    for value, array in constants_of(editor):
        if is_half(array):
            true = namesakes.get(value.name)
            is_source = true is not None and true.shape == array.shape and _came_from(array, true)
            set_constant(value, (true if is_source and true is not None else array).astype(FLOAT32))
    for name, node in editor.nodes.items():
        node.meta[_WAS_NEEDED] = name in real_casts
        for key, attribute in list(node.attributes.items()):
            is_type = key in ("to", "dtype", "output_dtype") and not attribute.is_ref()
            if is_type and attribute.value in _HALVES:
                node.attributes[key] = ir.AttrInt64(key, ir.DataType.FLOAT)
    for value in editor.values:
        if value.dtype in _HALVES:
            value.type = _widened_type(value.type)
    return editor.finish(), ends


def _widened_type(old: ir.TypeProtocol | None) -> ir.TypeProtocol:
    if isinstance(old, ir.SequenceType | ir.OptionalType):
        return type(old)(_widened_type(old.elem_type))
    return ir.TensorType(ir.DataType.FLOAT)


def _came_from(narrow: Array, true: Array) -> bool:
    """Converters also raise what is tiny and cut what is huge."""
    if true.dtype.itemsize <= narrow.dtype.itemsize:
        return False
    with np.errstate(all="ignore"):
        changed = true[true.astype(narrow.dtype) != narrow]
    sizes = np.abs(changed)
    return bool(np.all((sizes < float(float_info(narrow.dtype).smallest_normal)) | (sizes >= 1e4)))
