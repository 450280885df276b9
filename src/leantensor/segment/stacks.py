"""Look up many tables at once: those of one width are stacked, and their ids moved to match."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.dispatch.declaration import Result
from leantensor.dispatch.front_ends import Operation
from leantensor.dispatch.standard import Standard
from leantensor.kernels.cpu.bags import stack_bags
from leantensor.segment.portable import segments_from_offsets
from leantensor.segment.request import as_ids, check_offsets


def check_ids_by_table(
    ids: Array, offsets: Array, batch: int, tables: Sequence[int], sizes: Sequence[int],
    names: Sequence[str] | None = None,
) -> None:  # fmt: skip
    """`ids` has the shape in which it was given."""
    check_offsets(offsets, ids.size)
    for table, size in zip(tables, sizes, strict=True):
        start, stop = offsets[table * batch], offsets[(table + 1) * batch]
        own = ids.reshape(-1)[start:stop]
        if (bad := (own < 0) | (own >= size)).any():
            place = np.unravel_index(start + bad.argmax(), ids.shape)
            raise IndexError(
                f"input[{', '.join(map(str, place))}] is {ids[place]}; it must be in [0, {size}), "
                f"the rows of table {names[table] if names else table}"
            )


def described(tables: list[int], sizes: list[int], firsts: list[int] | None) -> Array:
    """As the kernel takes them."""
    return np.array([tables, sizes, firsts or _one_below_another(sizes)], INT64)


def _on_host(
    ids: Array, offsets: Array, batch: int,
    tables: list[int], sizes: list[int], weighted: bool, firsts: list[int] | None = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    stack = described(tables, sizes, firsts)
    if (stacked := stack_bags(as_ids(ids), as_ids(offsets), batch, stack, weighted)) is None:
        check_ids_by_table(ids, offsets, batch, tables, sizes)
        raise RuntimeError("the indices changed while they were being read")
    return stacked


def _one_below_another(sizes: list[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes[:-1])]


def _portable(
    xp: Standard, ids: Any, offsets: Any, batch: Any,
    tables: list[int], sizes: list[int], weighted: bool, firsts: list[int] | None = None,
) -> tuple[Any, Any, Any]:  # fmt: skip
    """A bad id becomes a row past the stack's last, and bad offsets give bad offsets."""
    ids, offsets = xp.cast(ids, "int64").reshape(-1), xp.cast(offsets, "int64")
    count, zero, spare = ids.shape[0], xp.full((1,), 0, ids), sum(sizes)
    bags = (xp.arange(batch, ids)[:, None] + xp.integers(tables, ids) * batch).reshape(-1)
    sources = xp.take(offsets, bags)
    lengths = xp.at_least(xp.take(offsets, bags + 1) - sources, 0)
    starts = xp.concatenate([zero, xp.cumsum(lengths)])
    bag = segments_from_offsets(xp, xp.where(starts > count, count, starts), count)
    shifts = xp.concatenate([sources - starts[:-1], zero])
    positions = xp.arange(count, ids) + xp.take(shifts, bag)
    is_inside = (positions >= 0) & (positions < count)
    positions = xp.where(is_inside, positions, 0)
    rows, place = xp.take(ids, positions), bag % len(tables)
    is_good = is_inside & (rows >= 0) & (rows < xp.take(xp.integers(sizes, ids), place))
    is_disordered = xp.concatenate([offsets[:1] != 0, offsets[1:] < offsets[:-1]])
    faults = xp.sum(xp.cast(is_disordered, "int64"), [0])
    first_rows = xp.integers(firsts or _one_below_another(sizes), ids)
    rows = xp.where(is_good, rows + xp.take(first_rows, place), spare)
    return rows, starts + faults, positions if weighted else positions[:0]


def _shapes(
    ids: Any, offsets: Any, batch: Any, tables: list[int], sizes: list[int], weighted: bool, *_: Any
) -> list[Result]:
    count = math.prod(ids.shape)
    lengths = (count, batch * len(tables) + 1, count if weighted else 0)
    return [Result((length,), "int64") for length in lengths]


# For the given tables: their ids by sample and then by table, as rows of the stack; closed offsets
# for those; and if `weighted`, where each id stood. A sample's bags then lie side by side.
STACK_IDS = Operation(
    "stack_ids",
    "(Tensor ids, Tensor offsets, SymInt batch, int[] tables, int[] sizes, bool weighted) "
    "-> (Tensor, Tensor, Tensor)",
    shapes=_shapes,
    cpu=_on_host,
    portable=_portable,
)
# The same where features share a table, or come in another order: `firsts` has their first rows.
STACK_SHARED_IDS = replace(
    STACK_IDS,
    name="stack_shared_ids",
    signature=STACK_IDS.signature.replace("weighted)", "weighted, int[] firsts)"),
)
