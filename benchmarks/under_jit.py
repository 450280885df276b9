"""`leantensor.jax` against plain JAX, both jitted."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import leantensor.jax as lj
from benchmarks.harness import MIB, Row, alternate, extra_mib

GATHERED, WHERE = "`segment_sum` of gathered rows", "`jnp.where`"
ROWS, WIDTH = 1_000_000, 32
Function = Callable[..., Any]


def race(work: str, peer: str, target: float, pair: tuple[Function, ...], *given: Any) -> Row:
    calls = [lambda f=f: jax.block_until_ready(f(*given)) for f in map(jax.jit, pair)]
    rounds = 201 if "small" in work else 5
    return Row(work, peer, *alternate(*calls, rounds=rounds), "ms", target, extra_mib(calls[0]))


def our_bags(table: Any, ids: Any, sparse: bool = False) -> Any:
    return lj.embedding_bag(ids, table, mode="sum", sparse=sparse)


def plain_bags(table: Any, ids: Any) -> Any:
    segments = jnp.arange(ids.size) // ids.shape[1]
    return jax.ops.segment_sum(table[ids.ravel()], segments, len(ids), indices_are_sorted=True)


def plain_mean(x: Any, mask: Any) -> Any:
    return jnp.where(mask, x, 0).sum(1) / jnp.maximum(mask.sum(1), 1)


def plain_softmax(x: Any, mask: Any) -> Any:
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, x, -jnp.inf), 1), 0)


def gradients(pair: tuple[Function, ...]) -> tuple[Function, ...]:
    return tuple(jax.grad(lambda *given, f=f: jnp.square(f(*given)).sum()) for f in pair)


def trainer(bags: Function, grad: Function, optimiser: Any, ids: Any) -> tuple[Function, float]:
    """A step on two tables that it keeps, and the MiB of temporaries that XLA gives it."""

    def loss(params: Any, ids: Any) -> Any:
        pooled = [bags(table, own) for table, own in zip(params["tables"], ids, strict=True)]
        return jnp.square(jnp.concatenate(pooled, 1) @ params["head"] - 1).mean()

    def update(params: Any, state: Any, ids: Any) -> Any:
        updates, state = optimiser.update(grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    tables = [jax.random.normal(jax.random.key(n), (ROWS, WIDTH)) for n in range(2)]
    params = {"tables": tables, "head": jnp.ones(2 * WIDTH)}
    kept = [params, optimiser.init(params)]
    compiled = jax.jit(update, donate_argnums=(0, 1)).lower(*kept, ids).compile()

    def step(ids: Any) -> None:
        kept[:] = jax.block_until_ready(compiled(*kept, ids))

    return step, compiled.memory_analysis().temp_size_in_bytes / MIB


def training(rng: np.random.Generator) -> Iterator[Row]:
    for name, batch, length in (("adam", 1024, 8), ("adagrad", 1024, 8), ("adam", 4096, 20)):

        def draw(shape: tuple[int, ...] = (2, batch, length)) -> list[Any]:
            return [jnp.asarray(rng.integers(ROWS, size=shape))]

        optimiser, sparse_bags = getattr(optax, name)(1e-3), partial(our_bags, sparse=True)
        steps, temporaries = zip(
            trainer(sparse_bags, lj.grad, lj.lazy(optimiser), *draw()),
            trainer(plain_bags, jax.grad, optimiser, *draw()),
            strict=True,
        )
        work = f"jitted lazy {name.capitalize()} step, {batch:,} × {length} of two 1M × 32"
        yield Row(work, f"`optax.{name}`", *alternate(*steps, fresh=draw), target=10)
        yield Row(f"{work}, temporaries", f"`optax.{name}`", *temporaries, "MiB")
        del steps


def rows() -> Iterator[Row]:
    rng, bags = np.random.default_rng(0), (our_bags, plain_bags)
    table = jnp.asarray(rng.random((10**6, 64), np.float32))
    ids = jnp.asarray(rng.integers(10**6, size=(8192, 32)))
    work = "jitted `embedding_bag`"
    yield race(f"{work}, 8,192 × 32 of 1M × 64", GATHERED, 8, bags, table, ids)
    yield race(f"{work}, its gradient", GATHERED, 1, gradients(bags), table, ids)
    yield race(f"{work}, small: 32 × 32", GATHERED, 1, bags, table, ids[:32])
    del table
    yield from training(rng)

    x = jnp.asarray(rng.random((64, 512, 384), np.float32))
    mask = jnp.asarray(np.arange(512)[:, None] < rng.integers(51, 513, (64, 1, 1)))
    for name, pair in (
        ("mean", (lambda x, mask: lj.masked.mean(x, mask, 1), plain_mean)),
        ("softmax", (lambda x, mask: lj.masked.softmax(x, mask, 1), plain_softmax)),
    ):
        work = f"jitted masked {name}"
        yield race(f"{work}, 64 × 512 × 384", WHERE, 1, pair, x, mask)
        yield race(f"{work}, its gradient", WHERE, 1, gradients(pair), x, mask)
        yield race(f"{work}, small: 8 × 128 × 64", WHERE, 1, pair, x[:8, :128, :64], mask[:8, :128])
