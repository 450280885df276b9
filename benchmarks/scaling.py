"""Comparing Dask arrays that are larger than the cluster's memory, and starting up."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import leantensor as lt
from benchmarks.harness import Row, alternate, run


def rows() -> Iterator[Row]:

    for work, command in (
        ("`import leantensor`", (sys.executable, "-c", "import leantensor")),
        ("`leantensor --help`", (Path(sys.executable).with_name("leantensor"), "--help")),
    ):
        (ours,) = alternate(partial(run, *command), rounds=5)
        yield Row(work, "half a second", ours, 500, target=1)

    options = {"host": "127.0.0.1", "dashboard_address": None, "memory_limit": "768MiB"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        a, b = (da.arange(2**29, chunks=size).astype(np.float32) for size in (2**22, 3 * 2**20))
        times = alternate(
            partial(lt.assert_close, a, b), lambda: da.allclose(a, b).compute(), rounds=1
        )
        work = "`assert_close`, 2 × 2 GiB in unequal chunks, two workers of 768 MiB"
        yield Row(work, "`dask.array.allclose`", *times)
