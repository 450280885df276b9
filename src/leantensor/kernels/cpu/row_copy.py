"""Copy chosen rows of a table."""

import ctypes
from functools import lru_cache

import numpy as np

from leantensor.arrays.dtypes import INT64, DType
from leantensor.kernels.cpu.base.launch import Prepared, count_tasks, kernel
from leantensor.kernels.cpu.base.memory import CACHE_LINE, Pointer, load, prefetch, store
from leantensor.kernels.cpu.base.vectors import rarely
from leantensor.kernels.cpu.segment import outside
from leantensor.kernels.cpu.tiles import task_range

_BYTES = np.dtype(np.uint8)
_PREFETCH_BYTES = 4096


@lru_cache(maxsize=64)
def prepare_copy(ids: DType, row_bytes: int) -> Prepared:
    """`out[i] = table[ids[i]]`, all contiguous. Its launch gives False on a bad id."""
    lanes = min(CACHE_LINE, 1 << row_bytes.bit_length() - 1)
    variant = _copy_rows.variant((int, INT64, _BYTES, _BYTES, ids, int, int, int, lanes))

    def launch(out: int, table: int, ids: int, rows: int, count: int) -> bool:
        tasks, failed = count_tasks(count * row_bytes, count), ctypes.c_int64()
        words = (ctypes.addressof(failed), out, table, ids, rows, count, row_bytes, lanes)
        variant.launch(tasks, tasks, *words)
        return not failed

    return Prepared(variant, launch)


@kernel
def _copy_rows(
    task: int, tasks: int, failed: Pointer, out: Pointer, table: Pointer, ids: Pointer,
    rows: int, count: int, width: int, LANES: int,
) -> None:  # fmt: skip
    distance = max(2, min(32, _PREFETCH_BYTES // width))
    for position in task_range(task, tasks, count):
        row = ids[position]
        if rarely(outside(row, rows)):
            failed[0] = 1
            return
        source, target = table + row * width, out + position * width
        coming = table + ids[min(position + distance, count - 1)] * width
        for start in range(0, width, LANES):
            column = min(start, width - LANES)  # the last vector overlaps the one before it
            store(target + column, load(source + column, LANES))
            prefetch(coming + column)
        prefetch(coming + (width - 1))
