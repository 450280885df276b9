"""Stand-ins for the modules that torch lacks, in its own operations and fit for TorchScript."""

from typing import Any

import torch

Tensor = torch.Tensor


class EmbeddingBags(torch.nn.Module):
    """`EmbeddingBagCollection` as a loop over torch's modules, which can be quantised."""

    def __init__(self, bags: list[torch.nn.EmbeddingBag], features: dict[str, int]) -> None:
        super().__init__()
        self.bags, self.count = torch.nn.ModuleList(bags), len(features)
        self.names, self.tables = list(features), list(features.values())
        self.is_closed = [bag.include_last_offset for bag in bags]

    def __setstate__(self, state: dict[str, Any]) -> None:
        tables = list(range(state["count"]))  # 0.1.0 had one feature for each, and open offsets
        plain = {"names": [*map(str, tables)], "tables": tables, "is_closed": [False] * len(tables)}
        super().__setstate__(plain | state)  # type: ignore[no-untyped-call]

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if not torch.jit.is_scripting() and not isinstance(input, Tensor):  # type: ignore[attr-defined]
            return self._by_name(input, offsets, per_sample_weights)
        if offsets is None:
            offsets = torch.arange(self.count * input.size(1) + 1, device=input.device)
            offsets = offsets * input.size(2)
        ids, batch = input.reshape(-1), (offsets.size(0) - 1) // self.count
        pooled = [input for _ in range(self.count)]
        for table, bag in enumerate(self.bags):
            for feature in range(self.count):
                if self.tables[feature] == table:
                    own = offsets[feature * batch : (feature + 1) * batch + 1]
                    start, stop = int(own[0]), int(own[-1])
                    own = (own if self.is_closed[table] else own[:-1]) - start
                    factors = per_sample_weights
                    if factors is not None:
                        factors = factors.reshape(-1)[start:stop]
                    pooled[feature] = bag(ids[start:stop], own.to(ids.dtype), factors)
        return torch.cat(pooled, 1)

    def _by_name(self, input: Any, offsets: Any, factors: Any) -> Any:
        return {
            name: self.bags[table](input[name], *((x or {}).get(name) for x in (offsets, factors)))
            for name, table in zip(self.names, self.tables, strict=True)
        }


def _kept(input: Tensor, channel: int, mask: Tensor | None, lengths: Tensor | None) -> Tensor:
    """Of the input's shape, but for one channel."""
    keep = torch.ones_like(input.select(channel, 0), dtype=torch.bool)
    if mask is not None:
        keep = keep & (mask != 0)
    if lengths is not None:
        steps = torch.arange(keep.size(1), device=input.device) < lengths.unsqueeze(1)
        keep = keep & steps.reshape(list(steps.shape) + [1] * (keep.dim() - 2))
    return keep.unsqueeze(channel)


class MaskedAvgPool1d(torch.nn.Module):
    channels_last: bool
    keepdim: bool

    def forward(
        self, input: Tensor, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        time = 1 if self.channels_last else 2
        keep, wide = (
            _kept(input, 3 - time, mask, lengths),
            torch.promote_types(input.dtype, torch.float32),
        )
        total = torch.where(keep, input, 0.0).sum(time, keepdim=self.keepdim, dtype=wide)
        return (total / keep.sum(time, keepdim=self.keepdim).clamp(min=1)).to(input.dtype)


class MaskedBatchNorm(torch.nn.Module):
    """Torch's module on the kept positions alone."""

    def __init__(self, norm: torch.nn.BatchNorm1d) -> None:
        super().__init__()
        self.norm = norm

    def forward(
        self, input: Tensor, mask: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        keep, by_position = _kept(input, 1, mask, lengths).squeeze(1), input.movedim(1, -1)
        out = torch.zeros_like(by_position)
        out[keep] = self.norm(by_position[keep])
        return out.movedim(-1, 1)
