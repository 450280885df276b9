"""Comparing two 256 MiB tensors."""

from collections.abc import Iterator
from functools import partial

import torch

import leantensor as lt
from benchmarks.harness import Row, alternate, extra_mib


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    expected = torch.randn(2**26)
    close = expected * (1 + 1e-7 * torch.randn(2**26))
    for name, actual in (("close", close), ("unrelated", torch.randn(2**26))):
        ours = partial(lt.compare, actual, expected)
        times = alternate(ours, partial(torch.dot, actual, expected))
        work = f"`compare`, 2 × 256 MiB, {name}"
        yield Row(work, "reading both (`torch.dot`)", *times, "ms", 1 / 3, extra_mib(ours), 8)
