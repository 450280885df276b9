"""`leantensor.jax` against plain JAX, both jitted."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import leantensor.jax as lj
from benchmarks.harness import Row, alternate, extra_mib

GATHERED, WHERE = "`segment_sum` of gathered rows", "`jnp.where`"
Function = Callable[..., Any]


def race(work: str, peer: str, target: float, pair: tuple[Function, ...], *given: Any) -> Row:
    calls = [lambda f=f: jax.block_until_ready(f(*given)) for f in map(jax.jit, pair)]
    rounds = 201 if "small" in work else 5
    return Row(work, peer, *alternate(*calls, rounds=rounds), "ms", target, extra_mib(calls[0]))


def our_bags(table: Any, ids: Any) -> Any:
    return lj.embedding_bag(ids, table, mode="sum")


def plain_bags(table: Any, ids: Any) -> Any:
    segments = jnp.arange(ids.size) // ids.shape[1]
    return jax.ops.segment_sum(table[ids.ravel()], segments, len(ids), indices_are_sorted=True)


def plain_mean(x: Any, mask: Any) -> Any:
    return jnp.where(mask, x, 0).sum(1) / jnp.maximum(mask.sum(1), 1)


def plain_softmax(x: Any, mask: Any) -> Any:
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, x, -jnp.inf), 1), 0)


def gradients(pair: tuple[Function, ...]) -> tuple[Function, ...]:
    return tuple(jax.grad(lambda *given, f=f: jnp.square(f(*given)).sum()) for f in pair)


def rows() -> Iterator[Row]:
    rng, bags = np.random.default_rng(0), (our_bags, plain_bags)
    table = jnp.asarray(rng.random((10**6, 64), np.float32))
    ids = jnp.asarray(rng.integers(10**6, size=(8192, 32)))
    work = "jitted `embedding_bag`"
    yield race(f"{work}, 8,192 × 32 of 1M × 64", GATHERED, 8, bags, table, ids)
    yield race(f"{work}, its gradient", GATHERED, 1, gradients(bags), table, ids)
    yield race(f"{work}, small: 32 × 32", GATHERED, 1, bags, table, ids[:32])
    del table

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
