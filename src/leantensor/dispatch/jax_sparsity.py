"""What `sparse=True` leaves in a JAX program. Importing this imports JAX.

It marks the table. `leantensor.jax.grad` finds the mark and takes it out, so a mark that JAX itself
differentiates means a dense gradient.
"""

from functools import cache
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from leantensor.dispatch.sparsity_warning import warn_of_dense_gradient

# True while `leantensor.jax.grad` traces. Sparse lookups then gather their rows, for it to see.
SHOWS_LOOKUPS: Any = jax.make_user_context(False)
MARK = Primitive("leantensor_sparse")


def marked(table: Any) -> Any:
    return MARK.bind(table) if isinstance(table, jax.core.Tracer) else table


def warn_once(message: str) -> None:
    warn_of_dense_gradient(_owner_of(message), message)


@cache
def _owner_of(message: str) -> Any:
    return lambda: message  # a string cannot be referred to weakly


def _differentiate(primals: Any, tangents: Any) -> Any:
    (table,), (tangent,) = primals, tangents
    warn_once(
        f"sparse=True, but the table of shape {table.shape} gets a dense gradient. A sparse one "
        "needs leantensor.jax.grad or value_and_grad in place of JAX's, and a table that is an "
        "argument itself, looked up outside scan, cond and while_loop"
    )
    return table, tangent


MARK.def_impl(lambda table: table)
MARK.def_abstract_eval(lambda table: table)
mlir.register_lowering(MARK, lambda context, table: [table])
batching.defvectorized(MARK)
ad.primitive_jvps[MARK] = _differentiate
ad.primitive_transposes[MARK] = lambda upstream, table: [upstream]
