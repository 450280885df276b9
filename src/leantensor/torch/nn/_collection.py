"""Many embedding tables behind one call."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, Self

import torch

from leantensor.arrays.checks import as_integer
from leantensor.arrays.views import as_numpy
from leantensor.dispatch.front_ends import as_array, as_kind_of
from leantensor.segment.checks import check_ids, check_weights
from leantensor.segment.stacking import STACK_IDS, check_ids_by_table
from leantensor.torch.nn._embedding import EmbeddingBag

Tensor = torch.Tensor
_SHARED = ("mode", "sparse", "weight.dtype", "weight.device", "weight.requires_grad")


class EmbeddingBagCollection(torch.nn.Module):
    """An `EmbeddingBag` for each of many tables, looked up in one call.

    Tables of one width are stacked in one parameter, so a step costs about what one table's does.

    Args:
        num_embeddings: The number of rows of each table.
        embedding_dim: One width, or one for each table.
        mode, sparse, check_indices: As in `leantensor.embedding_bag`.
    """

    def __init__(
        self,
        num_embeddings: Iterable[int],
        embedding_dim: int | Iterable[int],
        *,
        mode: str = "mean",
        sparse: bool = False,
        check_indices: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        sizes = _positive("num_embeddings", num_embeddings)
        is_one = not isinstance(embedding_dim, Iterable)
        widths = _positive(
            "embedding_dim", [embedding_dim] * len(sizes) if is_one else embedding_dim
        )
        if len(widths) != len(sizes):
            raise ValueError(
                f"embedding_dim has {len(widths)} widths; it must be one width or {len(sizes)}, "
                "one for each table"
            )
        self.num_embeddings, self.embedding_dim = sizes, widths
        self.mode, self.sparse = mode, sparse
        # Which tables each stack holds, from the top.
        self._members = [
            [table for table, own in enumerate(widths) if own == width]
            for width in dict.fromkeys(widths)
        ]
        self.stacks = torch.nn.ModuleList(
            EmbeddingBag(
                sum(sizes[table] for table in tables), widths[tables[0]], mode=mode, sparse=sparse,
                include_last_offset=True, check_indices=check_indices, device=device, dtype=dtype,
            )
            for tables in self._members
        )  # fmt: skip

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """The tables' results side by side: [batch, sum of the widths].

        `input` is [tables, batch, length]. Or it is flat, table after table, and `offsets` has
        tables × batch + 1 entries: where each bag starts, and where the last ends.
        `per_sample_weights` has `input`'s shape.
        """
        bounds, pooled = _bounds(input, offsets, len(self.num_embeddings)), []
        for tables, stack in zip(self._members, self.stacks, strict=True):
            sizes = [self.num_embeddings[table] for table in tables]
            bags = _stacked(
                input, bounds, per_sample_weights, len(self.num_embeddings), tables, sizes
            )
            try:
                pooled.append(stack(bags[0], bags[1], bags[2]))
            except (IndexError, ValueError):  # from a device, about ids that have been moved
                ids, starts = (as_numpy(x.cpu(), "input") for x in (input, bounds))
                check_ids_by_table(
                    ids, starts, (len(bounds) - 1) // len(self.num_embeddings), tables, sizes
                )
                raise
        return _side_by_side(pooled, self._members)

    def table(self, number: int) -> Tensor:
        """The weight of one table, as a view of its stack's parameter."""
        if not 0 <= (number := as_integer("number", number)) < len(self.num_embeddings):
            raise IndexError(f"number is {number}; it must be in [0, {len(self.num_embeddings)})")
        tables, stack = next(
            x for x in zip(self._members, self.stacks, strict=True) if number in x[0]
        )
        start = sum(self.num_embeddings[table] for table in tables if table < number)
        weight: Tensor = stack.weight  # type: ignore[assignment]
        return weight[start : start + self.num_embeddings[number]]

    @classmethod
    def from_embedding_bags(cls, bags: Iterable[torch.nn.EmbeddingBag]) -> Self:
        """With copies of the weights of torch's or our modules, whose options must agree."""
        bags = list(bags)
        _check_alike(bags)
        first, shapes = bags[0], [bag.weight.shape for bag in bags]
        collection = cls(
            [rows for rows, _ in shapes], [width for _, width in shapes], mode=first.mode,
            sparse=first.sparse, check_indices=any(getattr(x, "check_indices", True) for x in bags),
            device=first.weight.device, dtype=first.weight.dtype,
        )  # fmt: skip
        with torch.no_grad():
            for number, bag in enumerate(bags):
                collection.table(number).copy_(bag.weight)
        return collection.requires_grad_(first.weight.requires_grad).train(first.training)

    def to_embedding_bags(self) -> list[EmbeddingBag]:
        """One module for each table, with a copy of its weight."""
        bags = []
        for weight in map(self.table, range(len(self.num_embeddings))):
            bag = EmbeddingBag.from_pretrained(
                weight.detach().clone(),
                not weight.requires_grad,
                mode=self.mode,
                sparse=self.sparse,
            )
            bags.append(bag.train(self.training))
        return bags

    def extra_repr(self) -> str:
        return f"num_embeddings={self.num_embeddings}, embedding_dim={self.embedding_dim}"


def _positive(name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} is {values!r}; it must be a list, with a size for each table")
    sizes = tuple(as_integer(f"{name}[{n}]", value) for n, value in enumerate(values))
    if not sizes or min(sizes) < 1:
        raise ValueError(f"{name} is {list(sizes)}; it must hold one or more positive sizes")
    return sizes


def _check_alike(bags: Sequence[Any]) -> None:
    if not bags:
        raise ValueError("bags is empty; it must hold at least one EmbeddingBag")
    for number, bag in enumerate(bags):
        if not isinstance(bag, torch.nn.EmbeddingBag):
            raise TypeError(f"bags[{number}] is a {type(bag).__name__}; it must be an EmbeddingBag")
        if bag.padding_idx is not None or bag.max_norm is not None or bag.scale_grad_by_freq:
            raise ValueError(
                f"bags[{number}] has padding_idx, max_norm or scale_grad_by_freq; a collection "
                "has none of them"
            )
        if any(bag.weight is other.weight for other in bags[:number]):
            raise ValueError(f"bags[{number}] shares its weight; each table must have its own")
        for name in _SHARED:
            if (own := attrgetter(name)(bag)) != (first := attrgetter(name)(bags[0])):
                raise ValueError(
                    f"bags[{number}].{name} is {own}; it must be {first}, as in bags[0]"
                )


# `fx.symbolic_trace` records a call of each function below, which may then look at its tensors.


@torch.fx.wrap
def _bounds(ids: Any, offsets: Any, tables: int) -> Any:
    """The closed offsets of all bags."""
    if not isinstance(ids, Tensor):
        raise TypeError(f"input is a {type(ids).__name__}; it must be a tensor")
    check_ids("input", as_array(ids, "input"), (3,) if offsets is None else (1,))
    if offsets is None:
        if ids.shape[0] != tables:
            raise ValueError(
                f"input has shape {tuple(ids.shape)}; it must be ({tables}, batch, length)"
            )
        return torch.arange(tables * ids.shape[1] + 1, device=ids.device) * ids.shape[2]
    offsets = as_kind_of(ids, offsets, "offsets")
    check_ids("offsets", offsets)
    if offsets.shape[0] == 0 or (offsets.shape[0] - 1) % tables != 0:
        raise ValueError(
            f"offsets has {offsets.shape[0]} entries; it must have {tables} × batch + 1"
        )
    return offsets


@torch.fx.wrap
def _stacked(
    ids: Tensor, bounds: Tensor, factors: Any, count: int, tables: list[int], sizes: list[int]
) -> tuple[Tensor, Tensor, Tensor | None]:
    batch = (bounds.shape[0] - 1) // count
    rows, starts, positions = STACK_IDS(ids, bounds, batch, tables, sizes, factors is not None)
    if factors is None:
        return rows, starts, None
    factors = as_kind_of(ids, factors, "per_sample_weights")
    check_weights("per_sample_weights", factors, tuple(ids.shape), factors, "sum")
    return rows, starts, factors.reshape(-1).index_select(0, positions)


@torch.fx.wrap
def _side_by_side(pooled: list[Tensor], members: list[list[int]]) -> Tensor:
    if len(pooled) == 1:
        return pooled[0].reshape(-1, len(members[0]) * pooled[0].shape[1])
    columns: dict[int, Tensor] = {}
    for rows, tables in zip(pooled, members, strict=True):
        columns.update(
            zip(tables, rows.reshape(-1, len(tables), rows.shape[1]).unbind(1), strict=True)
        )
    return torch.cat([columns[table] for table in range(len(columns))], 1)
