"""The table of our own operators, by name and opset.

An operator is a plain function. Node inputs are its positional arguments and attributes its
keyword arguments, with defaults taken from the ONNX schema. It returns a value, or a tuple for
several outputs. Two keywords are not attributes, and are passed to a function that names them:

- `output_count`: how many outputs the node lists.
- `work`: the float type to compute in. A rounding operator normally gets its float inputs
  converted to that type; one that asks for `work` converts them itself, piece by piece.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from leantensor.arrays.dtypes import DType
from leantensor.graph.operators.base import Arithmetic

NEWEST_OPSET = 29
"""A schema newer than this may mean something that our functions do not know about."""

Attributes: TypeAlias = Mapping[str, Any]
ResultTypes: TypeAlias = Callable[[Sequence[Any], Attributes], Sequence[DType]]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    since: int
    arithmetic: Arithmetic | Callable[[Attributes], Arithmetic]
    result_types: ResultTypes | None
    settings: tuple[int, ...]

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return frozenset(
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        )


DEFINITIONS: dict[str, list[Definition]] = {}


def operator(
    op_type: str,
    arithmetic: Arithmetic | Callable[[Attributes], Arithmetic],
    *,
    since: int = 1,
    result_types: ResultTypes | None = None,
    settings: tuple[int, ...] = (),
) -> Callable[[Function], Function]:
    """Register a function as `op_type`, from opset `since` until a later definition.

    The last two options concern rounding operators. `result_types` gives the outputs' declared
    types where they are not that of the first input. `settings` lists the float inputs in which
    the result is not continuous, and which therefore are never perturbed.
    """

    def register(function: Function) -> Function:
        definition = Definition(function, since, arithmetic, result_types, settings)
        DEFINITIONS.setdefault(op_type, []).append(definition)
        return function

    return register


def find_definition(op_type: str, version: int) -> Definition | None:
    """The newest definition that version `version` of an operator's schema allows."""
    if version > NEWEST_OPSET:
        return None
    allowed = (known for known in DEFINITIONS.get(op_type, ()) if known.since <= version)
    return max(allowed, key=lambda known: known.since, default=None)
