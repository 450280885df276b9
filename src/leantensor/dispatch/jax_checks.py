"""Checks for `checkify` that cost nothing without it. Importing this imports JAX.

`checkify.debug_check` has an effect, which takes the caller's whole program off the fast path of
`jit`: hundreds of microseconds a call.
"""

from typing import Any

from jax._src.checkify import error_checks  # there is no public way to give a primitive a rule
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.lax import stop_gradient


def reported(bad: Any, values: Any, message: str) -> Any:
    """`bad` again. Under `checkify` the first bad one of `values` fails, and fills in `message`."""
    return _PRIMITIVE.bind(bad, stop_gradient(values), message=message) if bad.size else bad


def _check(error: Any, enabled: Any, bad: Any, values: Any, *, message: str) -> Any:
    def check() -> None:
        checkify.check_error(error)
        checkify.debug_check(~bad.any(), message, values.reshape(-1)[bad.argmax()])

    return checkify.checkify(check, enabled)()[0], bad


def _batch(operands: Any, axes: Any, *, message: str) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return _PRIMITIVE.bind(*(batching.bdim_at_front(*x, size) for x in pairs), message=message), 0


_PRIMITIVE = Primitive("leantensor_check")
_PRIMITIVE.def_impl(lambda bad, values, message: bad)
_PRIMITIVE.def_abstract_eval(lambda bad, values, message: bad)
mlir.register_lowering(_PRIMITIVE, lambda context, bad, values, message: [bad])
batching.primitive_batchers[_PRIMITIVE] = _batch
error_checks[_PRIMITIVE] = _check
