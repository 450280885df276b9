"""Where segments and tasks begin and end, from offsets or from sorted segment ids.

Nothing here trusts `bounds`: whatever it holds, no read leaves it.
"""

from leantensor.kernels.cpu.base.memory import Pointer, load, prefetch
from leantensor.kernels.cpu.base.registry import inline
from leantensor.kernels.cpu.base.vectors import lane_bits, lowest_bit, widen_integers

_LANES = 8


@inline
def segment_end(
    bounds: Pointer, bound_count: int, segment: int, start: int, count: int, by_ids: int
) -> int:
    if not by_ids:
        return bounds[segment + 1] if segment + 1 < bound_count else count
    while start + _LANES <= count:
        prefetch(bounds + (start + 16 * _LANES))
        others = lane_bits(widen_integers(load(bounds + start, _LANES)) != segment)
        if others:
            return start + int(lowest_bit(others))
        start += _LANES
    while start < count and bounds[start] == segment:
        start += 1
    return start


@inline
def task_start(
    task: int, tasks: int, bounds: Pointer, bound_count: int, segments: int, count: int, by_ids: int
) -> tuple[int, int]:
    """A task's first segment and position, so that all get about as many rows to move."""
    target = (count + segments) // tasks * task
    low, high = 0, count if by_ids else segments
    while low < high and 0 < task < tasks:
        middle = (low + high) >> 1
        if bounds[middle] + middle < target:
            low = middle + 1
        else:
            high = middle
    if not by_ids:
        segment = segments if task == tasks else low
        return segment, bounds[segment] if segment < bound_count else count
    if task == 0:
        return 0, 0
    if task == tasks or low == count:
        return segments, count
    segment = min(max(bounds[low], 0), segments)
    high, low = low, 0
    while low < high:
        middle = (low + high) >> 1
        if bounds[middle] < segment:
            low = middle + 1
        else:
            high = middle
    return segment, low
