"""The segment reductions as torch operators, with autograd. Imported with the first tensor."""

from functools import partial
from typing import Any, cast

import torch

from leantensor.dispatch.torch_library import define, refuse_forward_mode
from leantensor.segment import backward, device, forward
from leantensor.segment.request import IDS, LOOKUP, ROWS, Request, bag_count

Tensor = torch.Tensor
_REQUEST = (
    "Tensor? indices, Tensor? bounds, Tensor? weights, SymInt? segments, str grouping, str mode, "
    "SymInt padding, bool check_indices"
)
_GRADIENT = f"Tensor grad, Tensor? data, SymInt rows, {_REQUEST}"
_WEIGHTS = Request._fields.index("weights")


def reduce(data: Tensor, request: Request, sparse: bool) -> Tensor:
    refuse_forward_mode(data, request.weights)
    result: Tensor = _reduce(data, sparse, *request)
    return result


def table_gradient(
    grad: Tensor, data: Tensor | None, rows: int, request: Request, sparse: bool
) -> Tensor:
    if not sparse:
        return cast(Tensor, _dense_gradient(grad, data, rows, *request))
    # An operator that returned the COO tensor itself could not be traced.
    used, values = _sparse_gradient(grad, data, rows, *request)
    shape = (rows, *grad.shape[1:])
    return torch.sparse_coo_tensor(
        used[None], values, shape, is_coalesced=True, check_invariants=False
    )


def _reduce_shape(data: Tensor, sparse: bool, *fields: Any) -> Tensor:
    request = Request(*fields)
    segments = request.segments if request.grouping == IDS else bag_count(request)
    if segments is None:
        segments = torch.library.get_ctx().new_dynamic_size()
    return data.new_empty((segments, *data.shape[1:]))


def _remember_reduce(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    data, ctx.sparse, *fields = inputs
    request = Request(*fields)
    ctx.rows, ctx.settings = data.shape[0], request[3:]
    # Keeping the table would forbid changing it in place before the backward pass.
    needs_data = request.mode in ("max", "min") or ctx.needs_input_grad[2 + _WEIGHTS]
    ctx.save_for_backward(data if needs_data else None, *request[:3])


def _reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    data, *arrays = ctx.saved_tensors
    request = Request(*arrays, *ctx.settings)
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        extremes = data.detach() if request.mode in ("max", "min") else None
        gradients[0] = table_gradient(grad, extremes, ctx.rows, request, ctx.sparse)
    if ctx.needs_input_grad[2 + _WEIGHTS]:
        gradients[2 + _WEIGHTS] = weights_gradient(grad, data, *request)
    return tuple(gradients)


def _remember_dense_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    request = Request(*inputs[3:])
    ctx.settings = request._replace(segments=inputs[0].shape[0])[3:]
    ctx.save_for_backward(*request[:3])


def _dense_gradient_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradient is the forward pass transposed, so its own gradient is the forward pass."""
    request = Request(*ctx.saved_tensors, *ctx.settings)
    if request.mode in ("max", "min") or ctx.needs_input_grad[3 + _WEIGHTS]:
        raise RuntimeError("second derivatives need mode sum, mean or sqrt_n, and constant weights")
    if request.grouping == LOOKUP:  # as bags of one, which leave the padding out
        request = request._replace(indices=request.indices[:, None], grouping=ROWS)
    return (reduce(grad, request, False), *[None] * (len(ctx.needs_input_grad) - 1))


def _gradient(module: Any, sparse: bool, grad: Any, data: Any, rows: int, *fields: Any) -> Any:
    used, values = module.table_gradient(grad, data, rows, Request(*fields), sparse)
    return (used, values) if sparse else values


def _sparse_gradient_shapes(grad: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size()
    return grad.new_empty(count, dtype=torch.int64), grad.new_empty((count, *grad.shape[1:]))


_reduce = define(
    f"segment_reduce(Tensor data, bool sparse, {_REQUEST}) -> Tensor",
    cpu=lambda data, sparse, *fields: forward.reduce(data, Request(*fields)),
    device=lambda data, sparse, *fields: device.reduce(data, Request(*fields)),
    shapes=_reduce_shape,
    backward=_reduce_backward,
    remember=_remember_reduce,
)
_dense_gradient = define(
    f"segment_dense_gradient({_GRADIENT}) -> Tensor",
    cpu=partial(_gradient, backward, False),
    device=partial(_gradient, device, False),
    shapes=lambda grad, data, rows, *_: grad.new_empty((rows, *grad.shape[1:])),
    backward=_dense_gradient_backward,
    remember=_remember_dense_gradient,
)
_sparse_gradient = define(
    f"segment_sparse_gradient({_GRADIENT}) -> (Tensor, Tensor)",
    cpu=partial(_gradient, backward, True),
    device=partial(_gradient, device, True),
    shapes=_sparse_gradient_shapes,
)
weights_gradient = define(
    f"segment_weights_gradient(Tensor grad, Tensor data, {_REQUEST}) -> Tensor",
    cpu=lambda grad, data, *fields: backward.weights_gradient(grad, data, Request(*fields)),
    device=lambda grad, data, *fields: device.weights_gradient(grad, data, Request(*fields)),
    shapes=lambda grad, data, *fields: fields[_WEIGHTS].new_empty(fields[_WEIGHTS].shape),
)
