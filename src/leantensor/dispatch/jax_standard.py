"""The standard operations on JAX arrays. Importing this imports JAX."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from leantensor.dispatch.standard import Standard


class JaxStandard(Standard):
    """Unless JAX's 64-bit mode is on, "int64" and "float64" mean their 32-bit forms."""

    def constant(self, x: Any) -> Any:
        return jax.lax.stop_gradient(x)

    def cast(self, x: Any, dtype: str) -> Any:
        wanted = jax.dtypes.canonicalize_dtype(dtype)
        if dtype == "int64" and wanted == jnp.int32 and x.dtype == jnp.uint32:
            return x
        return x.astype(wanted)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return jnp.concatenate(list(parts))

    def count(self, flags: Any, shape: Sequence[Any], axes: Sequence[int]) -> Any:
        repeats = math.prod(shape[axis] for axis in axes if flags.shape[axis] == 1)
        counts = self.cast(self.sum(flags, axes), "float64") * (repeats * 1.0)
        return jnp.broadcast_to(counts, [1 if n in axes else size for n, size in enumerate(shape)])

    def squeeze(self, x: Any, axes: Sequence[int]) -> Any:
        return x.squeeze(tuple(axes))

    def at_least(self, x: Any, lowest: int) -> Any:
        return jnp.where(x < lowest, self.full((), lowest, x), x)  # `maximum` halves a tie's slope

    def take(self, table: Any, ids: Any, sparse: bool = False, frozen: int = -1) -> Any:
        if frozen >= 0:
            return super().take(table, ids, sparse, frozen)
        return table.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def scatter(self, kind: str, values: Any, ids: Any, count: Any, start: float) -> Any:
        places = self.full((count, *values.shape[1:]), start, values).at[ids]
        return getattr(places, "add" if kind == "sum" else kind)(
            values, wrap_negative_indices=False
        )

    def integer_limits(self, x: Any) -> tuple[int, int]:
        return jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max


STANDARD = JaxStandard(jnp)
