"""Masked operations on 256 × 512 × 384 float32, with about 55% of the time steps kept."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.harness import MIB, Row, alternate, extra_mib
from leantensor import masked

BATCH, TIME, CHANNELS = 256, 512, 384
PEER = "`torch.compile`"
Tensor = torch.Tensor


def plain_mean(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    return torch.where(mask, x, 0).sum(axis) / mask.sum(axis).clamp(min=1)


def plain_softmax(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    return torch.where(mask, x.masked_fill(~mask, -torch.inf).softmax(axis), 0)


def plain_batch_norm(x: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, axis: int) -> Tensor:
    others, count = (0, 3 - axis), mask.sum()
    centred = torch.where(mask, x - torch.where(mask, x, 0).sum(others, keepdim=True) / count, 0)
    scale = (centred.square().sum(others, keepdim=True) / count + 1e-5).rsqrt()
    return torch.where(mask, centred * scale * weight.view_as(scale) + bias.view_as(scale), 0)


def our_batch_norm(x: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, axis: int) -> Tensor:
    return masked.batch_norm(x, mask, None, None, weight, bias, axis=axis, training=True)


def race(work: str, target: float, result_mib: float, *calls: Callable[[], object]) -> Row:
    times = alternate(*calls, rounds=7)
    return Row(work, PEER, *times, "ms", target, extra_mib(calls[0]), result_mib + 8)


def with_layout(layout: str, x: Tensor, mask: Tensor, time: int, target: float) -> Iterator[Row]:
    size = x.nbytes / MIB
    calls = (
        partial(f, x, mask, time) for f in (masked.mean, torch.compile(plain_mean, dynamic=False))
    )
    yield race(f"masked mean over time, {layout}", target, 0, *calls)
    calls = (
        partial(f, x, mask, time)
        for f in (masked.softmax, torch.compile(plain_softmax, dynamic=False))
    )
    yield race(f"masked softmax over time, {layout}", 1, size, *calls)

    leaves = [z.detach().requires_grad_() for z in (x, torch.rand(CHANNELS), torch.rand(CHANNELS))]
    upstream = torch.randn_like(x)

    def step(function: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(
            function(leaves[0], mask, *leaves[1:], 3 - time), leaves, upstream
        )

    calls = (
        partial(step, f) for f in (our_batch_norm, torch.compile(plain_batch_norm, dynamic=False))
    )
    yield race(f"masked batch norm, forward and backward, {layout}", target, 2 * size, *calls)


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    mask = torch.arange(TIME) < torch.randint(TIME // 10, TIME + 1, (BATCH, 1))
    yield from with_layout(
        "channels last", torch.randn(BATCH, TIME, CHANNELS), mask[:, :, None], 1, 1.5
    )
    yield from with_layout(
        "channels first", torch.randn(BATCH, CHANNELS, TIME), mask[:, None], 2, 1
    )

    x, masks = torch.ones(10 * BATCH, TIME, CHANNELS), mask.repeat(10, 1)[:, :, None]
    large, small = alternate(
        *(partial(masked.mean, x[:n], masks[:n], 1) for n in (10 * BATCH, BATCH))
    )
    yield Row("masked mean, ten times the batch", "10 × ours", large, 10 * small)
    del x

    rng = np.random.default_rng(0)
    scores, truth = rng.random(10**7, np.float32), rng.random(10**7) < 0.3
    thresholds = np.linspace(0, 1, 200, dtype=np.float32)
    ours = partial(masked.confusion_counts, truth, scores, thresholds)
    times = alternate(
        ours, lambda: np.bincount(np.searchsorted(thresholds, scores) * 2 + truth), rounds=3
    )
    work = "confusion counts, 10M samples, 200 thresholds"
    yield Row(work, "`searchsorted` and `bincount`", *times, "ms", 3, extra_mib(ours), 8)
