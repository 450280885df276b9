"""Masked batch normalisation by the statistics of all ranks. Importing this imports torch."""

from typing import Any

import torch
import torch.distributed as dist

from leantensor.arrays.torch_internals import never_compiled
from leantensor.masked import _declarations as declared
from leantensor.masked._either import divide

Tensor = torch.Tensor


def has_other_ranks(group: Any) -> bool:
    if not (dist.is_available() and dist.is_initialized()):
        return False
    size = dist.get_world_size(group)
    if size < 0:
        raise ValueError(f"process_group lacks rank {dist.get_rank()}; it must include this rank")
    return size > 1


@never_compiled  # a compiler may drop or move a collective on one rank alone
def batch_norm_across_ranks(
    x: Tensor, mask: Tensor, weight: Tensor | None, bias: Tensor | None,
    axes: list[int], eps: float, *, group: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The result, then in float64 the mean, variance and count of what all ranks kept."""
    wants_gradient = x.requires_grad and torch.is_grad_enabled()
    statistics = declared.BATCH_STATISTICS(x.detach(), mask, axes)
    own = torch.stack([*statistics, torch.full_like(statistics[0], wants_gradient)])
    received = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(received, own, group=group)
    means, squares, counts, wishes = torch.stack(received, dim=1)
    batch = _merge(means, squares, counts)
    # One rank's input gradient needs sums from all. The anchor gives a backward pass to a rank
    # that would have none.
    anchor = x.new_empty(0, requires_grad=wants_gradient or bool(wishes.any()))
    normalise: Any = _Normalise.apply
    return normalise(x, weight, bias, anchor, mask, *batch, axes, eps, group), *batch


def _merge(means: Tensor, squares: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Squares are taken about each rank's mean: about 0, a large mean would cancel the spread."""
    count = counts.sum(0)
    mean = (means * divide(counts, count)).sum(0)
    offsets = (means - mean).where(counts > 0, 0)
    return mean, divide((squares + counts * offsets**2).sum(0), count), count


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, anchor: Tensor,
        mask: Tensor, mean: Tensor, variance: Tensor, count: Tensor,
        axes: list[int], eps: float, group: Any,
    ) -> Any:  # fmt: skip
        ctx.save_for_backward(x, mask, weight, mean, variance, count)
        ctx.axes, ctx.eps, ctx.group = axes, eps, group
        return declared.BATCH_NORM(x, mask, weight, bias, mean, variance, axes, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_weight, for_bias, for_any_rank = ctx.needs_input_grad[:4]
        *saved, count = ctx.saved_tensors
        # These stay this rank's share: DistributedDataParallel averages them like any other.
        _, weight_grad, bias_grad = declared.BATCH_NORM_GRADIENTS(
            grad, *saved, ctx.axes, ctx.eps, True, False
        )
        x_grad = None
        if for_any_rank:
            sums = torch.stack([weight_grad, bias_grad]).detach()
            dist.all_reduce(sums, group=ctx.group)
            if for_x:
                x_grad = declared.BATCH_NORM_INPUT_GRADIENT(
                    grad, *saved, *(sums / count), ctx.axes, ctx.eps
                )
        own = (x_grad, weight_grad if for_weight else None, bias_grad if for_bias else None)
        return *own, *[None] * (len(ctx.needs_input_grad) - len(own))
