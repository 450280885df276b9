"""A whole small call in one launch: find the arrays, see that they fit, and run the kernels.

These take Python objects, whose types and contiguity a guard has vouched for. They check
all lengths, and the kernels that they call check all values. Work that is enough for several
threads is only made ready. The caller then finds the threads, and launches it.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from leantensor.arrays.dtypes import INT32, INT64
from leantensor.kernels.cpu import bags
from leantensor.kernels.cpu.addresses import contents, describe, ndarray_data, row_step
from leantensor.kernels.cpu.base.calls import run_alone, run_on_team
from leantensor.kernels.cpu.base.launch import BYTES_PER_TASK, kernel
from leantensor.kernels.cpu.base.memory import Pointer, advance
from leantensor.kernels.cpu.base.registry import inline
from leantensor.kernels.cpu.segment import LEAST_ROW_BYTES, REPORT_WORDS, divide_work
from leantensor.kernels.segment_modes import NO_PADDING

REDUCES, SCATTERS, COPIES = range(3)
DECLINED, DONE, READY = range(3)

# Each launch has a room, an int64 ndarray. Its state comes first, and then the words that a launch
# from Python takes. From `SPARE` on, it holds a scatter's totals or the transposed bags.
STATE, OUT, TABLE, IDS, BOUNDS, WEIGHTS, SEGMENTS, ROWS, COUNT, BOUND_COUNT, REPORT = range(11)
SPARE = REPORT + REPORT_WORDS
MOST_SMALL = 2 * BYTES_PER_TASK // LEAST_ROW_BYTES  # entries and segments, for one thread


class PlanSettings(NamedTuple):
    """What stays the same from call to call."""

    reader: int  # the addresses of two readers: for the bounds, and for all else
    bounds_reader: int
    action: int
    work: int  # the address of the action's variant
    transposing: int  # that of `bags`' kernel, or 0
    item: int  # the sizes of an element, in bytes; 0 for an array that is not given
    id_item: int
    bound_item: int
    weight_item: int
    width: int
    by_ids: int
    mode: int


_READER, _BOUNDS_READER, _ACTION, _WORK, _TRANSPOSING, _ITEM = range(6)
_ID_ITEM, _BOUND_ITEM, _WEIGHT_ITEM, _WIDTH, _BY_IDS, _MODE = range(6, 12)


@cache
def forward() -> tuple[Callable[[bytes], None], Callable[..., bytes]]:
    return _forward.variant((INT64, INT32, INT64, *[int] * 9)).bare()


@cache
def on_team() -> tuple[Callable[[bytes], None], Callable[..., bytes]]:
    return _on_team.variant((INT64, INT64, *[int] * 4)).bare()


@cache
def backward() -> tuple[Callable[[bytes], None], Callable[..., bytes]]:
    return _backward.variant((INT64, INT64, *[int] * 10)).bare()


@cache
def stack() -> tuple[Callable[[bytes], None], Callable[..., bytes]]:
    return _stack.variant((INT64, *[int] * 12)).bare()


@inline
def _bound(null: Pointer, null32: Pointer, address: int, item: int, position: int) -> int:
    wide, narrow = advance(null, address), advance(null32, address)
    return int(wide[position] if item == 8 else narrow[position])


@kernel
def _forward(
    task: int, null: Pointer, null32: Pointer, settings: Pointer, room_array: int, out: int,
    table: int, indices: int, bounds: int, weights: int, segments: int, padding: int, dense: int,
) -> None:  # fmt: skip
    """With no `out`, it only guesses the number of segments. `dense` is -1 to transpose nothing."""
    room, reader = ndarray_data(null, room_array), advance(null, settings[_READER])
    item, width, bound_item = settings[_ITEM], settings[_WIDTH], settings[_BOUND_ITEM]
    room[STATE] = DECLINED
    table_at, size = contents(null, reader, table, item)
    rows = count = size // width
    ids_at = bounds_at = weights_at = bound_count = 0
    if settings[_ID_ITEM]:
        ids_at, count = contents(null, reader, indices, settings[_ID_ITEM])
    if bound_item:
        bounds_reader = advance(null, settings[_BOUNDS_READER])
        bounds_at, bound_count = contents(null, bounds_reader, bounds, bound_item)
    if settings[_WEIGHT_ITEM]:
        weights_at, weight_count = contents(null, reader, weights, settings[_WEIGHT_ITEM])
        count = count if weight_count == count else 0
    if count == 0 or padding >= rows or rows == 0 or (bound_item and bound_count == 0):
        return
    if settings[_BY_IDS]:
        if bound_count != count:
            return
        # They are mostly sorted. If three of them do not show otherwise, the kernel will.
        middle = _bound(null, null32, bounds_at, bound_item, count // 2)
        last = _bound(null, null32, bounds_at, bound_item, count - 1)
        is_sorted = _bound(null, null32, bounds_at, bound_item, 0) <= middle <= last
        if out == 0:
            room[STATE], room[SEGMENTS] = READY if is_sorted else DECLINED, last + 1
            return
        if not is_sorted and settings[_ACTION] != SCATTERS:
            return
    elif bound_item and _bound(null, null32, bounds_at, bound_item, 0) != 0:
        return
    out_at, size = contents(null, reader, out, item)
    if size != segments * width or size == 0:
        return
    if dense >= 0:
        lists = (room + SPARE, ids_at, bounds_at, weights_at, count, rows, segments, bound_count)
        run_alone(settings[_TRANSPOSING], (null, null, *lists, padding, settings[_MODE], dense))
    words = (out_at, table_at, ids_at, bounds_at, weights_at, segments, rows, count, bound_count)
    for field, word in enumerate(words):
        room[OUT + field] = word
    report, row_bytes, work = room + REPORT, width * item, settings[_WORK]
    report[0] = report[1] = 0
    if (count + segments) * max(row_bytes, LEAST_ROW_BYTES) >= 2 * BYTES_PER_TASK:
        room[STATE] = READY
        return
    if settings[_ACTION] == COPIES:
        run_alone(work, (1, report, out_at, table_at, ids_at, rows, count, row_bytes))
    elif settings[_ACTION] == SCATTERS:
        room[SPARE + segments] = 0  # where it reports
        run_alone(work, (1, room + SPARE, segments + 1, *words[:8], item))
        report[0] = room[SPARE + segments]
    else:
        run_alone(work, (1, report, count, width, *words, row_bytes, row_bytes, item, padding))
    room[STATE] = DECLINED if report[0] else DONE


@kernel
def _on_team(
    task: int, null: Pointer, settings: Pointer, room_array: int, padding: int, parallel: int,
    threads: int,
) -> None:  # fmt: skip
    """Run a reduction that is ready. From Python, with cold caches, that takes 50 µs longer."""
    room, item, width = ndarray_data(null, room_array), settings[_ITEM], settings[_WIDTH]
    report, row_bytes = room + REPORT, width * item
    for field in range(REPORT_WORDS):
        report[field] = 0
    tasks, longest = divide_work(room[SEGMENTS], room[COUNT], row_bytes)
    arrays = (room[OUT], room[TABLE], room[IDS], room[BOUNDS], room[WEIGHTS])
    sizes = (room[SEGMENTS], room[ROWS], room[COUNT], room[BOUND_COUNT], row_bytes, row_bytes, item)
    words = (tasks, report, longest, width, *arrays, *sizes, padding)
    run_on_team(parallel, threads, settings[_WORK], tasks, words)
    room[STATE] = DECLINED if report[0] or report[1] else DONE


@kernel
def _backward(
    task: int, null: Pointer, reader: Pointer, room_array: int, out: int, used: int, grad: int,
    work: int, height: int, bag_count: int, width: int, item: int, dense: int,
) -> None:  # fmt: skip
    """Sum the rows of `grad`, whose columns are adjacent, as the room's transposed bags say."""
    room = ndarray_data(null, room_array)
    lists = room + SPARE
    room[STATE] = DECLINED
    grad_at, stored, reach, _, first, last = describe(null, reader, grad)
    if reach * item > stored or first != bag_count or last != width:
        return
    if not dense:
        rows, found = advance(null, contents(null, reader, used, 8)[0]), bags.used_rows(lists)
        for position in range(height):
            rows[position] = found[position]
    kept, report, step = lists[bags.KEPT], room + REPORT, row_step(null, reader, grad) * item
    out_at, members, bounds, factors = contents(null, reader, out, item)[0], *bags.addresses(lists)
    bound_count = kept if dense else height
    words = (out_at, grad_at, members, bounds, factors, height, bag_count, kept, bound_count)
    for field, word in enumerate(words):
        room[OUT + field] = word
    report[0] = report[1] = 0
    if (kept + height) * max(width * item, LEAST_ROW_BYTES) >= 2 * BYTES_PER_TASK:
        room[STATE] = READY
        return
    run_alone(work, (1, report, kept, width, *words, width * item, step, item, NO_PADDING))
    room[STATE] = DECLINED if report[0] else DONE


@kernel
def _stack(
    task: int, null: Pointer, reader_at: int, bounds_reader_at: int, work: int, id_item: int,
    bound_item: int, room_array: int, rows: int, starts: int, ids: int, bounds: int, tables: int,
    batch: int,
) -> None:  # fmt: skip
    """As `bags.stack_bags`. The room holds a state, and `rows` and `starts` are new tensors."""
    room, reader = ndarray_data(null, room_array), advance(null, reader_at)
    ids_at, count = contents(null, reader, ids, id_item)
    bounds_at = contents(null, advance(null, bounds_reader_at), bounds, bound_item)[0]
    starts_at, start_count = contents(null, reader, starts, 8)
    room[STATE], room[REPORT] = DECLINED, 0
    if count and bounds_at:
        arrays = (contents(null, reader, rows, 8)[0], 0, starts_at, ids_at, bounds_at)
        sizes = (count, batch, (start_count - 1) // batch)
        run_alone(
            work, (bags.BOTH_STAGES, 1, room + REPORT, *arrays, ndarray_data(null, tables), *sizes)
        )
        room[STATE] = DECLINED if room[REPORT] else DONE
