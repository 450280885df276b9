"""Make an optax transformation touch only the rows that a sparse gradient has."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from leantensor.sparse.jax_slices import coalesce, slices_of, take_rows
from leantensor.sparse.slices import IndexedSlices

Transformation = TypeVar("Transformation")
_flatten: Any = jax.tree.flatten  # mypy cannot read the type of its structure

# These keep something for a row and give it back in a later step, which may not have that row.
_DELAYING = {
    "MultiStepsState": "optax.MultiSteps",
    "ApplyEvery": "optax.apply_every",
    "LookaheadState": "optax.lookahead",
}


def lazy(transformation: Transformation) -> Transformation:
    """An optax transformation that updates only the rows in use, as `lazy(optax.adam(1e-3))`.

    For a gradient that is an `IndexedSlices`, `transformation` sees those rows of the gradient, the
    parameter and the state. The other rows keep their state, and the update is an `IndexedSlices`,
    which `optax.apply_updates` takes. Dense gradients pass as they would without `lazy`.

    The state is that of `transformation`. Donate it and the parameters to `jit`, and the tables
    change in place.

    Raises:
        ValueError: From `update`, if a table's state is not kept element by element.
    """
    inner: Any = transformation
    if not all(hasattr(inner, name) for name in ("init", "update", "_replace")):
        raise TypeError(
            f"transformation is a {type(inner).__name__}; it must be an "
            "optax.GradientTransformation, such as optax.adam(1e-3)"
        )

    def update(updates: Any, state: Any, params: Any = None, **others: Any) -> Any:
        given, structure = _flatten(updates, _is_sparse)
        tables = {n: coalesce(x) for n, x in enumerate(given) if _is_sparse(x)}
        if not tables:
            return inner.update(updates, state, params, **others)
        rows: dict[int | None, Any] = {number: table.indices for number, table in tables.items()}
        values = (tables[n].values if n in tables else x for n, x in enumerate(given))
        if params is not None:
            whole = _matching(structure.flatten_up_to(params), tables)
            params = structure.unflatten(_in_use(x, rows.get(n)) for n, x in enumerate(whole))
        states, layout = _flatten(state)
        owners = _owners(inner, state, structure, given)
        found, changed = inner.update(
            structure.unflatten(values),
            layout.unflatten(_in_use(x, rows.get(n)) for x, n in zip(states, owners, strict=True)),
            params, **others,
        )  # fmt: skip
        steps = (
            slices_of(x, rows[n], tables[n].shape) if n in tables else x
            for n, x in enumerate(structure.flatten_up_to(found))
        )
        merged = (
            new if n is None else _with_rows(old, rows[n], new)
            for old, new, n in zip(states, layout.flatten_up_to(changed), owners, strict=True)
        )
        return structure.unflatten(steps), layout.unflatten(merged)

    return inner._replace(update=update)  # type: ignore[no-any-return]


def _is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, IndexedSlices)


def _in_use(array: Any, rows: Any) -> Any:
    return array if rows is None else take_rows(jnp.asarray(array), rows)


def _with_rows(array: Any, rows: Any, new: Any) -> Any:
    places = jnp.asarray(array).at[rows]
    return places.set(new.astype(array.dtype), mode="drop", wrap_negative_indices=False)


def _matching(parameters: list[Any], tables: dict[int, IndexedSlices]) -> list[Any]:
    for number, table in tables.items():
        if (shape := jnp.shape(parameters[number])) != table.shape:
            raise ValueError(
                f"a sparse gradient has dense_shape {table.shape}; it must be its parameter's "
                f"shape, {shape}"
            )
    return parameters


def _owners(inner: Any, state: Any, structure: Any, gradients: list[Any]) -> list[int | None]:
    """For each leaf of the state, the table whose rows it has.

    Table n is given n + 1 more rows, so a leaf of the state for that shows whose it is.
    """
    for node in jax.tree.leaves(state, lambda x: type(x).__name__ in _DELAYING):
        if name := _DELAYING.get(type(node).__name__):
            raise ValueError(
                f"transformation has {name}, which would lose the rows of earlier steps; to "
                "accumulate sparse gradients, add them"
            )

    def grown(number: int, gradient: Any) -> Any:
        shape = jnp.shape(gradient) if not _is_sparse(gradient) else gradient.shape
        shape = (shape[0] + number + 1, *shape[1:]) if _is_sparse(gradient) else shape
        return jax.ShapeDtypeStruct(shape, jnp.result_type(getattr(gradient, "dtype", gradient)))

    probes = [grown(number, gradient) for number, gradient in enumerate(gradients)]
    named, layout = jax.tree.leaves_with_path(state), _flatten(state)[1]
    probed = layout.flatten_up_to(jax.eval_shape(inner.init, structure.unflatten(probes)))
    owners: list[int | None] = []
    for (path, leaf), probe in zip(named, probed, strict=True):
        pair = (jnp.shape(leaf), probe.shape)
        number = None if pair[0] == pair[1] else probe.shape[0] - jnp.shape(leaf)[0] - 1
        if number is not None and not (
            0 <= number < len(probes) and pair == (gradients[number].shape, probes[number].shape)
        ):
            raise ValueError(
                f"state{jax.tree_util.keystr(path)} has shape {pair[0]}; to be updated by rows, "
                "a table's state must have the table's shape"
            )
        owners.append(number)
    return owners
