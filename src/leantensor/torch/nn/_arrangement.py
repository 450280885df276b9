"""Which features look up which tables of a collection, and where those lie in its stacks."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from leantensor.arrays.checks import as_integer
from leantensor.arrays.views import as_numpy
from leantensor.dispatch.torch_errors import RUNTIME, also, raising_also
from leantensor.segment.planned_stacks import stack_directly
from leantensor.segment.stacks import STACK_IDS, STACK_SHARED_IDS, check_ids_by_table, described
from leantensor.torch._tables import TableShape, rows_by_name
from leantensor.torch.nn import _features
from leantensor.torch.nn._features import Flat

Tensor = torch.Tensor


class Arrangement:
    def __init__(self, num_embeddings: Any, embedding_dim: Any, features: Any = None) -> None:
        self.tables = tables = _tables_of(num_embeddings, embedding_dim)
        if features is None:
            features = {table.name: table.name for table in tables}
        if not isinstance(features, Mapping) or not all(isinstance(x, str) for x in features):
            raise TypeError(f"features is {features!r}; it must be a dict from names to tables")
        self.features = {x: self.number_of(features[x], f"features[{x!r}]") for x in features}
        self.used = [tables[number] for number in self.features.values()]
        if idle := [table.name for table in tables if table not in self.used]:
            raise ValueError(f"features leaves out the tables {idle}; each must have a feature")
        widths = dict.fromkeys(table.width for table in tables)
        self.stacks = [[x for x in tables if x.width == width] for width in widths]
        # For each stack: its features, and the size and first row of each one's table.
        self._members, self._sizes, self._firsts = [], [], []
        for stacked in self.stacks:
            own, rows = [x for x in self.used if x in stacked], rows_by_name(stacked)
            self._members.append([n for n, table in enumerate(self.used) if table in stacked])
            self._sizes.append([table.rows for table in own])
            self._firsts.append([] if own == stacked else [rows[x.name].start for x in own])
        self._described = list(map(described, self._members, self._sizes, self._firsts))
        self.include_last_offsets([False] * len(tables))

    def include_last_offsets(self, by_table: Sequence[bool]) -> None:
        self.is_closed = [bool(flag) for flag in by_table]
        self._closed = {name: self.is_closed[table] for name, table in self.features.items()}

    def number_of(self, table: int | str, label: str) -> int:
        if isinstance(table, str):
            if table not in (names := [x.name for x in self.tables]):
                raise also(KeyError, ValueError(f"{label} is {table!r}; the tables are {names}"))
            return names.index(table)
        if not 0 <= (number := as_integer(label, table)) < len(self.tables):
            raise IndexError(f"{label} is {number}; it must be in [0, {len(self.tables)})")
        return number

    def bags(self, input: Any, offsets: Any, factors: Any) -> list[Flat]:
        """What each stack is to look up. Only on the CPU does a bad id or offset raise here."""
        if factors is None and not torch.compiler.is_dynamo_compiling():
            stacked: Any = stack_directly(input, offsets, len(self.used), self._described)
            if stacked:
                return stacked  # type: ignore[no-any-return]
        flat = _flattened(input, offsets, factors, self._closed)
        try:
            return [
                bags_of_stack(flat, len(self.used), *each)
                for each in zip(self._members, self._sizes, self._firsts, strict=True)
            ]
        except (IndexError, ValueError):
            self.check_values(input, offsets)
            raise

    def check_values(self, input: Any, offsets: Any) -> None:
        """Raise for a bad id or offset, in the caller's terms and not in those of a stack."""
        try:
            raising_also(RUNTIME, self._check_values)(input, offsets)
        except (IndexError, ValueError) as error:
            raise error from None

    def _check_values(self, input: Any, offsets: Any) -> None:
        (names, sizes, _), count = zip(*self.used, strict=True), len(self.used)
        if isinstance(input, Mapping):
            _features.check_values_by_name(input, offsets, self._closed, sizes)
        else:
            flat = _features.by_position(input, offsets, None, count)
            ids, bounds = (as_numpy(x.cpu(), "input") for x in flat[:2])
            check_ids_by_table(ids, bounds, (len(bounds) - 1) // count, range(count), sizes, names)

    def result(self, pooled: list[Tensor], input: Any) -> Any:
        return side_by_side(pooled, self._members, input, self._closed)


def _tables_of(num_embeddings: Any, embedding_dim: Any) -> list[TableShape]:
    if isinstance(num_embeddings, Mapping):
        names, sizes = list(num_embeddings), _positive("num_embeddings", num_embeddings.values())
        if odd := [x for x in names if not isinstance(x, str)]:
            raise TypeError(f"num_embeddings has the key {odd[0]!r}; names must be strings")
    else:
        sizes = _positive("num_embeddings", num_embeddings)
        names = [str(number) for number in range(len(sizes))]
    if isinstance(embedding_dim, Mapping):
        if embedding_dim.keys() != set(names):
            raise ValueError(f"embedding_dim has {list(embedding_dim)}; it must have {names}")
        embedding_dim = [embedding_dim[name] for name in names]
    elif not isinstance(embedding_dim, Iterable):
        embedding_dim = [embedding_dim] * len(sizes)
    if len(widths := _positive("embedding_dim", embedding_dim)) != len(sizes):
        raise ValueError(
            f"embedding_dim has {len(widths)} widths; it must be one width or {len(sizes)}, "
            "one for each table"
        )
    return list(itertools.starmap(TableShape, zip(names, sizes, widths, strict=True)))


def _positive(name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} is {values!r}; it must be a list, with a size for each table")
    sizes = tuple(as_integer(f"{name}[{n}]", value) for n, value in enumerate(values))
    if not sizes or min(sizes) < 1:
        raise ValueError(f"{name} is {list(sizes)}; it must hold one or more positive sizes")
    return sizes


_by_position = raising_also(RUNTIME, _features.by_position)
_by_name = raising_also(RUNTIME, _features.by_name)

# `fx.symbolic_trace` records a call of each function below, which may then look at its tensors.


@torch.fx.wrap
def _flattened(input: Any, offsets: Any, factors: Any, closed: dict[str, bool]) -> Flat:
    if not isinstance(input, Tensor) and isinstance(input, Mapping):
        return _by_name(input, offsets, factors, closed)
    return _by_position(input, offsets, factors, len(closed))


@torch.fx.wrap
def bags_of_stack(
    flat: Flat, count: int, features: list[int], sizes: list[int], firsts: list[int]
) -> Flat:
    ids, bounds, factors = flat
    given = (ids, bounds, (bounds.shape[0] - 1) // count, features, sizes, factors is not None)
    rows, starts, positions = STACK_SHARED_IDS(*given, firsts) if firsts else STACK_IDS(*given)
    return rows, starts, None if factors is None else factors.reshape(-1).index_select(0, positions)


@torch.fx.wrap
def side_by_side(
    pooled: list[Tensor], members: list[list[int]], input: Any, names: Iterable[str]
) -> Any:
    if len(pooled) == 1 and isinstance(input, Tensor):
        return pooled[0].reshape(-1, len(members[0]) * pooled[0].shape[1])
    found: dict[int, Tensor] = {}
    for rows, own in zip(pooled, members, strict=True):
        found.update(zip(own, rows.reshape(-1, len(own), rows.shape[1]).unbind(1), strict=True))
    columns = [found[feature] for feature in range(len(found))]
    if isinstance(input, Tensor):
        return torch.cat(columns, 1)
    if len(pooled) > 1:  # as parts of one tensor, each reaches every stack in the backward pass
        columns = list(torch.cat(columns, 1).split([x.shape[1] for x in columns], 1))
    return dict(zip(names, columns, strict=True))
