"""Make a function of the library return JAX arrays, whatever it is given."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from leantensor.dispatch.front_ends import ForJax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def for_jax(
    function: Callable[Arguments, Result], leading: str, module: str
) -> Callable[Arguments, Result]:
    """`leading` names the argument that decides a call's framework."""
    position = list(inspect.signature(function).parameters).index(leading)
    call: Callable[..., Result] = function

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Result:
        given = list(arguments)
        if position < len(given):
            given[position] = ForJax(given[position])
        elif leading in keywords:
            keywords[leading] = ForJax(keywords[leading])
        return call(*given, **keywords)

    wrapper.__module__ = module  # where pickle looks for it
    return wrapper
