"""The audit of a large model, and of many sets on a cluster."""

import os
import time
from collections.abc import Iterator

from distributed import Client, LocalCluster

import leantensor as lt
from benchmarks.audit import tree_peak_mib
from benchmarks.harness import Row
from benchmarks.models import minilm, token_inputs
from benchmarks.zoo.seeded import chain, decoder

_AUDIT = "import sys, leantensor as lt; assert lt.audit(sys.argv[1]).verdict == 'clean'"


def rows() -> Iterator[Row]:
    seconds, peak = {}, 0.0
    for size in (1, 1, 8):  # The first compiles the kernels.
        path, start = decoder(size), time.perf_counter()
        peak = tree_peak_mib(_AUDIT, path)
        seconds[size] = time.perf_counter() - start
    work = "`audit`, a decoder with 8 GiB of weights"
    yield Row(f"{work}, time", "8 times one with 1 GiB", seconds[8], 8 * seconds[1], "s")
    yield Row(f"{work}, peak memory", "its weights", peak, 8 * 1024, "MiB", 1 / 1.3)
    _, short, long = map(_on_a_chain, (500, 2_000, 16_000))
    yield Row("`audit`, a chain of 16,000 nodes", "8 times one of 2,000", long, 8 * short, "s")
    yield Row(
        "`audit --scheduler`, MiniLM, 12 sets, two workers",
        "one worker",
        *map(_on_workers, (2, 1)),
        "s",
    )


def _on_a_chain(nodes: int) -> float:
    model, start = chain(nodes), time.perf_counter()
    lt.audit(model).raise_if_failed()
    return time.perf_counter() - start


def _on_workers(count: int) -> float:
    """Each worker has one core to itself, as if it were a machine."""
    sets, backend = [token_inputs(2, 60 + at) for at in range(12)], "onnxruntime:threads=1"
    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(n_workers=count, **options) as cluster, Client(cluster) as client:
        for address, core in zip(client.nthreads(), os.sched_getaffinity(0), strict=False):
            client.run(os.sched_setaffinity, 0, [core], workers=[address])
        lt.audit(minilm(), sets[:2], backend=backend, scheduler=client)
        start = time.perf_counter()
        lt.audit(minilm(), sets, backend=backend, scheduler=client).raise_if_failed()
        return time.perf_counter() - start
