"""Stack a small batch's ids in one launch. Importing this imports torch.

Like any plan it words no error: it declines, and the declared operation runs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from leantensor.arrays.dtypes import INT32, INT64, Array
from leantensor.arrays.tensors import plain_address
from leantensor.arrays.torch_internals import allocate, count_modes
from leantensor.arrays.views import address_of
from leantensor.dispatch.devices import cpu_route
from leantensor.dispatch.guards import Guard, tensor_guard
from leantensor.dispatch.torch_modes import may_bypass_torch
from leantensor.kernels.cpu import bags, direct
from leantensor.kernels.cpu.addresses import NDARRAY_READER, tensor_reader
from leantensor.kernels.cpu.base.launch import events
from leantensor.kernels.cpu.base.patience import is_due
from leantensor.segment.planned_launch import even_offsets

Tensor = torch.Tensor
_MOST_GUARDS = 8
_IDS = {torch.int32: INT32, torch.int64: INT64}
# By the ids' rank: each guard, with the launch's words for such tensors, and its event.
_known: dict[int, list[tuple[Guard, tuple[int, ...], object]]] = {1: [], 3: []}


def stack_directly(
    ids: Any, offsets: Any, features: int, stacks: Sequence[Array]
) -> list[tuple[Tensor, Tensor, None]] | None:
    """The rows and closed offsets for each of the `described` stacks, or None."""
    if (
        type(ids) is not Tensor
        or count_modes()
        or cpu_route() != "cpu"
        or not (found := _recognised((ids,) if offsets is None else (ids, offsets)))
    ):
        return None
    count = ids.numel()
    if offsets is None:
        given, batch, length = ids.shape
        is_sound = given == features and ids.is_contiguous()
    else:
        batch, rest = divmod(offsets.numel() - 1, features)
        is_sound = rest == 0
    if not (is_sound and batch > 0 and count + features * batch <= bags.MOST_STACKED_ALONE):
        return None
    if offsets is None:
        offsets = even_offsets(features * batch + 1, length)
    (_, words, event), (work, pack) = found, direct.stack()
    room, stacked = np.empty(direct.SPARE, INT64), []
    for tables in stacks:
        rows = allocate((count,), (1,), torch.int64)
        starts = allocate((batch * tables.shape[1] + 1,), (1,), torch.int64)
        arrays = (id(room), id(rows), id(starts), id(ids), id(offsets), id(tables))
        work(pack(0, *words, *arrays, batch))
        if room.item(direct.STATE) != direct.DONE:
            return None
        events[event] += 1
        stacked.append((rows, starts, None))
    return stacked


def _recognised(tensors: tuple[Any, ...]) -> Any:
    """Flat ids with their offsets, or ids of three axes alone."""
    rank = 3 if len(tensors) == 1 else 1
    for known in _known[rank]:
        if known[0](*tensors):
            return known
    if not (may_bypass_torch() and is_due(__name__)) or (reader := tensor_reader()) is None:
        return None
    if not all(plain_address(x) and x.ndim == rank and x.dtype in _IDS for x in tensors):
        return None
    strides: Any = [[None] * 3] if rank == 3 else [[1], [1]]
    guard = tensor_guard(tensors, [[None] * rank] * len(tensors), strides)
    if not guard(*tensors):
        return None
    ids, bounds = _IDS[tensors[0].dtype], INT64 if rank == 3 else _IDS[tensors[1].dtype]
    variant = bags.moving(ids, bounds, False)
    readers = map(address_of, (reader, NDARRAY_READER if rank == 3 else reader))
    known = guard, (*readers, variant.address, ids.itemsize, bounds.itemsize), variant.serial_event
    _known[rank] = [known, *_known[rank]][:_MOST_GUARDS]
    return known
