"""The Triton kernels against torch on a CUDA device, timed with CUDA events."""

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import embedding_bag

import leantensor as lt
from benchmarks.masked import plain_mean
from benchmarks.training import BAGS, LENGTH, ROWS, WIDTH
from leantensor.torch import nn, optim

# The work, our milliseconds and torch's, the bytes that must move, and the target.
Result = tuple[str, list[float], int, str]


def timed(*calls: Callable[..., object], fresh: Callable[[], Sequence[Any]] = tuple) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(33):
        for call, taken in zip(calls, times, strict=True):
            arguments = fresh()
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            call(*arguments)
            end.record()
            end.synchronize()
            taken.append(start.elapsed_time(end))
    return [statistics.median(taken[3:]) for taken in times]  # the first rounds compile


def results() -> Iterator[Result]:
    offsets, table = torch.arange(BAGS) * LENGTH, torch.randn(ROWS, 128)

    def draw() -> list[torch.Tensor]:
        return [torch.randint(ROWS, (BAGS * LENGTH,))]

    theirs = partial(embedding_bag, weight=table, offsets=offsets, mode="sum")
    for check in (True, False):
        ours = partial(
            lt.embedding_bag, weight=table, offsets=offsets, mode="sum", check_indices=check
        )
        moved = BAGS * (LENGTH + 1) * table[0].nbytes
        yield (
            f"segment sum, width 128, {check=}",
            timed(ours, theirs, fresh=draw),
            moved,
            "1.2×, 70%",
        )

    upstream = torch.randn(BAGS, WIDTH)

    def step(module: torch.nn.Module, optimiser: torch.optim.Optimizer, ids: torch.Tensor) -> None:
        module(ids, offsets).backward(upstream)
        optimiser.step()
        optimiser.zero_grad()

    steps = []
    for library, make in ((nn, partial(optim.Adam, lazy=True)), (torch.nn, torch.optim.SparseAdam)):
        module = library.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True)
        steps.append(partial(step, module, make(module.parameters())))
    # The forward pass reads each id's row; a touched row's gradient and three arrays go both ways.
    moved = (BAGS * LENGTH + 8 * len(draw()[0].unique())) * WIDTH * 4
    yield "lazy Adam step", timed(*steps, fresh=draw), moved, "5×"

    a = torch.randn(2**26)
    checks = (partial(f, a, a.clone()) for f in (lt.assert_close, torch.testing.assert_close))
    yield "assert_close, 2 × 256 MiB", timed(*checks), 2 * a.nbytes, "5×"

    x, mask = (
        torch.randn(256, 512, 384),
        (torch.arange(512) < torch.randint(51, 513, (256, 1)))[..., None],
    )
    means = (partial(f, x, mask, 1) for f in (lt.masked.mean, torch.compile(plain_mean)))
    yield "masked mean, against torch.compile", timed(*means), int(mask.sum()) * 384 * 4, "1×"


def main() -> None:
    if not torch.cuda.is_available():
        print("No CUDA device was found, so nothing was measured.")
        sys.exit()
    torch.set_default_device("cuda")
    source = torch.zeros(2**28)
    (copy_ms,) = timed(partial(torch.empty_like(source).copy_, source))
    bandwidth = 2 * source.nbytes / copy_ms
    print(f"{torch.cuda.get_device_name()}, copying at {bandwidth / 1e6:,.0f} GB/s\n")
    print("| Work | Ours | torch | Ratio | Share of bandwidth | Target |\n" + "|---" * 6 + "|")
    for work, (ours, theirs), moved, target in results():
        share = moved / ours / bandwidth
        times = f"{ours:.3f} ms | {theirs:.3f} ms | {theirs / ours:.2f}×"
        print(f"| {work} | {times} | {share:.0%} | {target} |")


if __name__ == "__main__":
    main()
