"""Two 20,000 × 20,000 float32 operands of 2M entries each, sorted on both sides."""

import operator
from collections.abc import Iterator
from functools import partial

import numpy as np
import scipy.sparse

import leantensor as lt
from benchmarks.harness import Row, alternate, extra_mib

SIDE, ENTRIES = 20_000, 2_000_000


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    theirs = [
        scipy.sparse.random_array(
            (SIDE, SIDE), density=ENTRIES / SIDE**2, format="csr", dtype=np.float32, rng=rng
        )
        for _ in range(2)
    ]
    ours = [lt.SparseTensor.from_scipy(matrix) for matrix in theirs]
    for name, function in (("add", operator.add), ("multiply", operator.mul)):
        call = partial(function, *ours)
        times = alternate(call, partial(function, *theirs))
        yield Row(f"sparse {name}, 2M entries", "SciPy CSR", *times, "ms", 1.2, extra_mib(call))
    vast = [lt.SparseTensor(x.indices * 50_000, x.values, (10**9, 10**9)) for x in ours]
    times = alternate(partial(operator.add, *vast), partial(operator.add, *ours))
    yield Row("sparse add, shape 10⁹ × 10⁹", "ours on 20,000 × 20,000", *times)
    dense = rng.random((SIDE, 64), np.float32)
    times = alternate(lambda: ours[0] @ dense, lambda: theirs[0] @ dense)
    yield Row("sparse @ dense, 64 columns", "SciPy CSR", *times)
