"""The processor time of first calls in a new process, with an empty kernel cache and a full one."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
EXAMPLE = re.findall(r"```python\n(import torch\n.*?)```", README, re.DOTALL)[0]
SEVEN_DTYPES = """
for name in ("float16", "bfloat16", "float32", "float64", "int64", "bool", "complex64"):
    values = torch.randn(32, 32).to(getattr(torch, name))
    assert_close(values, values.clone())
"""
SMALL_TABLES = """
import itertools
floats, integers = (torch.float32, torch.float64), (torch.int32, torch.int64)
cases = itertools.product(floats, integers, ("sum", "mean", "max"), (2, 5, 16), (None, 1))
for dtype, ids, mode, width, padding in cases:
    bag = nn.EmbeddingBag(10, width, mode=mode, padding_idx=padding, dtype=dtype)
    bag(torch.tensor([3, 1, 4, 1], dtype=ids), torch.tensor([0, 2], dtype=ids)).sum().backward()
"""
_TIMED = """
import time, torch, torch._dynamo
start = time.process_time()
{}
print(time.process_time() - start)
"""


def seconds(script: str, cache: str) -> float:
    """After PyTorch's imports, which any of its optimisers would make, and with ours."""
    environment = os.environ | {"LEANTENSOR_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", _TIMED.format(script)]
    return float(subprocess.check_output(command, env=environment))


def cold_and_warm(script: str) -> tuple[float, float]:
    pairs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            pairs.append((seconds(script, cache), seconds(script, cache)))
    cold, warm = map(statistics.median, zip(*pairs, strict=True))
    return cold, warm


def rows() -> Iterator[Row]:
    for work, script in (
        ("the README's example", EXAMPLE),
        ("`assert_close`, seven dtypes", f"from leantensor import assert_close{SEVEN_DTYPES}"),
        ("72 kinds of small `EmbeddingBag`", f"from leantensor.torch import nn{SMALL_TABLES}"),
    ):
        yield Row(work, "a full cache", *cold_and_warm(script), unit="s")
