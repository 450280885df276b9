"""A matrix product as the plainest loop computes it: term after term, rounding at each."""

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, itemsize, read, write
from leantensor.kernels.cpu.tiles import task_range

_LANES = 8


def plain_product(a: Array, b: Array, dtype: DType) -> Array:
    """`a @ b` of non-empty arrays, with factors, products and sums all in `dtype`."""
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    (rows, depth), width = left.shape[-2:], right.shape[-1]
    if depth != right.shape[-2]:
        raise ValueError(f"cannot multiply the shapes {a.shape} and {b.shape}")
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (
        np.ascontiguousarray(np.broadcast_to(x, (*batch, *x.shape[-2:])), dtype)
        for x in (left, right)
    )
    sums = np.zeros((*batch, rows, width), dtype)
    tasks = count_tasks(sums.nbytes * depth, sums.size // width)
    terms = np.empty((tasks, 8 * _LANES), dtype)
    _multiply(
        tasks, tasks, left, right, sums, terms, sums.size // width, rows, depth, width, _LANES
    )
    return sums.reshape((*batch, *[rows] * (a.ndim > 1), *[width] * (b.ndim > 1)))


@kernel
def _multiply(
    task: int, tasks: int, left: Pointer, right: Pointer, sums: Pointer, terms: Pointer,
    all_rows: int, rows: int, depth: int, width: int, LANES: int,
) -> None:  # fmt: skip
    step, term = itemsize(sums), terms + task * 8 * LANES
    for row in task_range(task, tasks, all_rows):
        for k in range(depth):
            factor, others = left[row * depth + k], right + (row // rows * depth + k) * width
            for start in range(0, width, LANES):
                count, target = width - start, sums + (row * width + start)
                # Going through memory is what rounds a narrow type.
                write(term, step, LANES, read(others + start, step, count, LANES) * factor, LANES)
                added = read(target, step, count, LANES) + read(term, step, LANES, LANES)
                write(target, step, count, added, LANES)
