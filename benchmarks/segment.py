"""Reducing 8,192 bags of 32 fresh random ids, in turns with PyTorch."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import embedding_bag

import leantensor as lt
from benchmarks.harness import Row, alternate

BAGS, LENGTH = 8192, 32
TABLES = ((2_000_000, 64), (1_000_000, 128), (4_000_000, 16), (10_000, 64))
PEER = "torch `embedding_bag`"


def race(table: torch.Tensor, offsets: torch.Tensor, mode: str, by_ids: bool) -> list[float]:
    count = BAGS * LENGTH
    segment_ids = torch.bucketize(torch.arange(count), offsets, right=True) - 1

    def ours(ids: torch.Tensor) -> object:
        if by_ids:
            return lt.sparse_segment_sum(table, ids, segment_ids, BAGS)
        return lt.embedding_bag(ids, table, offsets, mode=mode)

    return alternate(
        ours,
        lambda ids: embedding_bag(ids, table, offsets, mode=mode),
        fresh=lambda: [torch.randint(len(table), (count,))],
        rounds=60,
    )


def over_tables(work: str, dtype: torch.dtype, mode: str, by_ids: bool = False) -> Iterator[Row]:
    offsets, results = torch.arange(BAGS) * LENGTH, []
    for rows, width in TABLES:
        results.append(race(torch.rand(rows, width).to(dtype), offsets, mode, by_ids))
        yield Row(f"{work}, {rows:,} × {width}", PEER, *results[-1], target=1)
    means = map(statistics.geometric_mean, zip(*results, strict=True))
    yield Row(f"{work}, geometric mean", PEER, *means, target=1.2)


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    yield from over_tables("`embedding_bag` sum", torch.float32, "sum")
    yield from over_tables("`sparse_segment_sum`", torch.float32, "sum", by_ids=True)
    yield from over_tables("`embedding_bag` mean", torch.float32, "mean")
    for mode in ("sum", "mean"):
        yield from over_tables(f"`embedding_bag` {mode}, bfloat16", torch.bfloat16, mode)
    even = torch.arange(BAGS) * LENGTH
    for count, width in ((1_000_000, 1), (1_000_000, 50), (300_000, 300)):
        times = race(torch.rand(count, width), even, "sum", by_ids=False)
        yield Row(f"`embedding_bag` sum, {count:,} × {width}", PEER, *times, target=1)
    table = torch.rand(TABLES[0])
    sizes = [torch.randint(len(table), (n * BAGS, LENGTH)) for n in (10, 1)]
    large, small = alternate(*(partial(lt.embedding_bag, ids, table, mode="sum") for ids in sizes))
    yield Row("`embedding_bag` sum, ten times the bags", "10 × ours", large, 10 * small)
    lengths = torch.distributions.Pareto(1.0, 1.1).sample((BAGS,)).double()
    skewed = ((lengths.cumsum(0) - lengths) / lengths.sum() * BAGS * LENGTH).long()
    times = race(torch.rand(1_000_000, 64), skewed, "sum", by_ids=False)
    yield Row("`embedding_bag` sum, 1,000,000 × 64, Pareto bag lengths", PEER, *times, target=1)
