"""Parameters that are DTensors, as under FSDP2: each rank updates its own part."""

from typing import Any

import torch

from leantensor.arrays.tensors import is_sharded


def local_part(model: Any, tensor: Any, name: str) -> torch.Tensor:
    """This rank's part of `tensor`, which has `model`'s shape, cut as `model` is."""
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = model.device_mesh, model.placements
    if tensor.shape != model.shape or (is_sharded(tensor) and tensor.device_mesh != mesh):
        raise ValueError(f"{name} must have its DTensor parameter's shape and device mesh")
    if not is_sharded(tensor):  # every rank has the whole of it
        tensor = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    elif tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    own: torch.Tensor = tensor.to_local()
    return own.wait() if hasattr(own, "wait") else own


def sharded_like(parameter: Any, own: torch.Tensor) -> Any:
    """A state, from this rank's part. It has the parameter's shape, or one number for each row."""
    from torch.distributed.tensor import DTensor

    shape, placements = parameter.shape[: own.ndim], parameter.placements
    if any(x.is_partial() or getattr(x, "dim", -1) >= own.ndim for x in placements):
        raise ValueError(
            f"a parameter has the placements {placements}; it must be replicated or sharded, and "
            "for RowwiseAdagrad only along its first axis"
        )
    steps = parameter.stride() if own.ndim == parameter.ndim else (1,)
    return DTensor.from_local(own, parameter.device_mesh, placements, shape=shape, stride=steps)
