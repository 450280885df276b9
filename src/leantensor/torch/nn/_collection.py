"""Many embedding tables behind one call."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Self

import torch

from leantensor.arrays.tensors import is_sharded
from leantensor.dispatch.torch_errors import RUNTIME, raising_also
from leantensor.segment.checks import check_mode
from leantensor.torch._tables import rows_by_name
from leantensor.torch.nn import _checkpoints
from leantensor.torch.nn._arrangement import Arrangement, bags_of_stack, side_by_side
from leantensor.torch.nn._embedding import EmbeddingBag
from leantensor.torch.nn._features import by_position
from leantensor.torch.nn._sharded import pool_across_ranks

Tensor = torch.Tensor
_SHARED = ("mode", "sparse", "weight.dtype", "weight.device", "weight.requires_grad")


def _of_every_stack(name: str, doc: str) -> Any:
    def assign(collection: "EmbeddingBagCollection", value: Any) -> None:
        if name == "mode":
            check_mode(value)
        for stack in collection.stacks:
            setattr(stack, name, value)

    return property(lambda collection: getattr(collection.stacks[0], name), assign, doc=doc)


class EmbeddingBagCollection(torch.nn.Module):
    """An `EmbeddingBag` for each of many tables, looked up in one call.

    Tables of one width are stacked in one parameter, so a step costs about what one table's does.

    Args:
        num_embeddings: The number of rows of each table: a list, or a dict by the tables' names.
        embedding_dim: One width, or one for each table.
        features: The name or number of the table in which each named feature is looked up. By
            default each table has one feature, of its own name.
        include_last_offset: As in `EmbeddingBag`, for offsets that are given by feature.
        mode, sparse, check_indices: As in `leantensor.embedding_bag`.
    """

    mode = _of_every_stack("mode", "How all tables pool their bags.")
    sparse = _of_every_stack("sparse", "Whether all tables have sparse gradients.")
    check_indices = _of_every_stack("check_indices", "Whether a GPU reports a bad id.")
    _is_sharded = False  # set by `shard_tables`

    def __init__(
        self,
        num_embeddings: Iterable[int] | Mapping[str, int],
        embedding_dim: int | Iterable[int] | Mapping[str, int],
        *,
        mode: str = "mean",
        sparse: bool = False,
        check_indices: bool = True,
        device: Any = None,
        dtype: Any = None,
        features: Mapping[str, str | int] | None = None,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__()
        arrangement = Arrangement(num_embeddings, embedding_dim, features)
        arrangement.include_last_offsets([include_last_offset] * len(arrangement.tables))
        _, self.num_embeddings, self.embedding_dim = zip(*arrangement.tables, strict=True)
        self.stacks = torch.nn.ModuleList(
            EmbeddingBag(
                sum(x.rows for x in tables), tables[0].width, mode=mode, sparse=sparse,
                include_last_offset=True, check_indices=check_indices, device=device, dtype=dtype,
            )
            for tables in arrangement.stacks
        )  # fmt: skip
        self._arrange(arrangement)

    def _arrange(self, arrangement: Arrangement) -> None:
        self._arrangement = arrangement
        for stack, tables in zip(self.stacks, arrangement.stacks, strict=True):
            stack._stacked_tables = tables  # type: ignore[assignment]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "_arrangement" not in state:  # pickled by 0.1.0
            self._arrange(Arrangement(self.num_embeddings, self.embedding_dim))

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        """The features' results side by side: [batch, sum of the widths].

        `input` is [features, batch, length]. Or it is flat, feature after feature, and `offsets`
        has features × batch + 1 entries: where each bag starts, and where the last ends.
        `per_sample_weights` has `input`'s shape.

        Or all three are dicts, which give each feature what an `EmbeddingBag` takes. The result is
        then a dict too.
        """
        arrangement, given = self._arrangement, (input, offsets, per_sample_weights)
        if self._is_sharded:
            return arrangement.result(pool_across_ranks(self.stacks, arrangement, *given), input)
        pooled = []
        for stack, bags in zip(self.stacks, arrangement.bags(*given), strict=True):
            try:
                pooled.append(stack(bags[0], bags[1], bags[2]))
            except (IndexError, ValueError):  # from a device, about ids that have been moved
                arrangement.check_values(input, offsets)
                raise
        return arrangement.result(pooled, input)

    def table(self, number: int | str) -> Tensor:
        """The weight of one table, by its number or name, as a view of its stack's parameter."""
        table = self._arrangement.tables[self._arrangement.number_of(number, "number")]
        if self._is_sharded:
            raise RuntimeError(
                "a sharded table has no view; read it with to_embedding_bags() and write it with "
                "load_state_dict(), on every rank"
            )
        place, stacked = next(x for x in enumerate(self._arrangement.stacks) if table in x[1])
        rows = rows_by_name(stacked)[table.name]
        weight: Tensor = self.stacks[place].weight  # type: ignore[assignment]
        return weight[rows.start : rows.stop]

    @classmethod
    def from_embedding_bags(
        cls,
        bags: Iterable[torch.nn.EmbeddingBag] | Mapping[str, torch.nn.EmbeddingBag],
        *,
        features: Mapping[str, str | int] | None = None,
    ) -> Self:
        """With copies of the weights of torch's or our modules, whose options must agree.

        A dict or `ModuleDict` also names the tables.
        """
        names = list(bags) if isinstance(bags, Mapping | torch.nn.ModuleDict) else None
        listed: list[Any] = list(bags if names is None else bags.values())  # type: ignore[union-attr]
        _check_alike(listed)
        first, sizes = listed[0], [bag.weight.shape[0] for bag in listed]
        named: Any = {} if features is None else {"features": features}  # a subclass may lack it
        collection = cls(
            sizes if names is None else dict(zip(names, sizes, strict=True)),
            [bag.weight.shape[1] for bag in listed], mode=first.mode, sparse=first.sparse,
            check_indices=any(getattr(x, "check_indices", True) for x in listed),
            device=first.weight.device, dtype=first.weight.dtype,
            **named,
        )  # fmt: skip
        collection._arrangement.include_last_offsets([x.include_last_offset for x in listed])
        with torch.no_grad():
            for number, bag in enumerate(listed):
                collection.table(number).copy_(bag.weight)
        return collection.requires_grad_(first.weight.requires_grad).train(first.training)

    def to_embedding_bags(self) -> list[EmbeddingBag]:
        """One module for each table, with a copy of its weight. If sharded, on every rank."""
        arrangement, bags = self._arrangement, {}
        stack: Any
        for stack, tables in zip(self.stacks, arrangement.stacks, strict=True):
            whole = stack.weight.detach()
            whole = whole.full_tensor() if is_sharded(whole) else whole
            for name, rows in rows_by_name(tables).items():
                bags[name] = EmbeddingBag.from_pretrained(
                    whole[rows.start : rows.stop].clone(), not stack.weight.requires_grad,
                    mode=stack.mode, sparse=stack.sparse,
                    include_last_offset=arrangement.is_closed[arrangement.number_of(name, "name")],
                ).train(self.training)  # fmt: skip
                bags[name].check_indices = stack.check_indices
        return [bags[table.name] for table in arrangement.tables]

    def get_extra_state(self) -> Tensor:
        """The tables' names and shapes, which a `state_dict` holds beside the stacks."""
        return _checkpoints.saved_layout(self._arrangement.tables)

    def set_extra_state(self, state: Any) -> None:
        """Refuse the checkpoint of other tables, whose stacks may well have the same shapes."""
        raising_also(RUNTIME, _checkpoints.check_saved_layout)(state, self._arrangement.tables)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        """torch calls this before the stacks load, with a copy of the dict that they then read."""
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        used, absent = raising_also(RUNTIME, _checkpoints.adapt)(
            state_dict, prefix, self._arrangement, self.stacks,
            in_place=not local_metadata.get("assign_to_params_buffers"),
        )  # fmt: skip
        # Checkpoints of 0.1.0, and of separate tables, have no layout.
        missing_keys[:] = [x for x in missing_keys if x != f"{prefix}_extra_state"] + absent
        unexpected_keys[:] = [x for x in unexpected_keys if x not in used]

    def extra_repr(self) -> str:
        sizes: object = self.num_embeddings
        if not all(table.name.isdigit() for table in self._arrangement.tables):
            sizes = {table.name: table.rows for table in self._arrangement.tables}
        return f"num_embeddings={sizes}, embedding_dim={self.embedding_dim}"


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


# A graph that `fx.symbolic_trace` recorded under 0.1.0 calls these by name once it is unpickled.


def _bounds(ids: Any, offsets: Any, tables: int) -> Tensor:
    return by_position(ids, offsets, None, tables)[1]


def _stacked(ids: Any, bounds: Any, factors: Any, count: int, tables: Any, sizes: Any) -> Any:
    flat = by_position(ids, None if ids.ndim == 3 else bounds, factors, count)
    return bags_of_stack(flat, count, tables, sizes, [])


def _side_by_side(pooled: list[Tensor], members: list[list[int]]) -> Any:
    return side_by_side(pooled, members, pooled[0], ())
