"""The table's gradient for the result of a plan. Importing this imports torch."""

from typing import Any

import numpy as np
import torch

from leantensor.arrays.dtypes import INT64, Array, accumulator_of
from leantensor.arrays.tensors import owns_its_elements, plain_address
from leantensor.arrays.torch_internals import (
    allocate,
    call_backward_directly,
    count_modes,
    may_be_in_forward_mode,
    saving_hooks,
)
from leantensor.arrays.views import address_of, as_tensor, dtype_name
from leantensor.dispatch.guards import Guard, tensor_guard
from leantensor.dispatch.torch_modes import is_ordinary, may_bypass_torch
from leantensor.kernels.cpu import bags, direct
from leantensor.kernels.cpu.addresses import tensor_reader
from leantensor.kernels.cpu.base.launch import Prepared, events
from leantensor.kernels.cpu.direct import DONE, READY, SPARE, STATE
from leantensor.kernels.cpu.segment import prepare_reduction
from leantensor.kernels.segment_modes import NO_PADDING, SUM
from leantensor.segment.checks import MODES
from leantensor.segment.declarations import table_gradient
from leantensor.segment.request import IDS, LOOKUP, Kind, SegmentCall, bag_offsets

Tensor = torch.Tensor
_EXTREMES = ("max", "min")
_FOUND = SPARE + bags.FOUND


def _as_rows(grad: Tensor) -> Tensor:
    return grad.reshape(-1, grad.shape[-1]) if grad.layout is torch.strided else grad


class _Sorted(torch.autograd.Function):
    """Its ids are already sorted by row, in its room."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rest: tuple[Any, ...]) -> Any:
        ctx.kept = rest[1:]
        return rest[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        owner, room, rows, count, sparse = ctx.kept
        gradient = owner.from_room(grad, room, rows, count, sparse)
        if gradient is None:
            entries = bags.unpack_transposed(room[SPARE:], owner.work, not sparse)
            indices, ids, factors = (None if x is None else as_tensor(x) for x in entries)
            request = SegmentCall(indices, ids, factors, count, IDS, "sum")
            gradient = table_gradient(_as_rows(grad), None, rows, request, bool(sparse))
        return gradient, None


class _Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Any, bounds: Any, weights: Any, rest: Any) -> Any:
        out, owner, *_ = rest
        ctx.kept = rest[1:]
        extremes = table if owner.kind.mode in _EXTREMES else None
        ctx.save_for_backward(extremes, indices, bounds, weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, indices, bounds, weights = ctx.saved_tensors
        owner, rows, count, padding, sparse = ctx.kept
        grouping, mode = owner.kind[-2:]
        grad = _as_rows(grad) if grouping == LOOKUP else grad
        request = SegmentCall(indices, bounds, weights, count, grouping, mode, padding)
        room = owner.sort_late(request, rows, sparse)
        gradient = None if room is None else owner.from_room(grad, room, rows, count, sparse)
        if gradient is None:
            extremes = None if table is None else table.detach()
            gradient = table_gradient(grad, extremes, rows, request, bool(sparse))
        return gradient, None, None, None, None


class PlannedGradient:
    """As sums of upstream rows, once the bags have been turned into a list for each row."""

    MOST_DENSE_ELEMENTS = 2**20  # a larger gradient is better off with the huge pages of NumPy

    # `Function.apply` first looks for torch.func's transforms, which a plan's guard has ruled out.
    attach_sorted: Any = super(torch.autograd.Function, _Sorted).apply
    attach_saving: Any = super(torch.autograd.Function, _Saving).apply
    # Checkpointing has such hooks, and needs each path to save the same tensors.
    saving_hooks: Any = staticmethod(saving_hooks)

    def __init__(self, kind: Kind) -> None:
        is_plain = kind.factors is None and kind.mode == "sum"
        self.kind, self.work = kind, None if is_plain else accumulator_of(kind.values)
        self.transposing = None
        if kind.ids is not None and kind.grouping != IDS and kind.mode not in _EXTREMES:
            self.transposing = bags.transposing(kind.ids, kind.starts, kind.factors, self.work)
            self._run, self._pack = direct.backward()
        reader = tensor_reader()
        assert reader is not None
        self._reader, self._item = address_of(reader), kind.values.itemsize
        self._width, self._dtype = sum(kind.row), getattr(torch, kind.values.name)
        self._guard: Guard = lambda _: False
        self._prepared: list[Prepared | None] = [None, None]  # for sparse, and for dense

    def from_room(
        self, grad: Any, room: Array, rows: int, count: int, sparse: Any
    ) -> Tensor | None:
        """None unless `grad` is a plain tensor, and the gradient needs no history."""
        if torch.is_grad_enabled() or may_be_in_forward_mode() or count_modes():
            return None
        if not self._guard(grad) and (grad := self._plain(grad)) is None:
            return None
        width, dense = self._width, not sparse
        height = rows if dense else room.item(_FOUND)
        out = allocate((height, width), (width, 1), self._dtype)
        used: Any = dense or allocate((1, height), (height, 1), torch.int64)
        variant, launch = self._prepared[dense] or self._prepare(dense)
        self._run(
            self._pack(
                0, self._reader, id(room), id(out), id(used), id(grad), variant.address, height,
                count, width, self._item, dense,
            )
        )  # fmt: skip
        if (state := room.item(STATE)) == DONE:
            events[variant.serial_event] += 1
        else:
            # The room may serve several passes at once, each with its own two tensors.
            item, shared = self._item, room[direct.IDS : direct.BOUND_COUNT + 1].tolist()
            words = (out.data_ptr(), grad.data_ptr(), *shared)
            steps = (width * item, grad.stride(0) * item, item)
            if state != READY or launch(*words, *steps, NO_PADDING) != []:
                return None
        if dense:
            return out  # type: ignore[no-any-return]
        return torch.sparse_coo_tensor(
            used, out, (rows, width), is_coalesced=True, check_invariants=False
        )

    def sort_late(self, request: SegmentCall, rows: int, sparse: Any) -> Array | None:
        """A room for saved tensors, which are looked at afresh: a hook may have moved them."""
        if not (self.transposing and may_bypass_torch()):
            return None
        indices, bounds, weights = request[:3]
        if (count := indices.numel()) > bags.MOST_TRANSPOSED or (
            not sparse and rows * self._width > self.MOST_DENSE_ELEMENTS
        ):
            return None
        addresses = [0 if x is None else plain_address(x) for x in request[:3]]
        for saved, address, dtype in zip(request[:3], addresses, self.kind[1:4], strict=True):
            if saved is not None and not (address and dtype_name(saved) == str(dtype)):
                return None
        if weights is not None and weights.numel() != count:
            return None
        if bounds is None:
            addresses[1] = address_of(bounds := bag_offsets(request))
        room = np.empty(SPARE + bags.transposed_size(count), INT64)
        self.transposing.launch(
            1, 0, 0, address_of(room[SPARE:]), *addresses, count, rows, request.segments or 0,
            bounds.shape[0], request.padding, MODES[request.mode], not sparse,
        )  # fmt: skip
        return room if room.item(SPARE + bags.KEPT) else None

    def _plain(self, grad: Tensor) -> Tensor | None:
        """As rows with adjacent columns. The guard then knows the next one like that."""
        if not (may_bypass_torch() and is_ordinary(grad) and grad.is_cpu):
            return None
        if not owns_its_elements(grad) or grad.dtype != self._dtype:
            return None
        grad = grad.reshape(-1, self._width)
        grad = grad if grad.stride(1) == 1 else grad.clone(memory_format=torch.contiguous_format)
        if not self._guard(grad):
            self._guard = tensor_guard([grad], [[None, self._width]], [[None, 1]])
        return grad

    def _prepare(self, dense: bool) -> Prepared:
        values = self.kind.values
        self._prepared[dense] = prepared = prepare_reduction(
            values, values, INT64, INT64, self.work, self._width, False, SUM, False, dense
        )
        return prepared


call_backward_directly(_Sorted)
