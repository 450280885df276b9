"""Embedding tables. DistributedDataParallel takes sparse gradients only from torch's subclasses."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from leantensor.arrays.checks import FLOATS
from leantensor.arrays.pages import prefer_huge_pages
from leantensor.arrays.tensors import check_not_freed, plain_address
from leantensor.arrays.torch_internals import jagged_layout_of
from leantensor.arrays.views import as_numpy, dtype_name
from leantensor.dispatch.sparsity_warning import UNDER_FSDP, warn_of_dense_gradient
from leantensor.dispatch.torch_errors import RUNTIME, also, raising_also
from leantensor.dispatch.torch_modes import torch_is_watching
from leantensor.segment import bags
from leantensor.segment.checks import check_mode, check_weights
from leantensor.segment.plans import follow_plan
from leantensor.segment.request import CLOSED_OFFSETS, LOOKUP, OFFSETS, ROWS, check_rows
from leantensor.torch._tables import TableShape, register_table

Tensor = torch.Tensor
look_up = raising_also(RUNTIME, bags.look_up)
embedding_bag = raising_also(RUNTIME, bags.embedding_bag)


class _Table:
    """What the two modules share."""

    weight: Tensor
    scale_grad_by_freq: bool
    max_norm: float | None
    norm_type: float
    sparse: bool
    # For modules that were unpickled, which `__init__` never saw.
    check_indices: bool = True
    _is_fsdp_managed_module: bool = False  # set by `fully_shard`, which takes no sparse gradient
    _stacked_tables: Sequence[TableShape] = ()  # set by a collection

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        register_table(self)

    def reset_parameters(self) -> None:
        """As torch's, after asking for huge pages."""
        if address := plain_address(self.weight):
            prefer_huge_pages(address, self.weight.nbytes)
        super().reset_parameters()  # type: ignore[misc]

    def _refuse_frequency_scaling(self) -> None:
        if self.scale_grad_by_freq:
            raise NotImplementedError("scale_grad_by_freq is True; leantensor supports only False")

    def _sparse_under_fsdp(self) -> bool:
        if self.sparse and self.weight.requires_grad and not torch.compiler.is_compiling():
            warn_of_dense_gradient(self, UNDER_FSDP)
        return False

    def _renormalised(self, ids: Tensor) -> Tensor:
        """The weight, in which the rows of these ids keep to `max_norm`."""
        self._refuse_frequency_scaling()
        if self.max_norm is None:
            return self.weight
        return _renormalise(self.weight, ids, self.max_norm, self.norm_type)


class Embedding(_Table, torch.nn.Embedding):
    """`torch.nn.Embedding` whose sparse gradient is coalesced, and whose half-precision gradient
    accumulates in float32. It also takes `check_indices`. `scale_grad_by_freq` is not supported."""

    @functools.wraps(torch.nn.Embedding.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, check_indices: bool = True, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._refuse_frequency_scaling()
        self.check_indices = check_indices
        register_table(self)

    def forward(self, input: Tensor) -> Tensor:
        """The row of each id. Nested ids give nested rows."""
        sparse = self._sparse_under_fsdp() if self._is_fsdp_managed_module else self.sparse
        is_plain = self.max_norm is None and not self.scale_grad_by_freq
        weight = self.weight if is_plain else self._renormalised(input)
        return _embed(input, weight, self.padding_idx, sparse, self.check_indices)


class EmbeddingBag(_Table, torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` on `leantensor.embedding_bag`.

    It adds the modes "sqrt_n" and "min", weights for "mean" and "sqrt_n", coalesced sparse
    gradients in every mode, and `check_indices`. `scale_grad_by_freq` is not supported.
    """

    @functools.wraps(torch.nn.EmbeddingBag.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, check_indices: bool = True, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._refuse_frequency_scaling()
        check_mode(self.mode)
        self.check_indices = check_indices
        register_table(self)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """One row for each bag; see `leantensor.embedding_bag`."""
        is_plain = self.max_norm is None and not self.scale_grad_by_freq
        weight = self.weight if is_plain else self._renormalised(input)
        sparse = self._sparse_under_fsdp() if self._is_fsdp_managed_module else self.sparse
        return _pool(
            input, weight, offsets, per_sample_weights, self.mode,
            self.padding_idx, self.include_last_offset, sparse, self.check_indices,
        )  # fmt: skip


def _is_for_torch(ids: Any, weight: Tensor) -> bool:
    """A bare copy of rows that can have no plan. torch takes any dtype, and traces one step."""
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and weight.requires_grad):
        return False
    if not (plain_address(weight) and plain_address(ids)):
        return False
    return not (ids.ndim and dtype_name(weight) in FLOATS) or torch_is_watching()


def unnested(ids: Any, offsets: Any, factors: Any, name: str) -> tuple[Tensor, Tensor, Any]:
    """The flat ids, closed offsets and weights of a jagged tensor."""
    if offsets is not None:
        raise ValueError(f"offsets were given with a nested {name}, which has its own")
    if ids.lengths() is not None:
        raise ValueError(f"{name} has gaps between its bags; pass its .contiguous()")
    if factors is not None and not factors.is_nested:
        fault = ValueError(f"per_sample_weights is not nested; it must be, as {name} is")
        raise also(RuntimeError, fault)
    return ids.values(), ids.offsets(), None if factors is None else factors.values()


# `fx.symbolic_trace` records a call of each function below, which may then look at its tensors.


@torch.fx.wrap
def _embed(ids: Any, weight: Tensor, padding_idx: int | None, sparse: bool, check: bool) -> Tensor:
    rows: Tensor = follow_plan(weight, ids, None, None, None, LOOKUP, "sum", padding_idx, sparse)
    if rows is not None:
        return rows
    if _is_for_torch(ids, weight):
        with suppress(IndexError, RuntimeError):  # ours takes more kinds of id, and names a bad one
            return torch.embedding(weight, ids)
    if not getattr(ids, "is_nested", False):
        rows = look_up(ids, weight, padding_idx, sparse, check)
    elif ids.layout is torch.jagged:
        rows = torch.nested.nested_tensor_from_jagged(
            look_up(ids.values(), weight, padding_idx, sparse, check),
            ids.offsets(), ids.lengths(), *jagged_layout_of(ids),
        )  # fmt: skip
    else:
        parts = [look_up(part, weight, padding_idx, sparse, check) for part in ids.unbind()]
        rows = torch.nested.as_nested_tensor(parts)
    return rows


@torch.fx.wrap
def _pool(
    ids: Any, weight: Tensor, offsets: Any, factors: Any, mode: str, padding_idx: int | None,
    closed: bool, sparse: bool, check: bool,
) -> Tensor:  # fmt: skip
    grouping = ROWS if offsets is None else CLOSED_OFFSETS if closed else OFFSETS
    result: Tensor = follow_plan(
        weight, ids, offsets, factors, None, grouping, mode, padding_idx, sparse
    )
    if result is not None:
        return result
    if ids.is_nested:
        (ids, offsets, factors), closed = unnested(ids, offsets, factors, "input"), True
    if factors is not None and mode in ("max", "min"):
        raising_also({ValueError: NotImplementedError}, check_weights)(
            "per_sample_weights", factors, tuple(ids.shape), weight, mode
        )
    result = embedding_bag(
        ids, weight, offsets, mode=mode, per_sample_weights=factors, padding_idx=padding_idx,
        include_last_offset=closed, sparse=sparse, check_indices=check,
    )  # fmt: skip
    return result


@torch.fx.wrap
def _renormalise(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    ids = ids.values() if ids.is_nested else ids
    check_not_freed(weight, "weight")
    check_not_freed(ids, "input")
    # torch's renormalisation takes negative ids, and stops halfway at one that is too large.
    if not torch.compiler.is_compiling() and ((ids < 0) | (ids >= weight.shape[0])).any():
        check_rows(as_numpy(ids.cpu(), "input"), weight.shape[0], LOOKUP)
    torch.embedding_renorm_(weight.detach(), ids.contiguous(), max_norm, norm_type)
    return weight
