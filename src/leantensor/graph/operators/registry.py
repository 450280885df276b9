"""The table of our own operators, by domain, name and opset.

An operator is a plain function. Node inputs are its positional arguments and attributes its
keyword arguments, with defaults taken from the ONNX schema. It returns a value, or a tuple for
several outputs. Three keywords are not attributes, and are passed to a function that names them:

- `output_count`: how many outputs the node lists.
- `work`: the float type to compute in. A rounding operator normally gets its float inputs
  converted to that type; one that asks for `work` converts them itself, piece by piece.
- `rounded`: if not None, the type that the result is about to be rounded to. The function may do
  that itself, piece by piece, and never hold all of a large result in `work`.

Nor is `imitating`. An error model passes a runtime's results there, to have the function round as
that runtime may have.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from leantensor.arrays.dtypes import DType
from leantensor.program.error_models import Attributes, ErrorModel

NEWEST_OPSET = 29
"""A schema newer than this may mean something that our functions do not know about."""

Declaration: TypeAlias = ErrorModel | Callable[[Attributes], ErrorModel]
ResultTypes: TypeAlias = Callable[[Sequence[Any], Attributes], Sequence[DType]]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Definition:
    function: Callable[..., Any]
    since: int
    declaration: Declaration
    result_types: ResultTypes | None

    def error_model(self, attributes: Attributes) -> ErrorModel:
        declared = self.declaration
        return declared if isinstance(declared, ErrorModel) else declared(attributes)

    @functools.cached_property
    def keywords(self) -> frozenset[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return frozenset(
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        )


DEFINITIONS: dict[str, list[Definition]] = {}
"""By `qualified_name`."""


def qualified_name(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def operator(
    op_type: str,
    error_model: Declaration,
    *,
    domain: str = "",
    since: int = 1,
    result_types: ResultTypes | None = None,
) -> Callable[[Function], Function]:
    """Register a function as `op_type`, from opset `since` until a later definition.

    `error_model` may be a function of the attributes. For a rounding operator, `result_types`
    gives the outputs' declared types where they are not that of the first input.
    """

    def register(function: Function) -> Function:
        definition = Definition(function, since, error_model, result_types)
        DEFINITIONS.setdefault(qualified_name(domain, op_type), []).append(definition)
        return function

    return register


def find_definition(op_type: str, version: int, domain: str = "") -> Definition | None:
    """The newest definition that version `version` of an operator's schema allows."""
    if version > NEWEST_OPSET:
        return None
    known = DEFINITIONS.get(qualified_name(domain, op_type), ())
    return max((x for x in known if x.since <= version), key=lambda x: x.since, default=None)
