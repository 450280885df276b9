"""Sum the entries that share an index."""

import numpy as np

from leantensor.arrays.dtypes import Array, DType, kind_of, native
from leantensor.arrays.tables import as_tables
from leantensor.kernels.cpu.groups import Groups, group, is_increasing
from leantensor.kernels.cpu.segment import reduce_segments
from leantensor.kernels.segment_modes import SUM


def coalesce_rows(
    rows: Array, values: Array, limit: int, dtype: DType | None = None
) -> tuple[Array, Array]:
    """Sorted, distinct rows in [0, limit), and their sums. Nothing is copied needlessly."""
    if is_increasing(rows):
        return rows, values
    groups = group(np.ascontiguousarray(rows), limit)
    return groups.ids, sum_groups(values, groups, dtype)


def is_summable(dtype: DType) -> bool:
    """Whether the segment kernel takes it."""
    return dtype.kind in "iu" or (kind_of(dtype) == "float" and dtype.itemsize in (2, 4, 8))


def sum_groups(
    values: Array, groups: Groups, dtype: DType | None = None, out: Array | None = None
) -> Array:
    """Each group's entries, added in their original order."""
    if out is None:
        out = np.empty((len(groups.starts), *values.shape[1:]), dtype or native(values.dtype))
    if is_summable(values.dtype):
        for result, table in as_tables(out, values) if out.size else ():
            reduce_segments(result, table, groups.carried, groups.starts, None, SUM)
    elif len(out):
        with np.errstate(all="ignore"):
            np.add.reduceat(values[groups.carried], groups.starts, axis=0, out=out)
    return out
