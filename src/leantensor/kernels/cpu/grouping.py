"""Sort entries by segment."""

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.kernels.cpu.base.launch import kernel
from leantensor.kernels.cpu.base.memory import Pointer


def group_by_segment(ids: Array, segments: int) -> tuple[Array, Array]:
    """Offsets, and the stable order that sorts `ids`. The ids must be in range."""
    offsets, order = np.zeros(segments + 2, INT64), np.empty(len(ids), INT64)
    _counting_sort(1, offsets, order, segments, ids, len(ids))
    return offsets[:segments], order


@kernel
def _counting_sort(
    task: int, offsets: Pointer, order: Pointer, segments: int, ids: Pointer, count: int
) -> None:
    # Counts sit two places on, so that advancing the cursors leaves the starts in place.
    for position in range(count):
        offsets[ids[position] + 2] += 1
    for segment in range(2, segments + 2):
        offsets[segment] += offsets[segment - 1]
    for position in range(count):
        cursor = offsets + (ids[position] + 1)
        order[cursor[0]] = position
        cursor[0] += 1
