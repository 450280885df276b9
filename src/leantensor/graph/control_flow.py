"""The operators that hold graphs: If, Loop, Scan and SequenceMap."""

import abc
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from onnx import helper

from leantensor.arrays.dtypes import Array
from leantensor.graph.iterations import ITERATION_LIMIT
from leantensor.graph.recorder import SCOPE, entering
from leantensor.graph.structure import Graph
from leantensor.program.error_models import Arithmetic, ErrorModel
from leantensor.program.nodes import Node
from leantensor.program.operator import Composite, Operator, UnsupportedOperatorError
from leantensor.program.values import TensorSpec, Value

# Runs the body in the named attribute on the values of its inputs.
_RunBody: TypeAlias = Callable[[str, Sequence[Value]], list[Value]]

_LOOSEST_FIRST = (Arithmetic.ROUNDS, Arithmetic.QUANTIZES, Arithmetic.DISCRETE)


class Body(Protocol):
    """A planned subgraph."""

    graph: Graph
    operators: tuple[Operator, ...]

    def evaluate(self, feeds: Mapping[str, Value], exact: bool) -> list[Value]: ...


class _ControlFlow(Composite):
    body_names: tuple[str, ...] = ("body",)
    iterates = True

    def __init__(self, node: Node, bodies: Mapping[str, Body]) -> None:
        inner = [operator for body in bodies.values() for operator in body.operators]
        kinds = {operator.arithmetic for operator in inner}
        loosest = next((kind for kind in _LOOSEST_FIRST if kind in kinds), Arithmetic.MOVES)
        is_random = any(operator.random for operator in inner)
        super().__init__(node.op_type, ErrorModel(loosest, random=lambda _: is_random))
        borrowed = (operator.source for operator in inner if operator.source != "leantensor")
        self.source = next(borrowed, "leantensor")

        self._node = node
        self._bodies = bodies
        self._attributes: dict[str, Any] = {
            attribute.name: helper.get_attribute_value(attribute)
            for attribute in node.payload.attribute
        }

    @abc.abstractmethod
    def _drive(self, inputs: Sequence[Value], call: _RunBody) -> list[Value]: ...

    def _execute(self, operands: Sequence[Value], exact: bool) -> list[Value]:
        input_count = len(self._node.inputs)
        captured = dict(zip(self._node.captured, operands[input_count:], strict=True))
        scope, iterations = SCOPE.get(), itertools.count()

        def call(body_name: str, arguments: Sequence[Value]) -> list[Value]:
            body = self._bodies[body_name]
            if len(arguments) != len(body.graph.inputs):
                raise ValueError(
                    f"its {body_name} takes {len(body.graph.inputs)} inputs, not {len(arguments)}"
                )
            feeds = {name: captured[name] for name in captured if name not in body.graph.weights}
            feeds.update(zip((spec.name for spec in body.graph.inputs), arguments, strict=True))
            if scope is None:
                return body.evaluate(feeds, exact)

            # Named after the node's first output: nodes often have no names, and tensors must.
            inner = scope.inner(f"{self._node.writes[0]}/{body_name}")
            iteration = next(iterations)
            if iteration == 0:
                inner.record(body.graph.weights.items(), "weight")
            if self.iterates:
                inner = inner.inner(str(iteration))
            inner.record((spec.name, feeds[spec.name]) for spec in body.graph.inputs)
            with entering(inner):
                return body.evaluate(feeds, exact)

        return self._drive(operands[:input_count], call)[: len(self._node.outputs)]


class _If(_ControlFlow):
    body_names = ("then_branch", "else_branch")
    iterates = False

    def _drive(self, inputs: Sequence[Value], call: _RunBody) -> list[Value]:
        return call("then_branch" if inputs[0].item() else "else_branch", [])


class _LoopNode(_ControlFlow):
    def _drive(self, inputs: Sequence[Value], call: _RunBody) -> list[Value]:
        trip_count, condition, *state = inputs
        limit = float("inf") if trip_count is None else trip_count.item()
        condition = np.array(True) if condition is None else condition
        scanned = self._bodies["body"].graph.outputs[1 + len(state) :]
        columns: list[list[Array]] = [[] for _ in scanned]

        iteration, allowed = 0, ITERATION_LIMIT.get()
        while iteration < limit and condition.item():
            if allowed:
                is_bound_to_go_on = iteration > 1 and not self._may_stop_early
                allowed.spend(self._node.name, limit - iteration - 1 if is_bound_to_go_on else 0)
            condition, *results = call("body", [np.array(iteration, np.int64), condition, *state])
            state, slices = results[: len(state)], results[len(state) :]
            for column, value in zip(columns, slices, strict=True):
                column.append(value)
            iteration += 1
        return [*state, *map(_stack, columns, scanned)]

    @functools.cached_property
    def _may_stop_early(self) -> bool:
        """Whether the condition depends on the iteration, on the state or on chance."""
        body = self._bodies["body"].graph
        condition = body.output_names[0]
        used = {condition}.union(*(node.reads for node in body.upstream([condition])))
        changing = (spec.name for spec in (body.inputs[0], *body.inputs[2:]))
        return self.random or not used.isdisjoint(changing)


class _Scan(_ControlFlow):
    def _drive(self, inputs: Sequence[Value], call: _RunBody) -> list[Value]:
        state_count = len(inputs) - self._attributes["num_scan_inputs"]
        state, sources = list(inputs[:state_count]), inputs[state_count:]
        scanned = self._bodies["body"].graph.outputs[state_count:]
        columns: list[list[Array]] = [[] for _ in scanned]

        sources = [
            np.moveaxis(source, axis, 0)[::step]
            for source, (axis, step) in zip(
                sources, self._walks("input", len(sources)), strict=True
            )
        ]
        if len({len(source) for source in sources}) != 1:
            raise ValueError("its scan inputs differ in length")
        for position in range(len(sources[0])):
            results = call("body", [*state, *(source[position, ...] for source in sources)])
            state = results[:state_count]
            for column, value in zip(columns, results[state_count:], strict=True):
                column.append(value)

        walks = self._walks("output", len(scanned))
        return state + [
            np.moveaxis(_stack(column[::step], spec), 0, axis)
            for column, spec, (axis, step) in zip(columns, scanned, walks, strict=True)
        ]

    def _walks(self, side: str, count: int) -> list[tuple[int, int]]:
        """The axis and the step, 1 or -1, of each scan input or output."""
        axes = self._attributes.get(f"scan_{side}_axes", [0] * count)
        directions = self._attributes.get(f"scan_{side}_directions", [0] * count)
        return [(axis, -1 if back else 1) for axis, back in zip(axes, directions, strict=True)]


class _BatchedScan(_Scan):
    """Scan at opset 8: axis 0 of everything is a batch, whose rows have lengths of their own."""

    def _drive(self, inputs: Sequence[Value], call: _RunBody) -> list[Value]:
        lengths, *operands = inputs
        state_count = len(operands) - self._attributes["num_scan_inputs"]
        states, sources = operands[:state_count], operands[state_count:]
        batch, longest = sources[0].shape[:2]
        rows = []
        for row in range(batch):
            length = longest if lengths is None else int(lengths[row])
            if not 1 <= length <= longest:
                raise ValueError(f"its sequence_lens hold {length}, outside 1 to {longest}")
            of_row = [*(x[row, ...] for x in states), *(x[row, :length] for x in sources)]
            results = super()._drive(of_row, call)
            padded = (
                np.concatenate([x, np.zeros((longest - length, *x.shape[1:]), x.dtype)])
                for x in results[state_count:]
            )
            rows.append([*results[:state_count], *padded])
        specs = self._bodies["body"].graph.outputs
        return [_stack([row[place] for row in rows], spec) for place, spec in enumerate(specs)]

    def _walks(self, side: str, count: int) -> list[tuple[int, int]]:
        directions = self._attributes.get("directions") if side == "input" else None
        return [(0, -1 if back else 1) for back in directions or [0] * count]


class _SequenceMap(_ControlFlow):
    def _drive(self, inputs: Sequence[Value], call: _RunBody) -> list[Value]:
        columns = [each if isinstance(each, list) else [each] * len(inputs[0]) for each in inputs]
        rows = [call("body", arguments) for arguments in zip(*columns, strict=True)]
        return [[row[position] for row in rows] for position in range(len(self._node.outputs))]


_OPERATORS: dict[str, type[_ControlFlow]] = {
    "If": _If,
    "Loop": _LoopNode,
    "Scan": _Scan,
    "SequenceMap": _SequenceMap,
}


def bind_control_flow(
    node: Node, bodies: Mapping[str, Body], opsets: Mapping[str, int]
) -> Operator:
    if node.domain or node.op_type not in _OPERATORS:
        raise UnsupportedOperatorError(f"{node.op_type} is not a known control-flow operator")
    is_batched = node.op_type == "Scan" and opsets[""] < 9
    operator = _BatchedScan if is_batched else _OPERATORS[node.op_type]
    for name in operator.body_names:
        if name not in bodies:
            raise UnsupportedOperatorError(f"{node.op_type} lacks its attribute {name!r}")
    return operator(node, bodies)


def _stack(slices: Sequence[Array], spec: TensorSpec) -> Array:
    if slices:
        return np.stack(slices)
    # With no iteration, only the declaration tells what a slice would have been.
    shape = [dim if isinstance(dim, int) else 0 for dim in spec.shape or ()]
    return np.empty((0, *shape), np.float32 if spec.dtype is None else spec.dtype)
