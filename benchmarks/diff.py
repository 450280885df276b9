"""`leantensor diff` of two 2 GiB safetensors files, against loading both and reading both."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import MIB, Row, alternate, peak_mib, run

DIFF = """
import sys
from leantensor.cli.main import run_command
assert run_command(["diff", *sys.argv[1:]]) == 0
"""
READ_BOTH = """
import sys
buffer = bytearray(1 << 22)
for path in sys.argv[1:]:
    with open(path, "rb") as stream:
        while stream.readinto(buffer):
            pass
"""
LOAD_BOTH = """
import sys, torch
from safetensors.torch import load_file
torch.testing.assert_close(*map(load_file, sys.argv[1:]))
"""
MOST_MIB = 400


def write_checkpoint(path: Path, mib: int, tensors: int) -> None:
    size = mib * MIB // tensors
    fields = {"dtype": "F32", "shape": [size // 4096, 1024]}
    header = {
        f"w{i}": fields | {"data_offsets": [i * size, (i + 1) * size]} for i in range(tensors)
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    values = np.random.default_rng(0).standard_normal(MIB // 4, np.float32)
    with path.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for _ in range(mib):
            stream.write(values.data)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("a", "b")]
        for path in paths:
            write_checkpoint(path, 2048, tensors=64)
        ours, reading, loading = alternate(
            lambda: run(sys.executable, "-c", DIFF, *paths),
            lambda: run(sys.executable, "-c", READ_BOTH, *paths),
            lambda: run(sys.executable, "-c", LOAD_BOTH, *paths),
            rounds=1,
        )
        work, peer = "`leantensor diff`, 2 × 2 GiB", "`load_file` and torch's `assert_close`"
        yield Row(work, "reading both files", ours, reading)
        yield Row(work, peer, ours, loading)
        peak, theirs = (peak_mib(script, *paths) for script in (DIFF, LOAD_BOTH))
        yield Row(f"{work}, peak memory", peer, peak, theirs, "MiB", None, peak, MOST_MIB)

        peaks = []
        for mib in (2048, 256):
            for path in paths:
                write_checkpoint(path, mib, tensors=1)
            peaks.append(peak_mib(DIFF, *paths))
        large, small = peaks
        work = f"{work} in one tensor, peak memory"
        yield Row(work, "the same at 256 MiB", large, small, "MiB", 0.95, large, MOST_MIB)
