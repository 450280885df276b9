"""Comparing two 256 MiB tensors."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

import leantensor as lt
from benchmarks.harness import Row, alternate, extra_mib

CHECKS = (lt.assert_close, torch.testing.assert_close)
PEER = "`torch.testing.assert_close`"


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    expected = torch.randn(2**26)
    close = expected * (1 + 1e-7 * torch.randn(2**26))
    for name, actual in (("close", close), ("unrelated", torch.randn(2**26))):
        ours = partial(lt.compare, actual, expected)
        times = alternate(ours, partial(torch.dot, actual, expected))
        work = f"`compare`, 2 × 256 MiB, {name}"
        yield Row(work, "reading both (`torch.dot`)", *times, "ms", 1 / 3, extra_mib(ours), 8)
    yield from _assert_close_speed(close, expected)
    del close, actual, ours
    yield from _assert_close_memory()


def _attempt(check: Callable[..., None], *pair: torch.Tensor) -> None:
    with contextlib.suppress(AssertionError):
        check(*pair, check_dtype=False)


def _assert_close_speed(close: torch.Tensor, expected: torch.Tensor) -> Iterator[Row]:
    ours = partial(lt.assert_close, close, expected)
    times = alternate(ours, partial(torch.dot, close, expected))
    yield Row("`assert_close`, 2 × 256 MiB, passing", "reading both", *times, target=1 / 1.5)
    for name, actual in (("passing", close), ("failing everywhere", expected + torch.randn(2**26))):
        calls = [partial(_attempt, check, actual, expected) for check in CHECKS]
        times = alternate(*calls, rounds=3)
        yield Row(
            f"`assert_close`, 2 × 256 MiB, {name}", PEER, *times, "ms", 30, extra_mib(calls[0]), 8
        )
    small = torch.randn(3, 4)
    calls = [partial(check, small, small.clone()) for check in CHECKS]
    ours_ms, theirs_ms = alternate(*calls, rounds=3000)
    yield Row("`assert_close`, 3 × 4", PEER, ours_ms * 1e3, theirs_ms * 1e3, "µs", target=1)


def _assert_close_memory() -> Iterator[Row]:
    """At ten times the size, 2.5 GiB a side, where torch's temporaries would not fit."""
    for name, first, second in (
        ("float32", torch.float32, torch.float32),
        ("bfloat16", torch.bfloat16, torch.bfloat16),
        ("int64", torch.int64, torch.int64),
        ("float16 and float32", torch.float16, torch.float32),
    ):
        side = math.isqrt(10 * 2**28 // second.itemsize)
        a, b = torch.ones(side, side, dtype=first), torch.ones(side, side, dtype=second)
        views = {name: b}
        if name == "float32":
            views |= {"transposed": b.T, "broadcast": b[:1].expand(side, side)}
        words = [x.view(-1)[: x.numel() // 4 * 4].view(torch.float32) for x in (a, b)]
        for label, view in views.items():
            ours = partial(lt.assert_close, a, view, check_dtype=False)
            times = alternate(ours, lambda words=words: [x.max() for x in words], rounds=1)
            work = f"`assert_close`, 2.5 GiB, {label}"
            yield Row(work, "reading both (`max`)", *times, "ms", None, extra_mib(ours), 8)
        del a, b, views, view, words, ours
