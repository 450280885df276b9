"""Calls so small that Python's share decides: many tables, many parameters, single numbers."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch

import leantensor as lt
from benchmarks.harness import Row, alternate
from leantensor.torch import nn, optim

SIZES, WIDTH = [1000] * 20 + [200_000] * 6, 16
SHAPES = ((128, 1), (2048, 1), (2048, 20))  # the batch, and the ids in a bag
OPTIMISERS = {
    "SGD": (optim.SGD, torch.optim.SGD),
    "Adagrad": (optim.Adagrad, torch.optim.Adagrad),
    "lazy Adam": (partial(optim.Adam, lazy=True), torch.optim.SparseAdam),
}
Step = Callable[[torch.Tensor], None]  # takes [tables, batch * length] ids


def draw(batch: int, length: int) -> list[torch.Tensor]:
    return [torch.stack([torch.randint(size, (batch * length,)) for size in SIZES])]


def trainer(
    forward: Callable[..., torch.Tensor], updater: torch.optim.Optimizer, batch: int
) -> Step:
    upstream = torch.randn(batch, len(SIZES) * WIDTH)

    def step(ids: torch.Tensor) -> None:
        forward(ids).backward(upstream)
        updater.step()
        updater.zero_grad()

    return step


def separate_tables(kind: type, optimiser: Callable, batch: int, length: int) -> Step:
    tables = [kind(size, WIDTH, mode="sum", sparse=True) for size in SIZES]
    offsets = torch.arange(batch) * length
    return trainer(
        lambda ids: torch.cat([x(own, offsets) for x, own in zip(tables, ids, strict=True)], 1),
        optimiser([table.weight for table in tables]),
        batch,
    )


def whole_steps() -> Iterator[Row]:
    for name, (ours, theirs) in OPTIMISERS.items():
        for batch, length in SHAPES:
            times = alternate(
                separate_tables(nn.EmbeddingBag, ours, batch, length),
                separate_tables(torch.nn.EmbeddingBag, theirs, batch, length),
                fresh=partial(draw, batch, length),
                rounds=31 if length == 1 else 7,
            )
            yield Row(f"{name} step, 26 modules, {batch} × {length}", "torch", *times, target=1)


def collections() -> Iterator[Row]:
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as batched
    except (ImportError, OSError) as error:
        print(f"FBGEMM is left out: {error}", file=sys.stderr)
        return
    specs = [(n, WIDTH, batched.EmbeddingLocation.HOST, batched.ComputeDevice.CPU) for n in SIZES]
    for batch, length in SHAPES:
        offsets = torch.arange(len(SIZES) * batch + 1) * length
        upstream = torch.randn(batch, len(SIZES) * WIDTH)
        ours = nn.EmbeddingBagCollection(SIZES, WIDTH, mode="sum", sparse=True)
        theirs = batched.SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=batched.OptimType.EXACT_ADAGRAD
        )
        times = alternate(
            trainer(partial(ours, offsets=offsets), optim.Adagrad(ours.parameters()), batch),
            lambda ids, x=theirs, at=offsets, up=upstream: x(ids, at).backward(up),
            fresh=lambda shape=(batch, length): [draw(*shape)[0].view(-1)],
            rounds=31,
        )
        work = f"Adagrad step, `EmbeddingBagCollection` of 26, {batch} × {length}"
        yield Row(work, "FBGEMM's batched tables", *times, target=1.5)


def tiny_parameters() -> Iterator[Row]:
    for name in ("SGD", "Adagrad", "Adam"):
        steps = []
        for module in (optim, torch.optim):
            parameters = [torch.nn.Parameter(torch.randn(16)) for _ in range(200)]
            for parameter in parameters:
                parameter.grad = torch.randn(16)
            steps.append(getattr(module, name)(parameters, foreach=True).step)
        times = alternate(*steps, rounds=101)
        yield Row(f"{name} update, 200 parameters of 16", "torch, `foreach`", *times, target=1)


def in_microseconds(work: str, peer: str, *contenders: Callable, **options: object) -> Row:
    times = alternate(*contenders, **options)
    return Row(work, peer, *(1e3 * x for x in times), "µs", target=1)


@torch.no_grad()
def lookups() -> Iterator[Row]:
    theirs = torch.nn.Embedding(200_000, 64)
    ours = nn.Embedding(200_000, 64)
    for shape in ((128,), (32, 128), (256, 512)):
        yield in_microseconds(
            f"`Embedding` inference, {' × '.join(map(str, shape))} ids", "torch", ours, theirs,
            fresh=lambda shape=shape: [torch.randint(200_000, shape)], rounds=101,
        )  # fmt: skip


def single_numbers() -> Iterator[Row]:
    for count, segments in ((1000, 100), (10**5, 1000), (10**6, 1000), (10**6, 10**5)):
        values, shuffled = torch.randn(count), torch.randint(segments, (count,))
        for order, ids in (("unsorted", shuffled), ("sorted", shuffled.sort()[0])):
            yield in_microseconds(
                f"`segment_sum`, {count:,} numbers into {segments:,}, {order}",
                "torch `scatter_add_`",
                partial(lt.segment_sum, values, ids, segments),
                lambda n=segments, i=ids, x=values: torch.zeros(n).scatter_add_(0, i, x),
                rounds=51,
            )


def one_giant() -> Iterator[Row]:
    table, ids = torch.rand(1_000_000, 64), torch.randint(1_000_000, (2**18,))
    bags = (partial(lt.embedding_bag, ids.view(n, -1), table, mode="sum") for n in (1, 1024))
    yield Row("`embedding_bag` sum, one bag of 262,144", "ours on 1,024 bags", *alternate(*bags))


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    for part in (whole_steps, collections, tiny_parameters, lookups, single_numbers, one_giant):
        yield from part()
