"""Bring together the entries that share an id."""

from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer
from leantensor.kernels.cpu.base.patience import is_due
from leantensor.kernels.cpu.base.registry import inline
from leantensor.kernels.cpu.tiles import task_range

_DIGIT_BITS = 11  # as many buckets as can be filled without leaving the cache
_MOST_TASKS = 16
_MOST_UNCOMPILED = 2**14


class Groups(NamedTuple):
    ids: Array  # the distinct ids, in order
    starts: Array  # where each one's entries begin in `carried`
    carried: Array  # for each entry its payload or, without one, its original position


def group(ids: Array, limit: int, payload: Array | None = None, payload_limit: int = 0) -> Groups:
    """A stable sort of contiguous `ids` in [0, limit), with `payload` in [0, payload_limit)."""
    count = len(ids)
    shift = max(count if payload is None else payload_limit, 1).bit_length()
    bits = max(limit - 1, 1).bit_length()
    if shift + bits > 63 or (count <= _MOST_UNCOMPILED and not is_due(group)):
        order = np.argsort(ids, kind="stable")
        distinct, starts = np.unique(ids[order], return_index=True)
        carried = order if payload is None else payload[order]
        return Groups(*(x.astype(INT64, copy=False) for x in (distinct, starts, carried)))
    # An id and its payload share one word, so the sort moves nothing else.
    passes, digit = plan_digits(bits, count.bit_length())
    tasks = count_tasks(8 * count, _MOST_TASKS)
    if tasks == 1:
        return _group_at_once(ids, payload, shift, passes, digit)
    keys, spare, starts = np.empty((3, count), INT64)  # together they get huge pages sooner
    _pack(tasks, tasks, keys, ids, payload, count, shift)
    for lowest in range(shift, shift + bits, digit):
        tallies = np.zeros((tasks, 1 << digit), INT64)
        _distribute(tasks, tasks, keys, None, count, tallies, lowest, digit)
        # Within a bucket, each task's keys follow those of the tasks before it.
        cursors = np.ascontiguousarray(tallies.T.cumsum().reshape(-1, tasks).T - tallies)
        _distribute(tasks, tasks, keys, spare, count, cursors, lowest, digit)
        keys, spare = spare, keys
    found = np.zeros(tasks + 1, INT64)
    _count_distinct(tasks, tasks, keys, count, shift, found)
    distinct = np.empty(found.cumsum(out=found)[-1], INT64)
    _unpack(tasks, tasks, keys, count, shift, found, distinct, starts, spare)
    return Groups(distinct, starts[: len(distinct)], spare)


@inline
def plan_digits(bits: int, count_bits: int) -> tuple[int, int]:
    """How many passes sort ids of so many bits, and the bits that each pass takes."""
    passes = -(-bits // min(_DIGIT_BITS, count_bits + 1))
    return passes, -(-bits // passes)


def _group_at_once(
    ids: Array, payload: Array | None, shift: int, passes: int, digit: int
) -> Groups:
    """In one launch: for few ids, the steps between launches cost more than the sort."""
    count = len(ids)
    # The ids get an array of their own, since a gradient keeps them.
    distinct, room = np.empty(count, INT64), np.empty(3 * count + (1 << digit), INT64)
    _sort_alone(1, distinct, room, ids, payload, count, shift, passes, digit)
    found = room[3 * count]
    return Groups(distinct[:found], room[2 * count : 2 * count + found], room[:count])


def is_increasing(ids: Array) -> bool:
    """Whether the ids are sorted and distinct."""
    return bool((ids[1:] > ids[:-1]).all())


@kernel
def _sort_alone(
    task: int, distinct: Pointer, room: Pointer, ids: Pointer, payload: Pointer | None,
    count: int, shift: int, passes: int, digit: int,
) -> None:  # fmt: skip
    """`room` ends up with what is carried, a spare row, the starts, and the number of groups."""
    starts, cursors = room + 2 * count, room + 3 * count
    _pack_some(range(count), room, ids, payload, shift)
    keys = sort_keys(room, room + count, count, cursors, shift, passes, digit)
    cursors[0] = _unpack_some(range(count), keys, shift, 0, count, distinct, starts, room)


@inline
def sort_keys(
    keys: Pointer, spare: Pointer, count: int, cursors: Pointer, shift: int, passes: int, digit: int
) -> Pointer:
    """Sort stably by the bits from `shift` up. Returns `keys` or `spare`, whichever has them."""
    for lowest in range(shift, shift + passes * digit, digit):
        for bucket in range(1 << digit):
            cursors[bucket] = 0
        _distribute_some(range(count), keys, None, cursors, lowest, digit)
        total = 0
        for bucket in range(1 << digit):
            cursors[bucket], total = total, total + cursors[bucket]
        _distribute_some(range(count), keys, spare, cursors, lowest, digit)
        keys, spare = spare, keys
    return keys


@kernel
def _pack(
    task: int,
    tasks: int,
    keys: Pointer,
    ids: Pointer,
    payload: Pointer | None,
    count: int,
    shift: int,
) -> None:
    _pack_some(task_range(task, tasks, count), keys, ids, payload, shift)


@inline
def _pack_some(
    share: range, keys: Pointer, ids: Pointer, payload: Pointer | None, shift: int
) -> None:
    for position in share:
        keys[position] = ids[position] << shift | (
            position if payload is None else payload[position]
        )


@kernel
def _distribute(
    task: int, tasks: int, keys: Pointer, out: Pointer | None, count: int,
    cursors: Pointer, lowest: int, digit: int,
) -> None:  # fmt: skip
    own = cursors + (task << digit)
    _distribute_some(task_range(task, tasks, count), keys, out, own, lowest, digit)


@inline
def _distribute_some(
    share: range, keys: Pointer, out: Pointer | None, cursors: Pointer, lowest: int, digit: int
) -> None:
    """Move each key to its digit's cursor and advance that; without `out`, only count."""
    for position in share:
        key = keys[position]
        cursor = cursors + (key >> lowest & (1 << digit) - 1)
        place = cursor[0]
        cursor[0] = place + 1
        if out is not None:
            out[place] = key


@kernel
def _count_distinct(
    task: int, tasks: int, keys: Pointer, count: int, shift: int, found: Pointer
) -> None:
    share = task_range(task, tasks, count)
    distinct = int(share.start == 0 < count)
    for position in range(max(share.start, 1), share.stop):
        distinct += keys[position] >> shift != keys[position - 1] >> shift
    found[task + 1] = distinct


@kernel
def _unpack(
    task: int, tasks: int, keys: Pointer, count: int, shift: int, found: Pointer,
    distinct: Pointer, starts: Pointer, carried: Pointer,
) -> None:  # fmt: skip
    share = task_range(task, tasks, count)
    _unpack_some(share, keys, shift, found[task], found[task + 1], distinct, starts, carried)


@inline
def _unpack_some(
    share: range, keys: Pointer, shift: int, slot: int, end: int,
    distinct: Pointer, starts: Pointer, carried: Pointer,
) -> int:  # fmt: skip
    previous = keys[share.start - 1] >> shift if share.start else -1
    for position in share:
        value, carried[position] = keys[position] >> shift, keys[position] & (1 << shift) - 1
        if slot < end:  # written each time and kept only if the id is new, to spare a branch
            distinct[slot], starts[slot] = value, position
        slot += value != previous
        previous = value
    return slot
