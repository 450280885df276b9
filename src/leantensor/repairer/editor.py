"""Small edits of a model that leave the rest of it, and the names of its tensors, as they are."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from leantensor.arrays.dtypes import Array, DType
from leantensor.graph.element_types import onnx_type_of
from leantensor.repairer import scopes
from leantensor.repairer.storage import copy_of, tensor_of

Item = TypeVar("Item")

_FIRST_OPSET_WITH_AXES_AS_INPUT = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}
_FIRST_IR_WITH_CONSTANT_WEIGHTS = 4  # Before, each had to be an input too.
_LISTED = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


class InapplicableError(Exception):
    """A remedy does not fit the node."""


def require(condition: object) -> None:
    if not condition:
        raise InapplicableError


def given(item: Item | None) -> Item:
    if item is None:
        raise InapplicableError
    return item


def operand(node: ir.Node, slot: int) -> ir.Value | None:
    return node.inputs[slot] if slot < len(node.inputs) else None


def setting(node: ir.Node, name: str, default: Any = None) -> Any:
    attribute = node.attributes.get(name)
    require(attribute is None or not attribute.is_ref())
    return default if attribute is None else attribute.value


def constant_of(value: ir.Value | None) -> Array | None:
    """The array of a weight, or of a Constant node."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return None if value.const_value is None else value.const_value.numpy()
    if node.op_type == "Constant" and not node.domain:
        for name, attribute in node.attributes.items():
            if name == "value" and not attribute.is_ref():
                return attribute.as_tensor().numpy()
            if name in _LISTED and not attribute.is_ref():
                return np.array(attribute.value, _LISTED[name])
    return None


def set_constant(value: ir.Value, array: Array) -> None:
    """For all its readers."""
    if (node := value.producer()) is None:
        value.const_value = tensor_of(array, value.const_value)
    else:
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", tensor_of(array))
    declare(value, array.dtype)


def declare(value: ir.Value, dtype: DType) -> None:
    """Keep a declaration true, if there is one."""
    if value.type is not None:
        value.type = ir.TensorType(ir.DataType(onnx_type_of(dtype)))


class Editor:
    """Edits a copy of a model. Nodes that an edit leaves unused stay until `finish`."""

    def __init__(self, model: ir.Model) -> None:
        self.model = copy_of(model)
        scopes.separate_calls(self.model)
        self.nodes = dict(scopes.nodes_by_path(self.model))
        self.shared: dict[object, Any] = {}  # what several edits may reuse
        graphs = {x.graph for x in self.nodes.values() if x.graph is not None} | {self.model.graph}
        self.values = [
            *(value for x in graphs for value in (*x.inputs, *x.initializers.values())),
            *(value for x in self.nodes.values() for value in x.outputs),
        ]
        self.tensors = {str(x.name): x for x in self.values if x.graph is self.model.graph}
        self._taken = {x.name for x in self.values} | {x.name for x in self.nodes.values()}
        self._used = {x for x in self.values if x.uses() or x.is_graph_output()}

    def fresh(self, name: str) -> str:
        unused, count = name, 1
        while unused in self._taken:
            unused, count = f"{name}_{count}", count + 1
        self._taken.add(unused)
        return unused

    def tensor(self, name: str) -> ir.Value:
        """The one that now has this name in the main graph."""
        return given(self.tensors.get(name))

    def before(self, node: ir.Node) -> "Builder":
        return Builder(self, node, is_after=False)

    def after(self, node: ir.Node) -> "Builder":
        return Builder(self, node, is_after=True)

    def weight(self, name: str, array: Array) -> ir.Value:
        """An initializer of the main graph. The same array is stored once."""
        if ("weight", id(array)) not in self.shared:
            value = ir.Value(name=self.fresh(name), const_value=tensor_of(array))
            self.model.graph.register_initializer(value)
            self.shared["weight", id(array)] = value, array
            self.may_go(value)
        known: ir.Value = self.shared["weight", id(array)][0]
        return known

    def may_go(self, value: ir.Value) -> None:
        """Have it removed in the end, if nothing reads it."""
        self._used.add(value)

    def finish(self) -> ir.Model:
        pending = list(self._used)
        while pending:
            value = pending.pop()
            node, graph = value.producer(), value.graph
            if _is_needed(value) or graph is None:
                continue
            if node is None and value.is_initializer():
                if value.is_graph_input():
                    graph.inputs.remove(value)
                del graph.initializers[str(value.name)]
            elif node is not None and not any(map(_is_needed, node.outputs)):
                pending += filter(None, node.inputs)
                graph.remove(node, safe=True)
        scopes.merge_calls(self.model)
        graph = self.model.graph
        has_new_weights = not all(x.is_graph_input() for x in graph.initializers.values())
        if self.model.ir_version < _FIRST_IR_WITH_CONSTANT_WEIGHTS and has_new_weights:
            self.model.ir_version = _FIRST_IR_WITH_CONSTANT_WEIGHTS
            for value in [x for x in graph.inputs if x.is_initializer()]:
                graph.inputs.remove(value)
        return self.model


def _is_needed(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


class Builder:
    """Adds nodes beside one, named after it."""

    def __init__(self, editor: Editor, anchor: ir.Node, *, is_after: bool) -> None:
        self._editor, self._anchor = editor, anchor
        self._last = anchor if is_after else None
        self.made: set[ir.Node] = set()
        self.opset = editor.model.opset_imports.get("", 0)

    def __call__(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.several(op_type, inputs, 1, **attributes)[0]

    def several(
        self, op_type: str, inputs: Sequence[ir.Value | None], count: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        return self.add(ir.node(op_type, inputs, attributes, num_outputs=count), op_type).outputs

    def add(self, node: ir.Node, label: str) -> ir.Node:
        node.name = self._editor.fresh(f"{self._anchor.name}/{label}")
        node.metadata_props.update({**self._anchor.metadata_props, **node.metadata_props})
        for value in node.outputs:
            if value.name != "":
                value.name = self._editor.fresh(f"{node.name}_output")
                self._editor.may_go(value)
        if self._last is None:
            self._anchor.prepend(node)
        else:
            self._last.append(node)
            self._last = node
        self.made.add(node)
        return node

    def constant(self, value: Any, dtype: DType | type = np.int64) -> ir.Value:
        return self("Constant", value=tensor_of(np.asarray(value, dtype)))

    def cast(self, value: ir.Value, dtype: DType | type) -> ir.Value:
        return self("Cast", value, to=onnx_type_of(np.dtype(dtype)))

    def along(self, op_type: str, value: ir.Value, axes: Iterable[int], **more: Any) -> ir.Value:
        """A reduction, a Squeeze or an Unsqueeze, whose axes newer opsets take as an input."""
        if self.opset >= _FIRST_OPSET_WITH_AXES_AS_INPUT.get(op_type, 18):
            return self(op_type, value, self.constant(list(axes)), **more)
        return self(op_type, value, axes=list(axes), **more)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """A scalar."""
        return self("Gather", self("Shape", value), self.constant(axis))

    def splice(self, piece: ir.Graph, inputs: Mapping[str, ir.Value]) -> list[ir.Value]:
        """Move in the nodes of another graph, which is used up, and give its outputs."""
        known = {x: inputs[str(x.name)] for x in piece.inputs if x.name in inputs}
        for name, value in piece.initializers.items():
            if value not in known and value.const_value is not None:
                known[value] = self._editor.weight(name, value.const_value.numpy())
        outputs = [known.get(x, x) for x in piece.outputs]
        piece.outputs.clear()
        for old, new in known.items():
            old.replace_all_uses_with(new)
        for node in list(piece):
            piece.remove(node)
            self.add(node, str(node.name or node.op_type).rpartition("/")[2])
        return outputs

    def replace(self, old: ir.Value, new: ir.Value) -> ir.Value:
        """The new tensor takes the old one's name, declaration and readers."""
        if new.producer() not in self.made or new.uses() or new.is_graph_output():
            new = self("Identity", new)
        name = old.name
        old.name, new.name = self._editor.fresh(f"{name}/replaced"), name
        if self._editor.tensors.get(str(name)) is old:
            self._editor.tensors[str(name)] = new
        new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        for node, slot in old.uses():
            if node not in self.made:
                node.replace_input_with(slot, new)
        if old.graph is not None:
            for at, output in enumerate(old.graph.outputs):
                if output is old:
                    old.graph.outputs[at] = new
        return new
