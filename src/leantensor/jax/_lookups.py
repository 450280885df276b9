"""Run a traced function, and watch what becomes of some of its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, primitives

from leantensor.dispatch.jax_sparsity import MARK

# Row i of their result depends on row i of their operand, and on nothing else.
_KEEPING_ROWS = (
    primitives.convert_element_type_p,
    primitives.copy_p,
    primitives.name_p,
    primitives.sharding_constraint_p,
)


class Watched(NamedTuple):
    """A watched argument, or a copy of one."""

    number: int
    value: Any


class Lookup(NamedTuple):
    table: int
    indices: Any  # one for each row that was gathered; outside the table if none was
    row_axes: tuple[int, ...]  # the axes of the result that a row has


class Watcher(Protocol):
    def marked(self, table: int) -> None: ...

    def used_otherwise(self, table: int, operation: str) -> None: ...

    def gathered(self, lookup: Lookup, rows: Any) -> Any:
        """What the function goes on with."""

    def within(self, transformation: Callable[..., Any], body: Callable[[], Any]) -> Any:
        """`transformation(body)()`, with whatever `body` had the watcher keep."""


def run(jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any], watcher: Watcher) -> Any:
    """As `eval_jaxpr`. Arguments and results may be `Watched`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _step(equation, list(map(read, equation.invars)), watcher)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Watched) else value


def _step(equation: Any, operands: list[Any], watcher: Watcher) -> Sequence[Any]:
    primitive, options = equation.primitive, equation.params
    tables = [x.number for x in operands if isinstance(x, Watched)]
    if tables and primitive is MARK:
        watcher.marked(tables[0])
        return operands
    if tables and primitive is primitives.jit_p:
        results: list[Any] = run(options["jaxpr"].jaxpr, options["jaxpr"].consts, operands, watcher)
        return results
    if tables and primitive is primitives.remat_p:
        return _checkpointed(options, operands, watcher)
    results = _apply(equation, list(map(plain, operands)))
    if not tables or primitive is primitives.stop_gradient_p:
        return results
    if primitive in _KEEPING_ROWS:
        return [
            Watched(tables[0], x) if jnp.issubdtype(x.dtype, jnp.inexact) else x for x in results
        ]
    if primitive in _LOOKUPS and (lookup := _LOOKUPS[primitive](options, *operands)):
        return [watcher.gathered(lookup, results[0])]
    if any(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in equation.outvars):
        for table in tables:
            watcher.used_otherwise(table, primitive.name)
    return results


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def _checkpointed(options: dict[str, Any], operands: list[Any], watcher: Watcher) -> list[Any]:
    def checkpoint(body: Callable[..., Any]) -> Any:
        return jax.checkpoint(
            body, prevent_cse=bool(options["prevent_cse"]), policy=options["policy"]
        )

    def body() -> list[Any]:
        results = run(options["jaxpr"], (), operands, watcher)
        for result in results:
            if isinstance(result, Watched):
                watcher.used_otherwise(result.number, "checkpoint")
        return list(map(plain, results))

    return list(watcher.within(checkpoint, body))


def _gathered_rows(options: dict[str, Any], table: Any, indices: Any) -> Lookup | None:
    """None unless the gather takes whole rows."""
    axes, shape = options["dimension_numbers"], table.value.shape
    is_by_row = tuple(axes.start_index_map) == (0,) and not axes.operand_batching_dims
    if not is_by_row or tuple(options["slice_sizes"]) != (1, *shape[1:]):
        return None
    if not set(axes.collapsed_slice_dims) <= {0}:
        return None
    rows = plain(indices).reshape(-1).astype(int)
    if options["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        rows = jnp.clip(rows, 0, shape[0] - 1)
    return Lookup(table.number, rows, tuple(axes.offset_dims))


def _sliced_row(options: dict[str, Any], table: Any, start: Any, *_: Any) -> Lookup | None:
    """`table[i]`, for one id."""
    shape = table.value.shape
    if tuple(options["slice_sizes"]) != (1, *shape[1:]):
        return None
    row = jnp.clip(jnp.reshape(start, 1).astype(int), 0, shape[0] - 1)
    return Lookup(table.number, row, tuple(range(len(shape))))


_LOOKUPS: dict[Any, Callable[..., Lookup | None]] = {
    primitives.gather_p: _gathered_rows,
    primitives.dynamic_slice_p: _sliced_row,
}
