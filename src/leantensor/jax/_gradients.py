"""Gradients in which a table has only the rows that were looked up.

The function is traced, and then run twice. A survey of shapes finds the tables whose only use is to
have rows gathered. In the real run a zero is added to each such gather's result, and the gradient
of that zero is the gradient of the rows.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from leantensor.dispatch.jax_sparsity import SHOWS_LOOKUPS, warn_once
from leantensor.jax._lookups import Lookup, Watched, plain, run
from leantensor.sparse.jax_slices import slices_of
from leantensor.sparse.slices import IndexedSlices

Function = Callable[..., Any]


def grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, *, sparse: Any = False
) -> Function:
    """As `jax.grad`, with `IndexedSlices` for sparse tables; see `value_and_grad`."""
    both = value_and_grad(fun, argnums, has_aux, sparse=sparse)

    @functools.wraps(fun)
    def gradient(*arguments: Any, **keywords: Any) -> Any:
        value, gradients = both(*arguments, **keywords)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False, *, sparse: Any = False
) -> Function:
    """As `jax.value_and_grad`, but a sparse table's gradient is an `IndexedSlices`.

    A table is sparse if `fun` looks it up with `sparse=True`. If `fun` also uses it in any way but
    to take whole rows, its gradient is dense, and a warning names that use. `fun` is traced as
    under `jit`, so it cannot branch in Python on the arguments that are differentiated.

    Args:
        fun, argnums, has_aux: As in JAX.
        sparse: More sparse tables, for lookups such as `table[ids]`: a tree of bools like the
            gradient or a prefix of it, or a function that makes one from the parameters.
    """
    is_one = not isinstance(argnums, Sequence)
    places = [operator.index(x) for x in ([argnums] if is_one else argnums)]  # type: ignore[arg-type,union-attr]

    @functools.wraps(fun)
    def both(*arguments: Any, **keywords: Any) -> Any:
        if not all(-len(arguments) <= place < len(arguments) for place in places):
            raise TypeError(
                f"argnums is {argnums}, but there are {len(arguments)} positional arguments"
            )
        parameters = arguments[places[0]] if is_one else tuple(arguments[x] for x in places)

        def of_parameters(parameters: Any) -> Any:
            given = list(arguments)
            for place, argument in zip(places, [parameters] if is_one else parameters, strict=True):
                given[place] = argument
            return fun(*given, **keywords)

        return _differentiate(of_parameters, parameters, has_aux, _chosen(sparse, parameters))

    return both


def _chosen(sparse: Any, parameters: Any) -> set[int]:
    flags = sparse(parameters) if callable(sparse) else sparse
    try:
        leaves = jax.tree.leaves(jax.tree.broadcast(flags, parameters))
    except ValueError as error:
        raise ValueError(
            f"sparse is {flags}; it must be a prefix of the parameters' tree"
        ) from error
    if not all(isinstance(x, bool) for x in leaves):
        raise TypeError(f"sparse is {flags}; it must hold bools")
    return {number for number, flag in enumerate(leaves) if flag}


class _UseSurvey:
    def __init__(self, asked: set[int]) -> None:
        self.asked, self.other_uses = asked, dict[int, str]()
        self.results: dict[int, list[Any]] = defaultdict(list)  # the types of each table's lookups

    def marked(self, table: int) -> None:
        self.asked.add(table)

    def used_otherwise(self, table: int, operation: str) -> None:
        self.other_uses.setdefault(table, operation)

    def gathered(self, lookup: Lookup, rows: Any) -> Any:
        self.results[lookup.table].append(jax.typeof(rows))
        return rows

    def within(self, transformation: Function, body: Callable[[], Any]) -> Any:
        return body()


class _Perturbation:
    def __init__(self, zeros: dict[int, list[Any]]) -> None:
        self._zeros = zeros
        self.indices: dict[int, list[Any]] = {table: [] for table in zeros}
        self.row_axes: dict[int, list[tuple[int, ...]]] = {table: [] for table in zeros}

    def marked(self, table: int) -> None:
        """The survey has seen it."""

    def used_otherwise(self, table: int, operation: str) -> None:
        """The survey has seen it."""

    def gathered(self, lookup: Lookup, rows: Any) -> Any:
        if lookup.table not in self._zeros:
            return rows
        zero = self._zeros[lookup.table][len(self.indices[lookup.table])]
        self.indices[lookup.table].append(lookup.indices)
        self.row_axes[lookup.table].append(lookup.row_axes)
        return rows + zero

    def within(self, transformation: Function, body: Callable[[], Any]) -> Any:
        results, self.indices = transformation(lambda: (body(), self.indices))()
        return results


def _differentiate(function: Function, parameters: Any, has_aux: bool, asked: set[int]) -> Any:
    named, structure = jax.tree.flatten_with_path(parameters)
    leaves = [leaf for _, leaf in named]
    with SHOWS_LOOKUPS(True):
        program, shapes = jax.make_jaxpr(function, return_shape=True)(parameters)

    def evaluate(leaves: Sequence[Any], watcher: Any) -> Any:
        tables = [Watched(number, leaf) for number, leaf in enumerate(leaves)]
        results = run(program.jaxpr, program.consts, tables, watcher)
        return jax.tree.unflatten(jax.tree.structure(shapes), map(plain, results))

    survey = _UseSurvey(asked)
    jax.eval_shape(lambda leaves: evaluate(leaves, survey), leaves)
    for table in sorted(survey.asked & survey.other_uses.keys()):
        name = jax.tree_util.keystr(named[table][0]) or "the table"
        warn_once(
            f"{name}, of shape {jnp.shape(leaves[table])}, was to have a sparse gradient, but "
            f"`{survey.other_uses[table]}` uses more than whole rows of it. Its gradient is dense, "
            "so a lazy optimiser updates every row"
        )
    zeros = {
        table: [jnp.zeros_like(kind) for kind in survey.results[table]]
        for table in survey.asked - survey.other_uses.keys()
        if jnp.ndim(leaves[table]) and jnp.issubdtype(jnp.result_type(leaves[table]), jnp.inexact)
    }
    row_axes: dict[int, list[tuple[int, ...]]] = {}

    def perturbed(dense: dict[int, Any], zeros: dict[int, list[Any]]) -> Any:
        watcher = _Perturbation(zeros)
        result = evaluate([dense.get(n, leaf) for n, leaf in enumerate(leaves)], watcher)
        row_axes.update(watcher.row_axes)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"has_aux is True, so fun must return a pair; it returns {shapes}")
        value, aux = result if has_aux else (result, None)
        return value, (aux, watcher.indices)

    dense = {number: leaf for number, leaf in enumerate(leaves) if number not in zeros}
    both = jax.value_and_grad(perturbed, (0, 1), has_aux=True)
    (value, (aux, indices)), (gradients, pieces) = both(dense, zeros)
    for table, own in pieces.items():
        gradients[table] = _joined(leaves[table], own, indices[table], row_axes[table])
    found = jax.tree.unflatten(structure, [gradients[n] for n in range(len(leaves))])
    return (value, aux) if has_aux else value, found


def _joined(
    table: Any, pieces: list[Any], indices: list[Any], row_axes: list[tuple[int, ...]]
) -> IndexedSlices:
    dtype, row = jnp.result_type(table), table.shape[1:]
    values = [
        jnp.moveaxis(piece, axes, range(-len(axes), 0)).reshape(own.size, *row).astype(dtype)
        for piece, own, axes in zip(pieces, indices, row_axes, strict=True)
    ]
    values, indices = values or [jnp.zeros((0, *row), dtype)], indices or [jnp.zeros(0, int)]
    return slices_of(jnp.concatenate(values), jnp.concatenate(indices), table.shape)
