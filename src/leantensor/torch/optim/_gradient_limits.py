"""Clip dense and row-sparse gradients as torch clips dense ones."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from leantensor.arrays.tensors import is_sharded
from leantensor.arrays.torch_internals import local_part_of
from leantensor.dispatch.torch_errors import RUNTIME, raising_also
from leantensor.dispatch.torch_front_end import TORCH
from leantensor.optim._methods import checked_number
from leantensor.optim._norms import checked_order, clip_factor, norm_is_zero
from leantensor.optim._operands import Gradient
from leantensor.torch.optim._pieces import check_own_rows, is_sparse_shard
from leantensor.torch.optim._tensors import TENSORS


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`; return the norm before.

    A sparse gradient with duplicate rows is replaced by its coalesced form.
    """
    limit, order = checked_number("max_norm", max_norm, below=None), checked_order(norm_type)
    gradients = _summed(parameters)
    entries = [_entries(parameter, gradient, order) for parameter, gradient in gradients]
    if not all(map(is_sharded, entries)):  # torch takes DTensors only among their like
        norm = partial(torch.linalg.vector_norm, ord=order)
        entries = [norm(x).full_tensor() if is_sharded(x) else x for x in entries]
    total: Any = torch.nn.utils.get_total_norm(entries, order, foreach=foreach)
    factor = clip_factor(
        total.full_tensor() if is_sharded(total) else total, limit, order, error_if_nonfinite
    )
    if not (factor.is_cpu and factor == 1):  # on another device, asking would mean waiting
        _change(gradients, lambda values: values.mul_(factor.to(values.device)))
    return cast(Tensor, total)


@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp every entry of the gradients to [-clip_value, clip_value].

    A sparse gradient with duplicate rows is replaced by its coalesced form.
    """
    limit = checked_number("clip_value", clip_value, below=None)

    def clamp(values: Tensor) -> None:
        if limit <= torch.finfo(values.dtype).max:
            values.clamp_(-limit, limit)

    _change(_summed(parameters), clamp)


def _entries(parameter: Any, gradient: Gradient, order: float) -> Any:
    """Numbers that have the gradient's norm. For a sharded table, they are the ranks' own norms."""
    values = gradient.values
    if not is_sparse_shard(parameter, parameter.grad):
        return values.new_zeros(1) if norm_is_zero(gradient, order) else values
    check_own_rows(parameter, gradient.rows, "a gradient")
    shape, mesh = local_part_of(parameter).shape, parameter.device_mesh
    if not shape[0]:  # a rank without rows must leave the norm as it is
        own = values.new_full((1,), math.inf if order < 0 else 0)
    elif norm_is_zero(gradient._replace(shape=shape), order):
        own = values.new_zeros(1)
    else:
        own = torch.linalg.vector_norm(values, order).reshape(1)
    own = own.to(torch.promote_types(parameter.dtype, torch.float32))  # one dtype on all ranks
    norms = [torch.empty_like(own) for _ in range(mesh.size())]
    torch.distributed.all_gather(norms, own, mesh.get_group())
    return torch.cat(norms)


@partial(raising_also, RUNTIME)
def _summed(parameters: Tensor | Iterable[Tensor]) -> list[tuple[Tensor, Gradient]]:
    gradients = []
    for number, parameter in enumerate([parameters] if torch.is_tensor(parameters) else parameters):
        if parameter.grad is not None:
            name = f"the gradient of parameter {number}"
            if is_sharded(grad := cast(Any, parameter.grad)) and any(
                x.is_partial() for x in grad.placements
            ):
                parameter.grad = grad.redistribute(placements=cast(Any, parameter).placements)
            gradient = TENSORS.gradient(parameter.grad, name)
            if gradient.rows is not None and 0 in gradient.values.stride():
                # torch's backward of a sum hands on one expanded number.
                gradient = gradient._replace(values=gradient.values.clone())
            TENSORS.check_writable(TENSORS.local(gradient.values), name)
            gradients.append((parameter, gradient))
    return gradients


def _change(gradients: list[tuple[Tensor, Gradient]], change: Callable[[Tensor], object]) -> None:
    for parameter, (values, rows, shape) in gradients:
        change(TENSORS.local(values))
        old = parameter.grad
        if old is None or old.layout is torch.strided:
            continue
        if rows is None:
            parameter.grad = values.to(old.dtype)
        elif not old.is_sparse or values.data_ptr() != old._values().data_ptr():
            parameter.grad = TORCH.sparse_rows(rows, values.to(old.dtype), shape)
