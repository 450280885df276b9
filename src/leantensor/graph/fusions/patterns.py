"""Match expressions against patterns, whatever their tensors are called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.graph.fusions.expressions import (
    Applied,
    Argument,
    Constant,
    Expression,
    attributes_of,
    holds,
    is_same,
)
from leantensor.program.values import Value


@dataclass(frozen=True)
class Match:
    roles: Mapping[str, Expression] = field(default_factory=dict)
    # What is computed or fed is known only in a run, so what it must equal is checked on each.
    conditions: tuple[tuple[Expression, Array], ...] = ()

    def without(self, role: str) -> "Match":
        return replace(self, roles={key: each for key, each in self.roles.items() if key != role})

    def reads(self) -> set[str]:
        """The names that `resolve` looks up."""
        sources = (*self.roles.values(), *(source for source, _ in self.conditions))
        return {name for source in sources for name in source.reads()}

    def resolve(self, values: Mapping[str, Value]) -> dict[str, Value] | None:
        """Each role's value in one run, or None if the body computes something else in it."""
        try:
            if not all(holds(x.evaluate(values), expected) for x, expected in self.conditions):
                return None
            return {role: source.evaluate(values) for role, source in self.roles.items()}
        except Exception:  # the original nodes either never reach it, or report it by name
            return None


Pattern: TypeAlias = Callable[[Expression, Match], Match | None]


def match_all(
    patterns: Sequence[Pattern], expressions: Sequence[Expression], match: Match
) -> Match | None:
    if len(patterns) != len(expressions):
        return None
    for pattern, expression in zip(patterns, expressions, strict=True):
        if not (extended := pattern(expression, match)):
            return None
        match = extended
    return match


def match_any(
    alternatives: Mapping[int, Sequence[Pattern]], expressions: Sequence[Expression] | None
) -> tuple[int, Match] | None:
    """The key of the first list of patterns that describes all of the expressions."""
    for key, patterns in alternatives.items():
        if match := match_all(patterns, expressions or (), Match()):
            return key, match
    return None


def argument(position: int) -> Pattern:
    """One of the body's inputs."""
    return lambda x, match: match if isinstance(x, Argument) and x.position == position else None


def role(name: str) -> Pattern:
    """Any tensor that all iterations share, the same one wherever the role appears."""

    def pattern(x: Expression, match: Match) -> Match | None:
        if name in match.roles:
            return match if is_same(x, match.roles[name]) else None
        return replace(match, roles={**match.roles, name: x}) if x.is_invariant else None

    return pattern


def literal(value: int | list[int]) -> Pattern:
    """Exactly this tensor, type included."""
    expected = np.array(value)

    def pattern(x: Expression, match: Match) -> Match | None:
        if isinstance(x, Constant):
            return match if holds(x.array, expected) else None
        conditions = (*match.conditions, (x, expected))
        return replace(match, conditions=conditions) if x.is_invariant else None

    return pattern


def either(*options: Pattern) -> Pattern:
    return lambda x, match: next(filter(None, (option(x, match) for option in options)), None)


def call(op_type: str, *inputs: Pattern, **attributes: int) -> Pattern:
    """An operator's result. Attributes that are not given must have their defaults."""

    def pattern(x: Expression, match: Match) -> Match | None:
        if not isinstance(x, Applied) or x.node.op_type != op_type:
            return None
        given, operands = attributes_of(x.node, x.graph), list(x.operands)
        if "axes" in given:  # Later opsets made it the last input.
            axes = np.array(given.pop("axes"), np.int64)
            operands.append(Constant(axes.dtype, axes))
        return match_all(inputs, operands, match) if given == attributes else None

    return pattern


def branch(condition: Pattern, then: Pattern, otherwise: Pattern) -> Pattern:
    """The result of an If."""

    def pattern(x: Expression, match: Match) -> Match | None:
        if not isinstance(x, Applied) or x.node.op_type != "If":
            return None
        return match_all((condition, then, otherwise), x.operands, match)

    return pattern
