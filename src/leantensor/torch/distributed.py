"""Tables on several ranks, replicated or sharded, whose gradients stay row-sparse."""

import zlib
from collections import Counter
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from leantensor.arrays.tensors import is_sharded
from leantensor.torch._shards import from_each_rank, shard_by_rows
from leantensor.torch._tables import describe
from leantensor.torch.nn import EmbeddingBagCollection
from leantensor.torch.optim._tensors import TENSORS

__all__ = ["register_sparse_hook", "shard_tables", "sparse_hook"]

Tensor = torch.Tensor
Model = TypeVar("Model", bound=torch.nn.Module)


def shard_tables(model: Model, mesh: DeviceMesh | None = None) -> Model:
    """Shard each `EmbeddingBagCollection` in `model` by rows, in place; return `model`.

    Call it on every rank, on the module that `DistributedDataParallel` is to wrap, and before
    making an optimiser. The weights become DTensors with rank 0's values. If its collection is on
    the meta device, they get new random ones, so that no rank ever holds a whole table.

    Args:
        mesh: The ranks to shard over, along one axis. By default, all of them.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a Module")
    collections = [x for x in model.modules() if isinstance(x, EmbeddingBagCollection)]
    if not collections:
        raise ValueError("model has no EmbeddingBagCollection; it must be one or hold one")
    if any(isinstance(x, DistributedDataParallel) for x in model.modules()):
        raise TypeError("model is wrapped in DistributedDataParallel; shard its tables first")
    stacks: list[Any] = [stack for x in collections if not x._is_sharded for stack in x.stacks]
    owners = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    if any(is_sharded(x.weight) or owners[id(x.weight)] != 1 for x in stacks):
        raise ValueError(
            "a collection's weight is tied, computed or a DTensor already; it must be a plain "
            "parameter of its own"
        )
    if mesh is not None and (not isinstance(mesh, DeviceMesh) or mesh.ndim != 1):
        raise ValueError(f"mesh is {mesh!r}; it must be a DeviceMesh with one axis")
    if stacks and mesh is None:
        if (kind := stacks[0].weight.device.type) == "meta":
            kind = "cuda" if dist.get_backend() == "nccl" else "cpu"
        mesh = init_device_mesh(kind, (dist.get_world_size(),))
    if stacks:
        _check_alike_on_all_ranks(stacks, mesh)
    for stack in stacks:
        whole, stack.weight = stack.weight, shard_by_rows(stack.weight, mesh)
        whole._is_replaced_by_shards = True  # an optimiser that holds it would train nothing
    for collection in collections:
        collection._is_sharded = True
    sharded = {id(x) for collection in collections for x in collection.stacks.parameters()}
    names = [name for name, x in model.named_parameters(remove_duplicate=False) if id(x) in sharded]
    ignored = {*getattr(model, "_ddp_params_and_buffers_to_ignore", ()), *names}
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, sorted(ignored))
    return model


def _check_alike_on_all_ranks(stacks: list[Any], mesh: DeviceMesh | None) -> None:
    own = [
        f"{describe(x._stacked_tables)} {x.weight.dtype} mode={x.mode} "
        f"requires_grad={x.weight.requires_grad}"
        for x in stacks
    ]
    if len(set(from_each_rank(zlib.crc32(str(own).encode()), mesh))) > 1:
        raise ValueError(f"this rank has the tables {own}; every rank must have the same")


def register_sparse_hook(model: DistributedDataParallel) -> DistributedDataParallel:
    """Make `model` average its gradients with `sparse_hook`, in its own process group; return it.

    Call it on every rank, before the first backward pass.
    """
    if not isinstance(model, DistributedDataParallel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a DistributedDataParallel")
    model.register_comm_hook(model.process_group, sparse_hook)
    return model


def sparse_hook(
    process_group: dist.ProcessGroup | None,
    bucket: dist.GradBucket,  # type: ignore[name-defined]  # DDP checks this annotation
) -> torch.futures.Future[Tensor]:
    """A communication hook that averages gradients, and of a sparse one sends only its rows.

    A sparse gradient comes back coalesced, with the same bits on every rank. A dense bucket is
    all-reduced as usual. `process_group` must be the model's; None means the default group.
    """
    gradient = bucket.buffer()
    if not gradient.is_sparse:
        gradient.div_(dist.get_world_size(process_group))  # first, so that half cannot overflow
        work = dist.all_reduce(gradient, group=process_group, async_op=True)
        reduced: torch.futures.Future[Tensor] = work.get_future().then(lambda x: x.value()[0])
        return reduced
    # A future that is told its GPU makes those who wait for it wait for the current stream too.
    averaged: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[gradient.device] if gradient.is_cuda else None
    )
    averaged.set_result(_average_rows(gradient.detach(), process_group))
    return averaged


def _average_rows(gradient: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    own = TENSORS.gradient(gradient, "a gradient")  # each row once, however often it was used
    own_rows, own_values = torch.as_tensor(own.rows), own.values.to(gradient.dtype)
    count = own_rows.new_tensor([len(own_rows)])
    counts = torch.cat(_gather(count, [1] * dist.get_world_size(group), group)).tolist()
    rows_by_rank = _gather(own_rows, counts, group)
    values_by_rank = _gather(own_values, counts, group)

    rows, places = torch.cat(rows_by_rank).unique(return_inverse=True)
    wide = torch.promote_types(gradient.dtype, torch.float32)
    total = own_values.new_zeros((len(rows), *gradient.shape[1:]), dtype=wide)
    # No rank names a row twice, so even a GPU's atomic additions happen in rank order.
    for place, values in zip(places.split(counts), values_by_rank, strict=True):
        total.index_add_(0, place, values.to(wide))
    mean = total.div_(len(counts)).to(gradient.dtype)
    return torch.sparse_coo_tensor(
        rows[None], mean, gradient.shape, is_coalesced=True, check_invariants=False
    )


def _gather(own: Tensor, lengths: list[int], group: dist.ProcessGroup | None) -> list[Tensor]:
    """Each rank's tensor. They travel padded to the longest, as Gloo takes only equal sizes."""
    shape = (max(lengths), *own.shape[1:])
    received = [own.new_empty(shape) for _ in lengths]
    if len(own) < shape[0]:
        padded = own.new_zeros(shape)
        padded[: len(own)] = own
        own = padded
    if own.numel():
        dist.all_gather(received, own.contiguous(), group=group)
    return [each[:length] for each, length in zip(received, lengths, strict=True)]
