"""Match the outputs of a Loop's body against expressions, whatever its tensors are called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from onnx import defs, helper

from leantensor.arrays.dtypes import Array
from leantensor.graph.loading import load_subgraph
from leantensor.graph.operators import bind
from leantensor.graph.structure import Graph, Node, Value

# A tensor that all iterations share: the name of an outer one, or a constant of the body.
_Source: TypeAlias = str | Array
_Fingerprint: TypeAlias = tuple[np.dtype[Any], tuple[int, ...], bytes]


@dataclass(frozen=True)
class Match:
    roles: Mapping[str, _Source] = field(default_factory=dict)
    # Outer tensors can be computed or fed, so what they must equal is checked on each run.
    conditions: frozenset[tuple[str, _Fingerprint]] = frozenset()

    def without(self, role: str) -> "Match":
        return replace(self, roles={key: each for key, each in self.roles.items() if key != role})

    def expectations(self) -> list[tuple[str, Array]]:
        return [
            (name, np.frombuffer(raw, dtype).reshape(shape))
            for name, (dtype, shape, raw) in self.conditions
        ]

    def reads(self, name: str) -> bool:
        sources = (*self.roles.values(), *(source for source, _ in self.conditions))
        return any(isinstance(source, str) and source == name for source in sources)

    def resolve(self, values: Mapping[str, Value]) -> dict[str, Value] | None:
        """Each role's value in one run, or None if the body computes something else in it."""
        if not all(_equals(values[name], expected) for name, expected in self.conditions):
            return None
        return {
            role: values[source] if isinstance(source, str) else source
            for role, source in self.roles.items()
        }


class _Scope:
    """A graph with its inputs' names, inside the scope that holds its node."""

    def __init__(self, graph: Graph, arguments: Sequence[str], parent: "_Scope | None") -> None:
        self.graph = graph
        self.arguments = arguments
        self.parent = parent
        self.writers = {name: node for node in graph.nodes for name in node.writes}

    def definer(self, name: str) -> "_Scope | None":
        if name in self.writers or name in self.graph.weights or name in self.arguments:
            return self
        return self.parent.definer(name) if self.parent else None


# What a pattern is tried on: a tensor's name as a scope sees it, or an attribute's value.
Pattern: TypeAlias = Callable[[_Scope, _Source, Match], Match | None]


def match_body(
    loop: Node, graph: Graph, alternatives: Mapping[int, Sequence[Pattern]]
) -> tuple[int, Match] | None:
    """The key of the first list of patterns that describes all of the body's outputs."""
    scope = _enter(loop, "body", graph, None)
    if len(scope.arguments) != len(loop.inputs) or scope.graph.optional_inputs:
        return None
    for key, outputs in alternatives.items():
        if match := _match_all(outputs, scope, scope.graph.output_names, Match()):
            return key, match
    return None


def match_nodes(
    nodes: Sequence[Node], graph: Graph, patterns: Sequence[Pattern], names: Sequence[str],
    roles: Mapping[str, _Source],
) -> Match | None:  # fmt: skip
    """Match tensors that some of `graph`'s nodes compute. To them, all the rest is outer."""
    scope = _Scope(replace(graph, nodes=tuple(nodes), weights={}, path=None), (), None)
    return _match_all(patterns, scope, names, Match(roles))


def attributes_of(node: Node, graph: Graph) -> dict[str, Any]:
    """The attributes that differ from their defaults."""
    defaults = _defaults(node.op_type, graph.opsets[""])
    given = {each.name: helper.get_attribute_value(each) for each in node.proto.attribute}
    return {name: value for name, value in given.items() if value != defaults.get(name)}


def argument(position: int) -> Pattern:
    """One of the body's inputs."""

    def pattern(scope: _Scope, tensor: _Source, match: Match) -> Match | None:
        home = scope.definer(tensor) if isinstance(tensor, str) else None
        found = home and not home.parent and home.arguments[position] == tensor
        return match if found else None

    return pattern


def role(name: str) -> Pattern:
    """Any tensor that all iterations share, the same one wherever the role appears."""

    def pattern(scope: _Scope, tensor: _Source, match: Match) -> Match | None:
        source = _shared_source(scope, tensor)
        if source is None:
            return None
        known = match.roles.get(name)
        if known is None:
            return replace(match, roles={**match.roles, name: source})
        if isinstance(known, str):
            return match if isinstance(source, str) and source == known else None
        return match if _equals(source, _fingerprint(known)) else None

    return pattern


def literal(value: int | list[int] | Array) -> Pattern:
    """Exactly this tensor, type included."""
    expected = _fingerprint(np.array(value))

    def pattern(scope: _Scope, tensor: _Source, match: Match) -> Match | None:
        source = _shared_source(scope, tensor)
        if isinstance(source, str):
            return replace(match, conditions=match.conditions | {(source, expected)})
        return match if _equals(source, expected) else None

    return pattern


def either(*options: Pattern) -> Pattern:
    def pattern(scope: _Scope, tensor: _Source, match: Match) -> Match | None:
        return next(filter(None, (option(scope, tensor, match) for option in options)), None)

    return pattern


def call(op_type: str, *inputs: Pattern, **attributes: int) -> Pattern:
    """An operator's result. Attributes that are not given must have their defaults."""

    def pattern(scope: _Scope, tensor: _Source, match: Match) -> Match | None:
        if not (found := _writer(scope, tensor, op_type)):
            return None
        home, node = found
        given = attributes_of(node, home.graph)
        operands: list[_Source] = list(node.inputs)
        if "axes" in given:  # Later opsets made it the last input.
            operands.append(np.array(given.pop("axes"), np.int64))
        return _match_all(inputs, home, operands, match) if given == attributes else None

    return pattern


def branch(condition: Pattern, then: Pattern, otherwise: Pattern) -> Pattern:
    """The result of an If."""

    def pattern(scope: _Scope, tensor: _Source, match: Match) -> Match | None:
        if not (found := _writer(scope, tensor, "If")):
            return None
        home, node = found
        result = _match_all([condition], home, node.inputs, match)
        for attribute, output in (("then_branch", then), ("else_branch", otherwise)):
            inner = _enter(node, attribute, home.graph, home)
            if result is None or inner.arguments:
                return None
            result = _match_all([output], inner, inner.graph.output_names, result)
        return result

    return pattern


@cache
def _defaults(op_type: str, opset: int) -> dict[str, Any]:
    declared = defs.get_schema(op_type, opset).attributes
    return {name: helper.get_attribute_value(each.default_value) for name, each in declared.items()}


def _enter(owner: Node, attribute: str, graph: Graph, parent: _Scope | None) -> _Scope:
    body = next(each.g for each in owner.proto.attribute if each.name == attribute)
    return _Scope(load_subgraph(body, owner, graph), [value.name for value in body.input], parent)


def _match_all(
    patterns: Sequence[Pattern], scope: _Scope, tensors: Sequence[_Source], match: Match
) -> Match | None:
    if len(patterns) != len(tensors):
        return None
    for pattern, tensor in zip(patterns, tensors, strict=True):
        if not (extended := pattern(scope, tensor, match)):
            return None
        match = extended
    return match


def _writer(scope: _Scope, tensor: _Source, op_type: str) -> tuple[_Scope, Node] | None:
    if isinstance(tensor, str) and (home := scope.definer(tensor)):
        node = home.writers.get(tensor)
        if node and not node.domain and node.op_type == op_type and len(node.outputs) == 1:
            return home, node
    return None


def _shared_source(scope: _Scope, tensor: _Source) -> _Source | None:
    if not isinstance(tensor, str):
        return tensor
    home = scope.definer(tensor)
    if home is None:
        return tensor or None
    if found := _writer(scope, tensor, "Constant"):
        return np.asarray(bind(found[1].proto, home.graph.opsets).run([])[0])
    return home.graph.weights.get(tensor)


def _fingerprint(array: Array) -> _Fingerprint:
    return array.dtype, array.shape, array.tobytes()


def _equals(value: Value, expected: _Fingerprint) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.shape == expected[1]  # before copying the bytes of what may be a table
        and _fingerprint(value) == expected
    )
