"""Where segments and tasks begin and end, from offsets or from sorted segment ids.

Nothing here trusts `bounds`: whatever it holds, no read leaves it.
"""

from leantensor.kernels.cpu.base.memory import Pointer, load, prefetch_far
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
        prefetch_far(bounds + (start + 64 * _LANES))
        others = lane_bits(widen_integers(load(bounds + start, _LANES)) != segment)
        if others:
            return start + int(lowest_bit(others))
        start += _LANES
    while start < count and bounds[start] == segment:
        start += 1
    return start


@inline
def _first_reaching(bounds: Pointer, size: int, slope: int, target: int, guess: int) -> int:
    """The first place below `size` at which `bounds[place] + slope * place >= target`, else `size`.

    It gallops out from `guess`: each probe of a plain bisection would miss the cache.
    """
    low, high, step = guess, guess, 1
    while low > 0 and bounds[low - 1] + slope * (low - 1) >= target:
        high = low - 1
        low, step = max(high - step, 0), 4 * step
    while high < size and bounds[high] + slope * high < target:
        low = high + 1
        high, step = min(low + step, size), 4 * step
    while low < high:
        middle = (low + high) >> 1
        if bounds[middle] + slope * middle < target:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def task_start(
    task: int, tasks: int, bounds: Pointer, bound_count: int, segments: int, count: int, by_ids: int
) -> tuple[int, int]:
    """A task's first segment and position, so that all get about as many rows to move."""
    size = count if by_ids else segments
    place = size if task == tasks else 0
    if 0 < task < tasks:
        target = (count + segments) // tasks * task
        place = _first_reaching(bounds, size, 1, target, size // tasks * task)
    if not by_ids:
        return place, bounds[place] if place < bound_count else count
    if task == 0:
        return 0, 0
    if place == count:
        return segments, count
    segment = min(max(bounds[place], 0), segments)
    return segment, _first_reaching(bounds, place, 0, segment, place)
