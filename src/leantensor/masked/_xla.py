"""Masked operations on JAX arrays. Importing this imports JAX."""

from typing import Any

import jax.numpy as jnp

from leantensor.dispatch.declaration import Declaration
from leantensor.dispatch.jax_checks import reported
from leantensor.dispatch.jax_front_end import compiled, has_tracer, on_host, portable_form
from leantensor.dispatch.jax_kernels import is_at_least, kernel_form
from leantensor.masked._additive import ADVICE, HIDING, refuse_additive

# From so many elements on, a kernel repays the call. XLA fuses the others with their neighbours.
_LEAST_ELEMENTS = {
    "reduce": 2**20,
    **dict.fromkeys(["moments", "softmax", "log_softmax", "logsumexp"], 2**19),
    **dict.fromkeys(["batch_norm", "group_norm"], 2**19),
}


def run(operation: Declaration, *arguments: Any) -> Any:
    mask = arguments[operation.argument_names.index("mask")]
    if _is_float(mask) and not has_tracer([mask]):
        refuse_additive(on_host(mask))
    return compiled(_choose, operation, arguments)


def _is_float(mask: Any) -> bool:
    return mask is not None and bool(jnp.issubdtype(mask.dtype, jnp.floating))


def _choose(operation: Declaration, *given: Any) -> Any:
    arguments, place = list(given), operation.argument_names.index("mask")
    if _is_float(mask := given[place]):
        is_additive = reported(
            ~((mask > HIDING) & (mask < jnp.inf)), mask, f"mask holds {{}}, {ADVICE}"
        )
        arguments[place] = (mask != 0) | is_additive  # used, or JAX might drop the check
    least = _LEAST_ELEMENTS.get(operation.name.removeprefix("masked_"))
    pays = least is not None and is_at_least(given[0].size, least)
    return (kernel_form if pays else portable_form)(operation, *arguments)
