"""Errors that are of our type and of torch's at once, so that a handler of either catches them."""

from collections.abc import Callable, Mapping
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")
Kind = type[Exception]

# What torch's C++ raises for nearly every bad input.
RUNTIME: Mapping[Kind, Kind] = dict.fromkeys((TypeError, ValueError, IndexError), RuntimeError)


def also(theirs: Kind, error: Exception) -> Exception:
    """`error`, as one that is a `theirs` too."""
    if isinstance(error, theirs):
        return error
    kinds = getattr(error, "kinds", (type(error),))
    return _make((*kinds, theirs), error.args).with_traceback(error.__traceback__)


def raising_also(
    theirs: Mapping[Kind, Kind], function: Callable[Arguments, Outcome]
) -> Callable[Arguments, Outcome]:
    """`function`, whose errors are also of the types that `theirs` gives for theirs."""

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Outcome:
        try:
            return function(*arguments, **options)
        except (TypeError, ValueError, IndexError) as error:
            ours = getattr(error, "kinds", [type(error)])[0]
            if ours not in theirs:  # a caller's own subclass stays what it is
                raise
            raise also(theirs[ours], error) from error.__cause__

    return call


def _make(kinds: Any, arguments: tuple[Any, ...]) -> Exception:
    return _joined(kinds)(*arguments)


@cache
def _joined(kinds: tuple[Kind, ...]) -> Kind:
    members = {
        "kinds": kinds,
        "__module__": "builtins",  # a traceback names it as it names ours
        "__str__": kinds[0].__str__,  # a KeyError would quote the message
        "__reduce__": lambda self: (_make, (kinds, self.args)),  # to leave a worker process
    }
    bases = tuple(x for x in kinds if not any(y is not x and issubclass(y, x) for y in kinds))
    return type(kinds[0].__name__, bases, members)
