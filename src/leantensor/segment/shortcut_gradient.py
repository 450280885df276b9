"""The table's gradient for a result of the shortcut. Importing this imports torch."""

from typing import Any

import torch

from leantensor.arrays.dtypes import INT64, accumulator_of
from leantensor.arrays.tensors import owns_its_elements, plain_address
from leantensor.arrays.views import address_of
from leantensor.dispatch.tracing import is_ordinary, may_bypass_torch
from leantensor.kernels.cpu.bags import MOST_TRANSPOSED, transpose_bags
from leantensor.kernels.cpu.segment import prepare_reduction
from leantensor.kernels.segment_modes import NO_PADDING, SUM
from leantensor.segment.checks import MODES
from leantensor.segment.declarations import table_gradient
from leantensor.segment.request import IDS, LOOKUP, Request

Tensor = torch.Tensor
_EXTREMES = ("max", "min")
_MOST_DENSE_ELEMENTS = 2**20  # a larger gradient is better off with the huge pages of NumPy


class _Reduced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Any, bounds: Any, weights: Any, rest: Any) -> Any:
        out, settings, *kept = rest
        ctx.kept = (table.shape, settings, *kept)
        ctx.save_for_backward(table if settings[2] in _EXTREMES else None, indices, bounds, weights)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, indices, bounds, weights = ctx.saved_tensors
        shape, settings, sparse, _, _ = ctx.kept
        if settings[1] == LOOKUP and grad.ndim != 2:
            grad = grad.reshape(-1, shape[1])
        gradient = None
        if table is None and settings[1] != IDS and may_bypass_torch(torch):
            gradient = _gradient_at_once(grad, indices, bounds, weights, *ctx.kept)
        if gradient is None:
            listed = indices.reshape(-1) if settings[1] == LOOKUP else indices
            request = Request(listed, bounds, weights, *settings)
            extremes = None if table is None else table.detach()
            gradient = table_gradient(grad, extremes, shape[0], request, bool(sparse))
        return gradient, None, None, None, None


# `Function.apply` first looks for torch.func's transforms, which the shortcut has ruled out.
attach_gradient: Any = super(torch.autograd.Function, _Reduced).apply


def _gradient_at_once(
    grad: Tensor, indices: Tensor, bounds: Any, weights: Any, shape: torch.Size,
    settings: tuple[Any, ...], sparse: bool, dtypes: tuple[Any, ...], even_offsets: Any,
) -> Tensor | None:  # fmt: skip
    (rows, width), (bags, _, mode, padding), count = shape, settings, indices.numel()
    if (
        count > MOST_TRANSPOSED
        or (not sparse and rows * width > _MOST_DENSE_ELEMENTS)
        or torch.is_grad_enabled()
        or not (grad.is_cpu and is_ordinary(torch, grad) and owns_its_elements(grad))
    ):
        return None
    row_step, column_step = grad.stride()
    if column_step != 1:
        grad, row_step = grad.contiguous(), width
    ids_at, weights_at = plain_address(indices), 0 if weights is None else plain_address(weights)
    offsets_at = address_of(even_offsets) if bounds is None else plain_address(bounds)
    if not (ids_at and offsets_at and (weights is None or weights_at)):
        return None

    values, used = dtypes[0], indices.new_empty((1, count), dtype=torch.int64)
    work = None if weights is None and mode == "sum" else accumulator_of(values)
    transposed = transpose_bags(
        used.data_ptr(), ids_at, offsets_at, weights_at, count, rows, bags,
        bags if bounds is None else bounds.shape[0], padding, MODES[mode], not sparse,
        (*dtypes[1:], work),
    )  # fmt: skip
    if transposed is None:
        return None
    _room, kept, found, bags_at, bounds_at, factors_at = transposed
    height, size = found if sparse else rows, values.itemsize
    out = grad.new_empty((height, width))
    launch = prepare_reduction(
        values, values, INT64, INT64, work, width, False, SUM, False, not sparse
    )
    giants = launch(
        out.data_ptr(), grad.data_ptr(), bags_at, bounds_at, 0 if work is None else factors_at,
        height, bags, kept, found if sparse else kept, width * size, row_step * size, size,
        NO_PADDING,
    )  # fmt: skip
    if giants != []:
        return None
    if not sparse:
        return out
    used = used if found == count else used.resize_(1, found)
    return torch.sparse_coo_tensor(used, out, shape, is_coalesced=True, check_invariants=False)
