"""Masked sweeps and class histograms in plain torch operations."""

from collections.abc import Sequence
from typing import Any

import torch

from leantensor.arrays.blocks import Block, blocks
from leantensor.kernels.masked_formulas import Formula, MaskedFunctions

Tensor = torch.Tensor
CHUNK_ELEMENTS = 2**19
_FUNCTIONS = MaskedFunctions(torch.exp, torch.where)


def _part(tensor: Any, block: Block) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor
    return tensor[
        tuple(x if n != 1 else slice(None) for x, n in zip(block, tensor.shape, strict=True))
    ]


def sweep(
    formula: Formula, shape: tuple[int, ...], axes: tuple[int, ...], mask: Tensor,
    x: Tensor | None = None, y: Tensor | None = None, statistics: Sequence[Any] = (),
    *, out: Tensor | None = None, fill: float = 0, work: torch.dtype = torch.float64,
) -> list[Tensor]:  # fmt: skip
    """As `kernels.cpu.masked.sweep`."""
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    start = -torch.inf if formula.takes_maximum else 0
    summed = torch.int64 if formula.in_integers else torch.float64
    totals = [mask.new_full(kept, start, dtype=summed) for _ in range(formula.terms)]
    for block in blocks(shape, CHUNK_ELEMENTS):
        parts = (_part(z, block) for z in (x, y, *statistics))
        a, b, *known = (z.to(work) if isinstance(z, Tensor) else z for z in parts)
        keep = (_part(mask, block) != 0).expand([axis.stop - axis.start for axis in block])
        result = formula.compute(a, b, tuple(known), _FUNCTIONS)
        if out is not None:
            out[block] = torch.where(keep, result.to(out.dtype), out.new_full((), fill))
            continue
        for total, term in zip(totals, result, strict=True):
            terms, slots = torch.where(keep, term, start).to(summed), _part(total, block)
            if formula.takes_maximum:
                torch.maximum(slots, terms.amax(axes, keepdim=True) if axes else terms, out=slots)
            else:
                slots += terms.sum(axes, keepdim=True) if axes else terms
    return totals


def class_histograms(
    truth: Tensor, scores: Tensor, mask: Tensor | None, weights: Tensor | None, thresholds: Tensor
) -> Tensor:
    """As `kernels.cpu.histogram.class_histograms`."""
    bins = len(thresholds) + 1
    histograms = scores.new_zeros(2 * bins, dtype=torch.int64 if weights is None else torch.float64)
    for block in blocks(scores.shape, CHUNK_ELEMENTS):
        values = scores[block].double().contiguous()
        slots = torch.bucketize(values, thresholds).where(~values.isnan(), 0) + bins * (
            truth[block] != 0
        )
        share = histograms.new_ones(()) if weights is None else _part(weights, block).double()
        share = share if mask is None else share.where(_part(mask, block) != 0, 0)
        histograms.index_add_(0, slots.reshape(-1), share.expand_as(slots).reshape(-1))
    return histograms.view(2, bins)
