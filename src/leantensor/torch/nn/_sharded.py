"""Look up a collection whose stacks are sharded by rows.

Ids travel to the rank that owns their rows. It pools its piece of each bag and sends one row back,
and the pieces of a bag are pooled again. Rows never leave their rank, nor do their gradients.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from leantensor.arrays.torch_internals import local_part_of, never_compiled
from leantensor.dispatch.devices import on_host
from leantensor.dispatch.torch_front_end import TORCH
from leantensor.dispatch.torch_standard import STANDARD
from leantensor.segment import reductions
from leantensor.segment.bags import embedding_bag
from leantensor.segment.checks import check_weights
from leantensor.segment.portable import divisor_of
from leantensor.segment.routes import Routes, route
from leantensor.torch._shards import own_rows, rows_per_rank
from leantensor.torch.nn._arrangement import Arrangement
from leantensor.torch.nn._features import Flat

Tensor = torch.Tensor
# What each rank tells the others, before its counts of ids and pieces for each stack.
_FAILED, _WEIGHTED, _WEIGHTS_LEARN, _RECORDS, _COUNTS = range(5)


@never_compiled
def pool_across_ranks(
    stacks: Iterable[Any], arrangement: Arrangement, input: Any, offsets: Any, factors: Any
) -> list[Tensor]:
    """Each stack's pooled rows. If any rank has a bad input, all raise and none is left waiting."""
    stacks = list(stacks)
    mesh, device = stacks[0].weight.device_mesh, stacks[0].weight.device
    group, ranks = mesh.get_group(), mesh.size()
    told = torch.zeros(ranks, _COUNTS + 2 * len(stacks), dtype=torch.int64, device=device)
    try:
        bags = arrangement.bags(input, offsets, factors)
        for stack, own in zip(stacks, bags, strict=True):
            if not _is_known_good(stack, own):
                arrangement.check_values(input, offsets)
        routes = [
            route(rows, starts, rows_per_rank(len(x.weight), ranks), ranks, weights is not None)
            for x, (rows, starts, weights) in zip(stacks, bags, strict=True)
        ]
    except Exception:
        told[:, _FAILED] = 1
        _all_to_all(told, [1] * ranks, [1] * ranks, group)
        raise
    weights = bags[0][2]
    flags = (weights is not None, weights is not None and weights.requires_grad)
    told[:, _WEIGHTED:_COUNTS] = told.new_tensor([*flags, torch.is_grad_enabled()])
    told[:, _COUNTS:] = torch.cat([x.counts for x in routes]).T
    heard = _all_to_all(told, [1] * ranks, [1] * ranks, group).T.tolist()
    if any(heard[_FAILED]):
        raise RuntimeError(f"rank {heard[_FAILED].index(1)} had a bad input for a sharded lookup")
    if len(set(heard[_RECORDS])) > 1:
        raise RuntimeError(
            f"rank {heard[_RECORDS].index(0)} has gradients off and others have them on; a sharded "
            "lookup needs all ranks in its backward pass"
        )
    pooled, is_weighted = [], any(heard[_WEIGHTED])
    for number, (stack, own, routed) in enumerate(zip(stacks, bags, routes, strict=True)):
        shares = _shares(stack, own, routed, any(heard[_WEIGHTS_LEARN])) if is_weighted else None
        incoming = heard[_COUNTS + 2 * number : _COUNTS + 2 * number + 2]
        pooled.append(_pool(stack, own[1], routed, shares, incoming, group))
    return pooled


def _is_known_good(stack: Any, bags: Flat) -> bool:
    """Stacking has checked the values on the CPU. On a device it has only marked bad ones."""
    rows, starts, weights = bags
    if rows.device != stack.weight.device:
        raise ValueError(f"input is on {rows.device}; it must be on {stack.weight.device}")
    if weights is not None:
        check_weights("per_sample_weights", weights, tuple(rows.shape), stack.weight, stack.mode)
    if on_host(rows):
        return True
    is_used = torch.arange(len(rows), device=rows.device) < starts[-1]
    is_outside = (is_used & (rows >= len(stack.weight))).any()
    return not (is_outside | (starts[0] != 0) | (starts[-1] > len(rows)))


def _shares(stack: Any, bags: Flat, routes: Routes, learn: bool) -> Tensor:
    """Each routed id's factor in its bag's result, so that owners need only add up."""
    _, starts, weights = bags
    dtype = torch.promote_types(stack.weight.dtype, torch.float32)
    if weights is None:  # other ranks have some
        shares = torch.ones(len(routes.ids), dtype=dtype, device=starts.device)
    else:
        shares = weights.to(dtype).index_select(0, routes.positions)
    if stack.mode != "sum":
        bag = routes.bags.repeat_interleave(routes.lengths)
        terms = shares if stack.mode == "mean" else shares * shares
        totals = reductions.segment_sum(terms, bag, len(starts) - 1)
        shares = STANDARD.divide(shares, divisor_of(STANDARD, totals, stack.mode)[bag])
    return shares if shares.requires_grad else shares.requires_grad_(learn)


def _pool(
    stack: Any, starts: Tensor, routes: Routes, shares: Tensor | None, incoming: list[list[int]],
    group: Any,
) -> Tensor:  # fmt: skip
    (ids_out, pieces_out), (ids_in, pieces_in) = routes.counts.tolist(), incoming
    ranks, mode = len(ids_in), stack.mode if shares is None else "sum"
    ids = _all_to_all(routes.ids, ids_out, ids_in, group)
    lengths = _all_to_all(routes.lengths, pieces_out, pieces_in, group)
    # A table gets the mean of the ranks' gradients, as under DDP. Weights keep their own.
    factors = None if shares is None else _exchange(shares, ids_out, ids_in, group, ranks)
    own = _own_rows_of(stack.weight) if stack.sparse else stack.weight.to_local()
    pieces = embedding_bag(
        ids, own, torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), mode=mode,
        per_sample_weights=factors, include_last_offset=True, sparse=stack.sparse,
        check_indices=False,
    )  # fmt: skip
    pieces = _exchange(pieces, pieces_in, pieces_out, group, 1 / ranks)
    combine, parts = getattr(reductions, f"segment_{mode}"), None
    if mode in ("mean", "sqrt_n"):
        dtype = torch.promote_types(pieces.dtype, torch.float32)
        parts = routes.lengths.to(dtype) / starts.diff()[routes.bags]
        combine, parts = reductions.segment_sum, parts if mode == "mean" else parts.sqrt()
    result: Tensor = combine(pieces, routes.bags, len(starts) - 1, weights=parts)
    return result


def _all_to_all(sent: Tensor, outgoing: list[int], incoming: list[int], group: Any) -> Tensor:
    received = sent.new_empty((sum(incoming), *sent.shape[1:]))
    dist.all_to_all_single(received, sent.contiguous(), incoming, outgoing, group)
    return received


class _Exchange(torch.autograd.Function):
    """An all-to-all whose gradient goes back the same way, times `scale`."""

    @staticmethod
    def forward(
        ctx: Any, sent: Tensor, outgoing: list[int], incoming: list[int], group: Any, scale: float
    ) -> Tensor:
        ctx.way_back, ctx.scale = (incoming, outgoing, group), scale
        return _all_to_all(sent, outgoing, incoming, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(grad, *ctx.way_back).mul_(ctx.scale), None, None, None, None


class _OwnRows(torch.autograd.Function):
    """A DTensor cannot be sparse, so the gradient is a plain tensor with only this rank's rows."""

    @staticmethod
    def forward(ctx: Any, weight: Any) -> Any:
        ctx.first, ctx.shape = own_rows(weight).start, weight.shape
        return local_part_of(weight).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return TORCH.sparse_rows(grad._indices()[0] + ctx.first, grad._values(), ctx.shape)


_exchange: Any = _Exchange.apply
_own_rows_of: Any = _OwnRows.apply
