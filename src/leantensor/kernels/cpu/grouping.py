"""Bring together the entries that share an id."""

from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.kernels.cpu.base.launch import kernel
from leantensor.kernels.cpu.base.memory import Pointer

_DIGIT_BITS = 11  # as many buckets as can be filled without leaving the cache


class Groups(NamedTuple):
    ids: Array  # the distinct ids, in order
    starts: Array  # where each one's entries begin in `carried`
    carried: Array  # for each entry its payload or, without one, its original position


def group(ids: Array, limit: int, payload: Array | None = None, payload_limit: int = 0) -> Groups:
    """A stable sort of contiguous `ids` in [0, limit), with `payload` in [0, payload_limit)."""
    count = len(ids)
    shift = max(count if payload is None else payload_limit, 1).bit_length()
    bits = max(limit - 1, 1).bit_length()
    if shift + bits > 63:
        order = np.argsort(ids, kind="stable")
        distinct, starts = np.unique(ids[order], return_index=True)
        return Groups(distinct.astype(INT64), starts, order if payload is None else payload[order])
    # An id and its payload share one word, so the sort moves nothing else.
    passes = -(-bits // _DIGIT_BITS)
    digit = -(-bits // passes)
    keys, spare, starts = np.empty((3, count), INT64)  # together they get huge pages sooner
    tallies, found = np.zeros(passes << digit, INT64), np.zeros(1, INT64)
    _radix_sort(1, keys, spare, starts, found, tallies, ids, payload, count, shift, digit, passes)
    carried, distinct = (spare, keys) if passes % 2 else (keys, spare)
    return Groups(distinct[: found[0]].copy(), starts[: found[0]], carried)


def is_increasing(ids: Array) -> bool:
    """Whether the ids are sorted and distinct."""
    return bool((ids[1:] > ids[:-1]).all())


@kernel
def _radix_sort(
    task: int, keys: Pointer, spare: Pointer, starts: Pointer, found: Pointer, tallies: Pointer,
    ids: Pointer, payload: Pointer | None, count: int, shift: int, digit: int, passes: int,
) -> None:  # fmt: skip
    mask = (1 << digit) - 1
    for position in range(count):
        value = ids[position]
        keys[position] = value << shift | (position if payload is None else payload[position])
        for turn in range(passes):
            tallies[turn << digit | (value >> (turn * digit) & mask)] += 1
    for turn in range(passes):
        cursors, total = tallies + (turn << digit), 0
        for bucket in range(mask + 1):
            cursors[bucket], total = total, total + cursors[bucket]
        for position in range(count):
            key = keys[position]
            cursor = cursors + (key >> (shift + turn * digit) & mask)
            place = cursor[0]
            spare[place], cursor[0] = key, place + 1
        keys, spare = spare, keys
    distinct, previous = 0, -1
    for position in range(count):
        value = keys[position] >> shift
        keys[position] &= (1 << shift) - 1
        spare[distinct], starts[distinct] = value, position  # kept only if the id is new
        distinct += value != previous
        previous = value
    found[0] = distinct
