"""Checks for `checkify` that cost nothing without it. Importing this imports JAX.

`checkify.debug_check` has an effect, which takes the caller's whole program off the fast path of
`jit`: hundreds of microseconds a call.
"""

from typing import Any

from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.lax import stop_gradient

from leantensor.dispatch.jax_internals import checkify_rules


def reported(bad: Any, values: Any, message: str) -> Any:
    """`bad` again. Under `checkify` the first bad one of `values` fails, and fills in `message`."""
    if not bad.size:
        return bad
    if checkify_rules is None:
        _debug_check(bad, stop_gradient(values), message)
        return bad
    return _PRIMITIVE.bind(bad, stop_gradient(values), message=message)


def _debug_check(bad: Any, values: Any, message: str) -> None:
    checkify.debug_check(~bad.any(), message, values.reshape(-1)[bad.argmax()])


def _check(error: Any, enabled: Any, bad: Any, values: Any, *, message: str) -> Any:
    def check() -> None:
        checkify.check_error(error)
        _debug_check(bad, values, message)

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
if checkify_rules is not None:
    checkify_rules[_PRIMITIVE] = _check
