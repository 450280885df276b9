"""JAX's front end. Importing this imports JAX."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leantensor.arrays.dtypes import kind_of, native
from leantensor.dispatch.declaration import Declaration
from leantensor.dispatch.front_end import FrontEnd
from leantensor.dispatch.jax_standard import STANDARD


class JaxFrontEnd(FrontEnd):
    standard = STANDARD
    writes = False

    def adopt(self, value: Any, name: str) -> Any:
        if isinstance(value, jax.Array):
            return value
        if isinstance(value, list | tuple) and has_tracer(jax.tree.leaves(value)):
            return jnp.asarray(value)
        array = super().convert(value, name, None)
        if kind_of(array.dtype) == "other":
            raise TypeError(f"{name} has dtype {array.dtype}; it must hold numbers")
        dtype = jax.dtypes.canonicalize_dtype(native(array.dtype))
        narrowed = array.astype(dtype, copy=False)
        if dtype.kind in "iu" and narrowed is not array and (lost := narrowed != array).any():
            raise ValueError(
                f"{name} holds {array[lost][0]}, which JAX's {dtype} cannot; turn on jax_enable_x64"
            )
        with jax.ensure_compile_time_eval():  # so that segment ids can still be counted
            return jnp.asarray(narrowed)

    def convert(self, value: Any, name: str, model: Any) -> Any:
        return self.adopt(value, name)

    def run(self, operation: Declaration, arguments: Sequence[Any]) -> Any:
        if operation.portable is None:
            raise TypeError(
                "sparse is True; in JAX, pass sparse=False or take the gradient with "
                "leantensor.jax.grad"
            )
        if operation.xla is not None:
            return operation.xla(operation, *arguments)
        return compiled(portable_form, operation, arguments)

    def is_writable(self, value: object) -> bool:
        return False


JAX = JaxFrontEnd()


def has_tracer(values: Sequence[Any]) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def portable_form(operation: Any, *arguments: Any) -> Any:
    return operation.portable(STANDARD, *arguments)


def compiled(form: Callable[..., Any], operation: Declaration, arguments: Sequence[Any]) -> Any:
    """`form(operation, *arguments)` under `jit`. Whatever is no array is static."""
    arrays = [x if isinstance(x, jax.Array) else None for x in arguments]
    settings = tuple(
        None if array is not None else tuple(x) if isinstance(x, list) else x
        for x, array in zip(arguments, arrays, strict=True)
    )
    # The text tells 0.0 from -0.0, which are equal.
    return _jitted(form, operation, settings, repr(settings))(arrays)


@lru_cache(maxsize=1024)
def _jitted(form: Any, operation: Declaration, settings: tuple[Any, ...], _: str) -> Any:
    call = partial(_call_with, form, operation, settings)
    call.__name__ = operation.name  # type: ignore[attr-defined]
    return jax.jit(call)


def _call_with(form: Any, operation: Declaration, settings: Any, arrays: list[Any]) -> Any:
    pairs = zip(arrays, settings, strict=True)
    return form(operation, *(setting if array is None else array for array, setting in pairs))


def on_host(value: Any) -> Any:
    """A concrete array as an ndarray, and anything else as it is."""
    return np.asarray(value) if isinstance(value, jax.Array) else value
