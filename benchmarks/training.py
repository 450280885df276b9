"""A whole training step (forward, backward, update) on 8,192 bags of 32 ids."""

import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks.harness import MIB, Row, alternate, extra_mib
from leantensor.torch import nn, optim

ROWS, WIDTH, BAGS, LENGTH = 1_000_000, 64, 8192, 32
OFFSETS = torch.arange(BAGS + 1) * LENGTH
Step = Callable[[torch.Tensor], None]


def trainer(
    table: type[torch.nn.EmbeddingBag],
    optimiser: Callable[..., torch.optim.Optimizer],
    sparse: bool = True,
    rows: int = ROWS,
    bags: int = BAGS,
) -> Step:
    module = table(rows, WIDTH, mode="sum", sparse=sparse)
    updater, upstream = optimiser(module.parameters()), torch.randn(bags, WIDTH)
    offsets = torch.arange(bags) * LENGTH

    def step(ids: torch.Tensor) -> None:
        module(ids, offsets).backward(upstream)
        updater.step()
        updater.zero_grad()

    return step


def fbgemm_adagrad() -> Step | None:
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables
    except (ImportError, OSError) as error:
        print(f"FBGEMM is left out: {error}", file=sys.stderr)
        return None
    specs = [(ROWS, WIDTH, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)]
    module = tables.SplitTableBatchedEmbeddingBagsCodegen(
        specs, optimizer=tables.OptimType.EXACT_ADAGRAD
    )
    upstream = torch.randn(BAGS, WIDTH)
    return lambda ids: module(ids, OFFSETS).backward(upstream)


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    scatter = rng.permutation(ROWS)  # frequent ids are not neighbours
    draws = {
        "uniform": lambda: [torch.randint(ROWS, (BAGS * LENGTH,))],
        "Zipf": lambda: [torch.from_numpy(scatter[rng.zipf(1.1, BAGS * LENGTH) % ROWS])],
    }
    lazy_adam, fused_adam = partial(optim.Adam, lazy=True), partial(torch.optim.Adam, fused=True)
    for work, ours, peer, make_theirs, target in (
        (
            "lazy Adam",
            lazy_adam,
            "`SparseAdam`",
            partial(trainer, torch.nn.EmbeddingBag, torch.optim.SparseAdam),
            12,
        ),
        ("Adagrad", optim.Adagrad, "FBGEMM's fused Adagrad", fbgemm_adagrad, 2),
        (
            "Adam",
            optim.Adam,
            "fused Adam, dense gradient",
            partial(trainer, torch.nn.EmbeddingBag, fused_adam, False),
            2,
        ),
    ):
        if (theirs := make_theirs()) is None:
            continue
        step = trainer(nn.EmbeddingBag, ours)
        for name, draw in draws.items():
            times, (ids,) = alternate(step, theirs, fresh=draw, rounds=21), draw()
            allowed = len(ids.unique()) * (WIDTH * 4 + 8) / MIB + 32
            memory = extra_mib(partial(step, ids))
            yield Row(
                f"{work} step, 1M × 64, {name} ids", peer, *times, "ms", target, memory, allowed
            )
    small, large = (trainer(nn.EmbeddingBag, lazy_adam, rows=n) for n in (ROWS, 10 * ROWS))
    times = alternate(large, small, fresh=draws["uniform"])
    yield Row("lazy Adam step, 10M × 64, same ids", "ours on 1M × 64", *times)
    del large
    many, ids = (
        trainer(nn.EmbeddingBag, lazy_adam, bags=10 * BAGS),
        [draws["Zipf"]()[0] for _ in range(10)],
    )
    large_ms, small_ms = alternate(partial(many, torch.cat(ids)), partial(small, ids[0]), rounds=5)
    yield Row("lazy Adam step, Zipf ids, ten times the bags", "10 × ours", large_ms, 10 * small_ms)
