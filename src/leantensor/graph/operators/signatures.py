"""Reads a function's signature as the schema of an operator that ONNX does not define.

Keyword-only parameters are the attributes, and those without a default are required. What we
do not implement is refused: an attribute or input that is not listed, a value outside an
attribute's `Literal` type, and an input whose type is `None`.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal

from leantensor.program.error_models import Attributes
from leantensor.program.operator import UnsupportedOperatorError

_NOT_ATTRIBUTES = ("work", "rounded", "output_count", "imitating")


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def complete_attributes(
    op_type: str, function: Callable[..., Any], given: Attributes
) -> dict[str, Any]:
    """The attributes that a node gives, and the defaults of the others."""
    declared = {
        each.name: each
        for each in _parameters(function)
        if each.kind is each.KEYWORD_ONLY and each.name not in _NOT_ATTRIBUTES
    }
    if unknown := given.keys() - declared.keys():
        raise UnsupportedOperatorError(
            f"{op_type} with the attribute {min(unknown)!r} is not supported"
        )
    attributes = {name: given.get(name, each.default) for name, each in declared.items()}
    for name, value in attributes.items():
        annotation = declared[name].annotation
        if value is inspect.Parameter.empty:
            raise UnsupportedOperatorError(f"{op_type} lacks its attribute {name!r}")
        if typing.get_origin(annotation) is Literal and value not in typing.get_args(annotation):
            raise UnsupportedOperatorError(f"{op_type} with {name}={value!r} is not supported")
    return attributes


def check_inputs(op_type: str, function: Callable[..., Any], names: Sequence[str]) -> None:
    """`names` are a node's inputs, with "" for one that is left out."""
    parameters = _parameters(function)
    positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(names) > len(positional) and all(x.kind is not x.VAR_POSITIONAL for x in parameters):
        raise UnsupportedOperatorError(
            f"{op_type} with more than {len(positional)} inputs is not supported"
        )
    for each, name in zip(positional, names, strict=False):
        if name and each.annotation is None:
            raise UnsupportedOperatorError(
                f"{op_type} with the input {each.name!r} is not supported"
            )
