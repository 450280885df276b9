"""`IndexedSlices` that hold JAX arrays. Importing this imports JAX, and makes them a pytree.

Shapes are fixed under `jit`, so there may be more slots than entries. An unused slot has the number
of rows as its index.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

from leantensor.arrays.dtypes import Array, kind_of
from leantensor.arrays.layout import new_result
from leantensor.arrays.views import address_of
from leantensor.dispatch.jax_front_end import JAX
from leantensor.dispatch.jax_kernels import is_at_least, with_host_form
from leantensor.dispatch.jax_standard import STANDARD
from leantensor.kernels.cpu.groups import Groups, group
from leantensor.kernels.cpu.row_copy import prepare_copy
from leantensor.sparse.base import SparseArray
from leantensor.sparse.slices import IndexedSlices, check_parts
from leantensor.sparse.stored import Shape
from leantensor.sparse.sums import sum_groups

# XLA sorts or gathers fewer rows than these in less time than a call of a kernel takes.
_LEAST_SORTED, _LEAST_TAKEN = 512, 4096


def _not_random(*_: Any) -> NoReturn:
    raise TypeError("these are the indices of an IndexedSlices, not random keys")


# Code that maps over a pytree, as optax does, would scale the indices or add them to a norm, and
# not notice. Keys are the only arrays on which JAX refuses arithmetic, and its errors show the tag.
_SEAL = define_prng_impl(
    key_shape=(1,),
    name="leantensor_indices",
    tag="indices of IndexedSlices: see leantensor.jax.lazy",
    **dict.fromkeys(("seed", "split", "random_bits", "fold_in"), _not_random),
)


def _sealed(indices: Any, rows: int) -> Any:
    if rows >= 2**31:
        raise ValueError(f"dense_shape has {rows} rows; in JAX it must have fewer than 2**31")
    indices = indices.astype(int)  # an unsigned one that is too large turns negative
    slots = jnp.where((indices >= 0) & (indices < rows), indices, rows)
    return jax.random.wrap_key_data(slots.astype(jnp.uint32)[:, None], impl=_SEAL)


def _holding(shape: Shape, leaves: Iterable[Any]) -> IndexedSlices:
    slices = IndexedSlices.__new__(IndexedSlices)
    slices._shape, slices._leaves = shape, tuple(leaves)
    return slices


def leaves_for(values: Any, indices: Any, shape: Shape) -> tuple[Any, Any]:
    values, indices = JAX.adopt(values, "values"), JAX.adopt(indices, "indices")
    if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"indices has dtype {indices.dtype}; it must hold integers")
    check_parts(values.shape, indices.shape, shape)
    return values, _sealed(indices, shape[0])


def slices_of(values: Any, indices: Any, shape: Shape) -> IndexedSlices:
    return _holding(shape, leaves_for(values, indices, shape))


def _leaves(slices: IndexedSlices) -> tuple[Any, ...]:
    if slices._leaves is not None:
        return slices._leaves
    with jax.ensure_compile_time_eval():
        return leaves_for(slices.values, slices.indices, slices.shape)


def _flatten(slices: IndexedSlices) -> tuple[Any, Shape]:
    names = map(jax.tree_util.GetAttrKey, ("values", "indices"))
    return tuple(zip(names, _leaves(slices), strict=True)), slices.shape


jax.tree_util.register_pytree_with_keys(IndexedSlices, _flatten, _holding)


def indices_of(slices: IndexedSlices) -> Any:
    return jax.random.key_data(_leaves(slices)[1])[..., 0].astype(jnp.int32)


def _parts(slices: IndexedSlices) -> tuple[Any, Any]:
    values, indices = jnp.asarray(_leaves(slices)[0]), indices_of(slices)
    check_parts(values.shape, indices.shape, slices.shape)  # `vmap` and `tree.map` can change them
    return values, indices


def on_host(slices: IndexedSlices) -> tuple[Array, Array]:
    """The values and the indices of the slots in use."""
    if any(isinstance(x, jax.core.Tracer) for x in _leaves(slices)):
        raise TypeError(
            "a traced IndexedSlices can be added, subtracted, negated, and multiplied or divided "
            "by a scalar; for anything else call to_dense() first"
        )
    with jax.ensure_compile_time_eval():
        values, indices = map(np.asarray, _parts(slices))
    used = indices < slices.shape[0]
    return values[used], indices[used].astype(np.int64)


@jax.jit
def take_rows(table: Any, indices: Any) -> Any:
    """For the indices of coalesced slices. An unused slot gets 0."""

    def plain(table: Any, indices: Any) -> list[Any]:
        return [table.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)]

    def host(table: Array, indices: Array) -> list[Any]:
        out = new_result((len(indices), *table.shape[1:]), table.dtype)
        count = int(np.count_nonzero(indices < len(table)))
        arrays = map(address_of, (out, table, indices))
        prepare_copy(indices.dtype, table[0].nbytes).launch(*arrays, len(table), count)
        out[count:] = 0
        return [out]

    if is_at_least(indices.shape[0], _LEAST_TAKEN) and is_at_least(table.size, 1):
        return with_host_form(plain, host, table, indices)[0]
    return plain(table, indices)[0]


def to_dense(slices: IndexedSlices) -> Any:
    return _added_to(jnp.zeros(slices.shape, slices.dtype), slices)


def _added_to(dense: Any, slices: IndexedSlices) -> Any:
    values, indices = _parts(slices)
    dtype = jnp.result_type(dense, values)
    places = jnp.broadcast_to(dense, slices.shape).astype(dtype).at[indices]
    return places.add(values.astype(dtype), mode="drop", wrap_negative_indices=False)


def coalesce(slices: IndexedSlices) -> IndexedSlices:
    """Increasing indices, and then unused slots, which hold 0."""
    (values, indices), rows = _parts(slices), slices.shape[0]
    if not values.size or not rows:
        return slices
    sums, used = _coalesced(values, indices, rows)
    return slices_of(sums, used, slices.shape)


@jax.jit(static_argnums=2)
def _coalesced(values: Any, indices: Any, rows: int) -> list[Any]:
    size, is_float = jax.core.min_dim(indices.shape[0], rows), kind_of(values.dtype) == "float"

    def plain(values: Any, indices: Any) -> list[Any]:
        used, slots = jnp.unique(indices, return_inverse=True, size=size, fill_value=rows)
        slots = jnp.where(indices < rows, slots, size)
        wide = STANDARD.widened(values) if is_float else values
        sums = jnp.zeros_like(wide, shape=(size, *wide.shape[1:])).at[slots].add(wide, mode="drop")
        return [sums.astype(values.dtype), used]

    def host(values: Array, indices: Array) -> list[Any]:
        ids, starts, order = group(indices, rows + 1)
        if ids[-1] == rows:
            ids, starts, order = ids[:-1], starts[:-1], order[: starts[-1]]
        sums, used = new_result((size, *values.shape[1:]), values.dtype), np.full(size, rows)
        sum_groups(values, Groups(ids, starts, order), out=sums[: len(ids)])
        sums[len(ids) :], used[: len(ids)] = 0, ids
        return [sums, used]

    if is_float and is_at_least(indices.shape[0], _LEAST_SORTED):
        return with_host_form(plain, host, values, indices)
    return plain(values, indices)


def operate(function: Callable[..., Any], *operands: Any) -> Any:
    """None for what JAX's slices cannot do."""
    if not all(isinstance(x, IndexedSlices) or not isinstance(x, SparseArray) for x in operands):
        return None
    if function is np.negative:
        return _mapped(jnp.negative, operands[0])
    if function not in (np.add, np.subtract, np.multiply, np.divide):
        return None
    x, y = operands
    if function in (np.add, np.subtract):
        if function is np.subtract:
            y = _mapped(jnp.negative, y) if isinstance(y, IndexedSlices) else -y
        return _sum(x, y) if isinstance(y, IndexedSlices) else _sum(y, x)
    if function is np.multiply and isinstance(y, IndexedSlices):
        x, y = y, x
    if isinstance(y, IndexedSlices) or np.ndim(y):
        return None
    return _mapped(lambda values: values * y if function is np.multiply else values / y, x)


def _mapped(function: Callable[[Any], Any], slices: IndexedSlices) -> IndexedSlices:
    values, indices = _leaves(slices)
    return _holding(slices.shape, (function(values), indices))


def _sum(other: Any, slices: IndexedSlices) -> Any:
    shape = np.shape(other)
    if not isinstance(other, IndexedSlices):
        is_within = np.broadcast_shapes(shape, slices.shape) == slices.shape
        return _added_to(other, slices) if is_within else other + to_dense(slices)
    if shape != slices.shape:
        return None
    pairs = zip(_parts(other), _parts(slices), strict=True)
    values, indices = (jnp.concatenate(pair) for pair in pairs)
    return slices_of(values, indices, shape)
