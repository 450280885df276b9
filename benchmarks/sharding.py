"""A sharded collection on Gloo processes of one thread each: a rank's memory, and a whole step."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import Row, alternate, extra_mib
from leantensor.torch import nn, optim
from leantensor.torch.distributed import register_sparse_hook, shard_tables

TABLES, ROWS, WIDTH = 26, 100_000, 64
SHAPES = ((128, 1), (2048, 1), (2048, 20))  # a rank's batch, and the ids in a bag
Step = Callable[[torch.Tensor], None]


def trainer(tables: torch.nn.Module) -> Step:
    optimiser = optim.Adagrad(tables.parameters())

    def step(ids: torch.Tensor) -> None:
        pooled = tables(ids)
        pooled.backward(pooled.detach())
        optimiser.step()
        optimiser.zero_grad()

    return step


def collection(rows: int = ROWS, device: str = "cpu") -> nn.EmbeddingBagCollection:
    return nn.EmbeddingBagCollection([rows] * TABLES, WIDTH, mode="sum", sparse=True, device=device)


def torchrec_trainer() -> Step | None:
    """Sharded as its planner chooses, with Adagrad fused into the backward pass."""
    try:
        import torchrec
        from torchrec.distributed.model_parallel import DistributedModelParallel
        from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    except (ImportError, OSError) as error:
        print(f"TorchRec is left out: {error}", file=sys.stderr)
        return None
    names = [f"t{number}" for number in range(TABLES)]
    configs = [
        torchrec.EmbeddingBagConfig(ROWS, WIDTH, name, feature_names=[name]) for name in names
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 1e-2})
    sharded = DistributedModelParallel(tables, device=torch.device("cpu"))

    def step(ids: torch.Tensor) -> None:
        lengths = torch.full((ids.shape[0] * ids.shape[1],), ids.shape[2], dtype=torch.int32)
        pooled = sharded(torchrec.KeyedJaggedTensor(names, ids.view(-1), lengths=lengths)).values()
        pooled.backward(pooled.detach())

    return step


def memory(is_sharded: bool) -> float:
    """The peak while the tables are made and take three steps."""
    sizes = iter((100, ROWS))  # the first run only warms up

    def train() -> None:
        rows = next(sizes)
        step = trainer(shard_tables(collection(rows, "meta")) if is_sharded else collection(rows))
        for _ in range(3):
            step(torch.randint(rows, (TABLES, 512, 1)))

    return extra_mib(train)


def steps() -> list[Row]:
    ours = trainer(shard_tables(collection(device="meta")))
    replicated = trainer(register_sparse_hook(DistributedDataParallel(collection())))
    peers = {"TorchRec": torchrec_trainer(), "ours under DDP": replicated}
    peers = {name: step for name, step in peers.items() if step}
    found = []
    for shape in SHAPES:

        def fresh(shape: tuple[int, int] = shape) -> list[torch.Tensor]:
            ids = torch.randint(ROWS, (TABLES, *shape))
            dist.barrier()
            return [ids]

        own, *times = alternate(ours, *peers.values(), fresh=fresh, rounds=11)
        work = f"Adagrad step on 2 ranks, {shape[0]:,} × {shape[1]} each"
        found += [Row(work, x, own, time, target=1) for x, time in zip(peers, times, strict=True)]
    return found


def _as_rank(rank: int, ranks: int, store: str, job: Callable[..., Any], *given: Any) -> Any:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    result = job(*given)
    dist.barrier()
    dist.destroy_process_group()
    return result


def on_ranks(ranks: int, job: Callable[..., Any], *given: Any) -> list[Any]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        store = (Path(folder) / "store").as_uri()
        futures = [pool.submit(_as_rank, x, ranks, store, job, *given) for x in range(ranks)]
        return [future.result() for future in futures]


def rows() -> Iterator[Row]:
    (whole,) = on_ranks(1, memory, False)
    for ranks in (2, 3, 4):
        largest, work = max(on_ranks(ranks, memory, True)), f"peak memory of a rank among {ranks}"
        yield Row(work, "one process", largest, whole, "MiB", 0.9 * ranks)
    yield from on_ranks(2, steps)[0]
