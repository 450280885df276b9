"""Tell which of many arrays may share memory, from the span of addresses that each touches."""

from collections.abc import Mapping, Sequence

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.arrays.views import address_of
from leantensor.kernels.cpu.base.launch import kernel
from leantensor.kernels.cpu.base.memory import Pointer
from leantensor.kernels.cpu.base.registry import inline

_START, _END, _ROW_STEP, _LIST, _FIELDS = range(5)


class Spans:
    """Arrays whose layouts stay, while their addresses change. The first `read` are only read.

    `reaches` are as `reach_of` gives them. For the arrays in `row_steps`, which also change their
    number of rows, they are those of one row.
    """

    def __init__(
        self, reaches: Sequence[tuple[int, int]], read: int, row_steps: Mapping[int, int]
    ) -> None:
        self._layouts = np.zeros((len(reaches), _FIELDS), INT64)
        self._layouts[:, :_ROW_STEP] = reaches
        for number, (position, step) in enumerate(row_steps.items()):
            self._layouts[position, _ROW_STEP:] = step, number
        self._words = (address_of(self._layouts), len(reaches), read)
        self._variant = _find_overlaps.variant((INT64, INT64, INT64, INT64, int, int))

    def find_overlaps(self, addresses: Array, rows: Array) -> tuple[bool, list[int]]:
        """Whether written arrays meet each other, and which read ones meet them.

        Both are contiguous int64. `rows` has a pair for each of `row_steps`, with its count last.
        """
        room = np.empty(2 * len(addresses) + 2, INT64)
        places = (address_of(room), address_of(addresses), address_of(rows))
        self._variant.launch(1, *places, *self._words)
        met = room.item(1)
        return bool(room.item(0)), room[2 : 2 + met].tolist() if met else []


@inline
def _sort(values: Pointer, count: int) -> None:
    """Shell's, which needs no memory."""
    gap = count
    while gap > 1:
        gap = gap * 2 // 5 + (gap < 3)
        for position in range(gap, count):
            value, place = values[position], position
            while place >= gap and values[place - gap] > value:
                values[place] = values[place - gap]
                place -= gap
            values[place] = value


@inline
def count_below(values: Pointer, count: int, limit: int) -> int:
    """Among sorted `values`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if values[middle] < limit:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _find_overlaps(
    task: int, room: Pointer, addresses: Pointer, rows: Pointer, layouts: Pointer, count: int,
    read: int,
) -> None:  # fmt: skip
    written, starts = count - read, room + (2 + read)
    ends = starts + written  # sorted by themselves: counting needs no pairs
    for number in range(written):
        layout, address = layouts + (read + number) * _FIELDS, addresses[read + number]
        starts[number], ends[number] = address + layout[_START], address + layout[_END]
    _sort(starts, written)
    _sort(ends, written)
    room[0] = room[1] = 0
    for number in range(1, written):
        room[0] |= starts[number] < ends[number - 1]
    for number in range(read):
        layout, address = layouts + number * _FIELDS, addresses[number]
        step = layout[_ROW_STEP]
        more = step * (rows[2 * layout[_LIST] + 1] - 1) if step else 0
        start, end = address + layout[_START] + min(more, 0), address + layout[_END] + max(more, 0)
        if count_below(starts, written, end) > count_below(ends, written, start + 1):
            room[2 + room[1]] = number
            room[1] += 1
