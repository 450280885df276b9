"""Timing, memory measurement, and the rows that benchmarks report."""

import ctypes
import gc
import importlib
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

MIB = 2**20


@dataclass
class Row:
    work: str
    peer: str
    ours: float
    theirs: float
    unit: str = "ms"
    target: float | None = None  # the least ratio that was aimed for
    extra_mib: float | None = None
    most_mib: float | None = None
    compile_seconds: float = 0.0

    @property
    def ratio(self) -> float:
        """Above 1, we are faster or smaller."""
        return self.theirs / self.ours

    @property
    def met(self) -> bool:
        fast = self.target is None or self.ratio >= self.target
        return fast and (self.most_mib is None or (self.extra_mib or 0) <= self.most_mib)


def run_suite(suite: str) -> list[Row]:
    """Its rows, each with the time that it spent compiling kernels in this process."""
    from leantensor.kernels.cpu.base import patience
    from leantensor.kernels.cpu.base.launch import Kernel

    patience.CALLS = 0  # as after a program's first calls, which the suite `cold_start` times
    spent, find_code = [], Kernel._code

    def timed(*arguments: Any) -> bytes:
        start = time.perf_counter()
        code = find_code(*arguments)
        spent.append(time.perf_counter() - start)
        return code

    Kernel._code = timed
    rows = []
    for row in importlib.import_module(f"benchmarks.{suite}").rows():
        rows.append(replace(row, compile_seconds=sum(spent)))
        spent.clear()
    return rows


def alternate(
    *contenders: Callable[..., object],
    fresh: Callable[[], Sequence[Any]] = tuple,
    rounds: int = 15,
) -> list[float]:
    """Each one's median milliseconds. Calls take turns, each on `fresh` arguments."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, taken in zip(contenders, times, strict=True):
            arguments = fresh()
            start = time.perf_counter()
            contender(*arguments)
            taken.append((time.perf_counter() - start) * 1e3)
    return [statistics.median(taken[1:]) for taken in times]  # the first round compiles


def _status_mib(field: str, status: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", status)[-1]) / 1024


def extra_mib(job: Callable[[], object]) -> float:
    """How far a warm call raises this process's resident memory at its peak. Linux only."""
    job()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would hide what the call takes
    status = Path("/proc/self/status")
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_mib("VmRSS", status.read_text())
    job()
    return max(0.0, _status_mib("VmHWM", status.read_text()) - before)


def peak_mib(script: str, *arguments: object) -> float:
    """The peak resident memory of a new Python process, mapped pages included."""
    report = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
    return _status_mib("VmHWM", run(sys.executable, "-c", report + script, *arguments))


def run(*command: object, allowed: Sequence[int] = (0,)) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode not in allowed:
        raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout
