"""What a graph computes, apart from how an exporter spelt it.

Identities and casts that change nothing are left out, small constants are folded, and an If whose
condition is constant is replaced by the branch that runs. The graph itself is not changed.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, defs, helper

from leantensor.arrays.dtypes import INT64, Array, DType
from leantensor.graph.loader import load_subgraph
from leantensor.graph.operators import bind
from leantensor.graph.structure import Graph, node_of
from leantensor.program.nodes import Node
from leantensor.program.operator import Operator
from leantensor.program.values import Value

_MOST_FOLDED_ELEMENTS = 64
_MOST_HOISTED_NODES = 16
# These give the same result each time, and a small one from small operands.
_FOLDABLE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Equal", "Less", "Greater", "Not", "And", "Or", "Where"),
    *("Cast", "Concat", "Constant", "Gather", "Reshape", "Shape", "Size", "Slice"),
    *("Squeeze", "Unsqueeze"),
}
_HOISTABLE = {*_FOLDABLE, "ConstantOfShape", "Expand"}
_BOOL = np.dtype(bool)
_FIXED_TYPES: dict[str, DType] = {"tensor(int64)": INT64, "tensor(bool)": _BOOL}


@dataclass(frozen=True, eq=False)
class Expression:
    """By itself, a value of which at most the type is known."""

    dtype: DType | None

    @property
    def is_invariant(self) -> bool:
        """Whether all iterations of a loop share it, so that `evaluate` can give it."""
        return False

    def evaluate(self, values: Mapping[str, Value]) -> Value:
        raise NotImplementedError

    def reads(self) -> set[str]:
        """The names that `evaluate` looks up."""
        return set()


@dataclass(frozen=True, eq=False)
class Argument(Expression):
    """One of the inputs of a Loop's body."""

    position: int


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    array: Array
    is_invariant = True

    def evaluate(self, values: Mapping[str, Value]) -> Value:
        return self.array


@dataclass(frozen=True, eq=False)
class Outer(Expression):
    """A tensor that a run supplies. Two names for one value have the same `origin`."""

    name: str
    origin: Expression
    is_invariant = True

    def evaluate(self, values: Mapping[str, Value]) -> Value:
        return values[self.name]

    def reads(self) -> set[str]:
        return {self.name}


@dataclass(frozen=True, eq=False)
class Applied(Expression):
    """An operator's result. The operands of an If are its condition and its branches' results."""

    node: Node
    graph: Graph
    operands: tuple[Expression, ...]
    cost: int | None  # how many operators `evaluate` runs, if it can

    @property
    def is_invariant(self) -> bool:
        return self.cost is not None

    @cached_property
    def _operator(self) -> Operator:
        return bind(self.node.payload, self.graph.opsets)

    def evaluate(self, values: Mapping[str, Value]) -> Value:
        return np.asarray(self._operator.run([x.evaluate(values) for x in self.operands])[0])

    def reads(self) -> set[str]:
        return {name for operand in self.operands for name in operand.reads()}


Lookup: TypeAlias = Callable[[str], Expression]
_UNKNOWN = Expression(None)


def trace_graph(graph: Graph, nodes: Iterable[Node]) -> Lookup:
    """Each tensor of a model as a Loop's body sees it: a small constant, or an outer tensor."""
    given = {spec.name: Expression(spec.dtype) for spec in graph.inputs + graph.optional_inputs}
    lookup = trace(graph, nodes, _weights(graph) | given, lambda _: Expression(None))

    def from_outside(name: str) -> Expression:
        origin = lookup(name)
        return origin if _is_small(origin) else Outer(origin.dtype, name, origin)

    return from_outside


def trace_body(loop: Node, graph: Graph, outer: Lookup) -> list[Expression] | None:
    """The outputs of a Loop's body, or None if its inputs do not fit the node."""
    proto, body = _subgraph(loop, "body", graph)
    if len(proto.input) != len(loop.inputs) or len(loop.inputs) < 2 or body.optional_inputs:
        return None
    dtypes = (INT64, _BOOL, *(outer(name).dtype for name in loop.inputs[2:]))
    arguments = {x.name: Argument(dtypes[n], n) for n, x in enumerate(proto.input)}
    return list(map(trace(body, body.nodes, _weights(body) | arguments, outer), body.output_names))


def trace(
    graph: Graph, nodes: Iterable[Node], given: Mapping[str, Expression], outer: Lookup
) -> Lookup:
    """The expression for each name that these nodes write. `outer` knows all other names."""
    known = {"": _UNKNOWN, **given}

    def lookup(name: str) -> Expression:
        return known[name] if name in known else outer(name)

    for node in nodes:
        results = _results(node, graph, lookup) or [Expression(None) for _ in node.outputs]
        known.update((name, x) for name, x in zip(node.outputs, results, strict=True) if name)
    return lookup


def is_same(a: Expression, b: Expression) -> bool:
    if isinstance(a, Outer) and isinstance(b, Outer):
        return a.origin is b.origin
    return a is b or (
        isinstance(a, Constant) and isinstance(b, Constant) and holds(a.array, b.array)
    )


def holds(value: Value, expected: Array) -> bool:
    """Whether the value is exactly this tensor, type included."""
    return (
        isinstance(value, np.ndarray)
        and (value.dtype, value.shape) == (expected.dtype, expected.shape)
        and value.tobytes() == expected.tobytes()
    )


def attributes_of(node: Node, graph: Graph) -> dict[str, Any]:
    """The attributes that differ from their defaults."""
    defaults = _defaults(node.op_type, graph.opsets[""])
    given = {each.name: helper.get_attribute_value(each) for each in node.payload.attribute}
    return {name: value for name, value in given.items() if value != defaults.get(name)}


@cache
def _defaults(op_type: str, opset: int) -> dict[str, Any]:
    declared = defs.get_schema(op_type, opset).attributes
    return {name: helper.get_attribute_value(each.default_value) for name, each in declared.items()}


def _weights(graph: Graph) -> dict[str, Expression]:
    return {name: Constant(array.dtype, array) for name, array in graph.weights.items()}


def _subgraph(owner: Node, attribute: str, graph: Graph) -> tuple[GraphProto, Graph]:
    proto = next(each.g for each in owner.payload.attribute if each.name == attribute)
    return proto, load_subgraph(proto, owner, graph)


def _results(node: Node, graph: Graph, lookup: Lookup) -> list[Expression] | None:
    if node.domain or not defs.has(node.op_type, graph.opsets[""]):
        return None
    operands = tuple(map(lookup, node.inputs))
    if node.op_type == "If" and len(operands) == 1:
        return _branches(node, graph, operands[0], lookup)
    if len(node.outputs) != 1:
        return None
    if node.op_type == "Identity" and len(operands) == 1:
        return [operands[0]]
    dtype = _result_type(node, graph, operands)
    if node.op_type in ("Cast", "CastLike") and dtype is not None and operands:
        if operands[0].dtype is not None and operands[0].dtype == dtype:
            return [operands[0]]
        if node.op_type == "CastLike" and dtype.isbuiltin == 1 and dtype.kind in "biuf":
            node, operands = _as_cast(node, dtype), operands[:1]
    return [_folded(Applied(dtype, node, graph, operands, _cost(node, operands)))]


def _branches(
    node: Node, graph: Graph, condition: Expression, outer: Lookup
) -> list[Expression] | None:
    def results(attribute: str) -> list[Expression]:
        proto, body = _subgraph(node, attribute, graph)
        lookup = trace(body, body.nodes, _weights(body), outer)
        return [] if proto.input else list(map(lookup, body.output_names))

    if isinstance(condition, Constant) and condition.array.size == 1:
        found = results("then_branch" if condition.array.item() else "else_branch")
    else:
        found = [
            Applied(a.dtype if a.dtype is b.dtype else None, node, graph, (condition, a, b), None)
            for a, b in zip(results("then_branch"), results("else_branch"), strict=False)
        ]
    return found if len(found) == len(node.outputs) else None


def _result_type(node: Node, graph: Graph, operands: tuple[Expression, ...]) -> DType | None:
    if node.op_type == "Cast":
        with suppress(KeyError):
            return helper.tensor_dtype_to_np_dtype(attributes_of(node, graph)["to"])
    schema = defs.get_schema(node.op_type, graph.opsets[""])
    result = schema.outputs[0]
    if len(result.types) == 1:
        return _FIXED_TYPES.get(next(iter(result.types)))
    # Formal and actual inputs differ in number where some are optional or repeated.
    pairs = zip(schema.inputs, operands, strict=False)
    alike = (x.dtype for formal, x in pairs if formal.type_str == result.type_str)
    return next(alike, None) if result.is_homogeneous else None


def _as_cast(node: Node, dtype: DType) -> Node:
    to = helper.np_dtype_to_tensor_dtype(dtype)
    return node_of(helper.make_node("Cast", node.inputs[:1], node.outputs, to=to), node.name)


def _cost(node: Node, operands: tuple[Expression, ...]) -> int | None:
    if node.op_type not in _HOISTABLE or not all(x.is_invariant for x in operands):
        return None
    cost = 1 + sum(x.cost or 0 for x in operands if isinstance(x, Applied))
    return cost if cost <= _MOST_HOISTED_NODES else None


def _is_small(expression: Expression) -> bool:
    return isinstance(expression, Constant) and expression.array.size <= _MOST_FOLDED_ELEMENTS


def _folded(call: Applied) -> Expression:
    is_small = all(map(_is_small, call.operands)) and all(
        math.prod(x.t.dims) <= _MOST_FOLDED_ELEMENTS for x in call.node.payload.attribute
    )
    if call.node.op_type in _FOLDABLE and is_small:
        with suppress(Exception):  # if a run reaches this node, it reports the error
            array = call.evaluate({})
            return Constant(array.dtype, array)
    return call
