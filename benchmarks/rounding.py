"""What `rounding="stochastic"` costs a bfloat16 table, and how well that table then learns."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness import Row, alternate
from leantensor.torch import nn, optim

ROWS, BAGS, LENGTH = 1_000_000, 8192, 32
MOST_COST = 1.15


def step(
    table: nn.EmbeddingBag, optimiser: torch.optim.Optimizer, upstream: torch.Tensor
) -> Callable[[torch.Tensor], None]:
    def run(ids: torch.Tensor) -> None:
        optimiser.zero_grad()
        table(ids).backward(upstream)
        optimiser.step()

    return run


def times() -> Iterator[Row]:
    """Both roundings update the same table and state, so that their memory lies alike."""
    for name, width, lazy in (
        ("AdamW", 64, True), ("AdamW", 16, True), ("AdamW", 64, False), ("SGD", 64, True),
        ("RowwiseAdagrad", 64, True),
    ):  # fmt: skip
        table = nn.EmbeddingBag(ROWS, width, mode="sum", sparse=True, dtype=torch.bfloat16)
        pair = [
            getattr(optim, name)(table.parameters(), lazy=lazy, rounding=rounding)
            for rounding in ("stochastic", "nearest")
        ]
        pair[1].state = pair[0].state
        upstream = torch.randn(BAGS, width).bfloat16()
        whole = alternate(
            *(step(table, x, upstream) for x in pair),
            fresh=lambda: [torch.randint(ROWS, (BAGS, LENGTH))],
            rounds=31,
        )
        work = f"{'lazy ' * (lazy and name == 'AdamW')}{name}, 1M × {width}"
        yield Row(f"{work}, whole step", "nearest", *whole, target=1 / MOST_COST)
        alone = alternate(*(x.step for x in pair), rounds=31)
        yield Row(f"{work}, update alone", "nearest", *alone, target=1 / MOST_COST)


def held_out_loss(dtype: torch.dtype, rounding: str, steps: int) -> tuple[float, float]:
    """Of a click model on labels that another one draws, and the share of weights that moved."""
    torch.manual_seed(0)
    sizes, batch = [1000] * 8, 1024
    teacher, head = nn.EmbeddingBagCollection(sizes, 1), torch.nn.Linear(8 * 16, 1)
    tables = nn.EmbeddingBagCollection(sizes, 16, sparse=True).bfloat16().to(dtype)
    start = tables.stacks[0].weight.clone()
    optimiser = optim.AdamW([*tables.parameters(), *head.parameters()], rounding=rounding)

    def loss(count: int) -> torch.Tensor:
        ids = torch.randint(sizes[0], (8, count, 1))
        clicks = teacher(ids).detach().sum(1).sigmoid().bernoulli()
        scores = head(tables(ids).float())[:, 0]
        return torch.nn.functional.binary_cross_entropy_with_logits(scores, clicks)

    for _ in range(steps):
        optimiser.zero_grad()
        loss(batch).backward()
        optimiser.step()
    return loss(200 * batch).item(), (tables.stacks[0].weight != start).double().mean().item()


def losses() -> Iterator[Row]:
    for steps in (100, 500, 2000):
        run = partial(held_out_loss, steps=steps)
        exact, _ = run(torch.float32, "nearest")
        for rounding, target in (("stochastic", 0.99), ("nearest", None)):
            loss, moved = run(torch.bfloat16, rounding)
            work = f"loss after {steps:,} steps, {rounding}: {moved:.0%} of weights moved"
            yield Row(work, "float32", 1e3 * loss, 1e3 * exact, "millinats", target)


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    yield from times()
    yield from losses()
