"""The standard operations on tensors, spelled so that both ONNX exporters take them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from leantensor.arrays.torch_internals import is_tracing
from leantensor.dispatch.standard import Standard, trailing
from leantensor.dispatch.torch_modes import torch_is_watching


class TorchStandard(Standard):
    def constant(self, x: Any) -> Any:
        return x.detach()

    def cast(self, x: Any, dtype: str) -> Any:
        wanted = getattr(torch, dtype)
        return x if x.dtype == wanted else x.to(wanted)

    def full(self, shape: Sequence[Any], value: float, model: Any) -> Any:
        return torch.full(shape, value, dtype=model.dtype, device=model.device)

    def arange(self, count: Any, model: Any) -> Any:
        return torch.arange(count, device=model.device)

    def integers(self, values: Sequence[int], model: Any) -> Any:
        if model.is_cpu or torch_is_watching():
            return torch.tensor(values, device=model.device)
        return _on_device(tuple(values), model.device)

    def concatenate(self, parts: Sequence[Any]) -> Any:
        return torch.cat(list(parts))

    def sum(self, x: Any, axes: Sequence[int]) -> Any:
        return x.sum(list(axes), keepdim=True) if axes else x  # torch takes none to mean all

    def max(self, x: Any, axes: Sequence[int]) -> Any:
        return x.amax(list(axes), keepdim=True) if axes else x

    def squeeze(self, x: Any, axes: Sequence[int]) -> Any:
        for axis in sorted(axes, reverse=True):  # the TorchScript exporter takes one at a time
            x = x.squeeze(axis)
        return x

    def at_least(self, x: Any, lowest: int) -> Any:
        return x.clone() if lowest <= 0 and not x.dtype.is_signed else x.clamp(min=lowest)

    def size_from(self, x: Any) -> Any:
        # In a trace a size is a tensor, and a number would be frozen.
        if not torch.compiler.is_compiling() and is_tracing():
            return x.reshape(())
        size = x.item()
        torch._check(size >= 0)
        return size

    def take(self, table: Any, ids: Any, sparse: bool = False, frozen: int = -1) -> Any:
        if table.ndim == 2:
            return torch.embedding(table, ids, frozen, False, sparse)
        rows = torch.embedding(table.unsqueeze(-1).flatten(1), ids, frozen)
        return rows.reshape((*ids.shape, *table.shape[1:]))

    def take_along(self, values: Any, positions: Any) -> Any:
        return values.gather(0, positions)

    def scatter(self, kind: str, values: Any, ids: Any, count: Any, start: float) -> Any:
        out = self.full((count, *values.shape[1:]), start, values)
        places = trailing(ids, values.ndim).expand_as(values)
        if kind == "sum":
            return out.scatter_add(0, places, values)
        return out.scatter_reduce(0, places, values, f"a{kind}")


@cache
def _on_device(values: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Copied once, as a copy blocks and a CUDA graph cannot capture it."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


STANDARD = TorchStandard(torch)
