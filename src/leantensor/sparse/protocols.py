"""Route Python's operators and NumPy's functions to the table of operations."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

_ROWS: dict[Callable[..., Any], tuple[Callable[..., Any], inspect.Signature]] = {}


def route(numpy_function: Callable[..., Any], ours: Callable[..., Any]) -> None:
    _ROWS[numpy_function] = ours, inspect.signature(ours)


def refuse(what: str) -> NoReturn:
    raise TypeError(f"{what} is not supported on sparse arrays; call to_dense() first")


def apply_numpy_function(
    function: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any]
) -> Any:
    if function not in _ROWS:
        refuse(f"np.{function.__name__}")
    ours, signature = _ROWS[function]
    (out,) = options.pop("out", (None,)) if isinstance(function, np.ufunc) else (None,)
    if unknown := options.keys() - signature.parameters.keys():
        refuse(f"np.{function.__name__} with {min(unknown)}=")
    if out is None:
        return ours(*operands, **options)
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out is a {type(out).__name__}, which is immutable; it must be an ndarray")
    if (
        function in (np.add, np.subtract)
        and operands[0] is out
        and out.shape == operands[1].shape != ()
    ):
        stored = operands[1]._stored  # `dense -= sparse` touches only the entries
        places = tuple(stored.coordinates())
        touched = out[places]
        out[places] = function(touched, stored.values, out=touched)
        return out
    result = ours(*operands)
    np.copyto(out, result.to_dense() if hasattr(result, "to_dense") else result)
    return out
