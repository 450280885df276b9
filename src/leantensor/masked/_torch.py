"""`_operations` as torch operators, with autograd. Imported with the first tensor."""

from collections.abc import Sequence
from typing import Any

import torch

from leantensor.arrays.layout import memory_order
from leantensor.dispatch.torch_library import define
from leantensor.masked import _operations
from leantensor.masked._either import empty, empty_like
from leantensor.masked._slices import reduced_shape

Tensor = torch.Tensor
Gradients = tuple[Tensor | None, ...]


def _like(x: Tensor, *_: Any) -> Any:
    return empty_like(x)


def _per_slice(x: Tensor, axes: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(reduced_shape(x.shape, axes), dtype=dtype)


def _remember(*positions: int, result: bool = False) -> Any:
    """Save these inputs, then the result if asked. Inputs that are no tensors go to `settings`."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.settings = [x for x in inputs if not isinstance(x, Tensor)]
        ctx.save_for_backward(*(inputs[position] for position in positions), *[output] * result)

    return remember


def _first(ctx: Any, *gradients: Tensor | None) -> Gradients:
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


apply: Any = define(
    "masked_apply(Tensor x, Tensor mask, Scalar fill) -> Tensor",
    cpu=_operations.apply,
    device=_operations.apply,
    shapes=_like,
    remember=_remember(1),
    backward=lambda ctx, grad: _first(ctx, apply(grad, *ctx.saved_tensors, 0)),
)
apply_into = define(
    "masked_apply_into(Tensor(a!) out, Tensor x, Tensor mask, Scalar fill) -> ()",
    cpu=_operations.apply_into,
    device=_operations.apply_into,
    shapes=lambda *_: None,
)


def _remember_reduce(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, mask, ctx.axes, ctx.kind = inputs
    ctx.shape, ctx.order = x.shape, memory_order(x.shape, x.stride())
    ctx.save_for_backward(*((x, mask, output) if ctx.kind in ("max", "min") else (mask,)))


def _reduce_backward(ctx: Any, grad: Tensor) -> Gradients:
    if ctx.kind in ("max", "min"):
        return _first(ctx, _extreme_gradient(grad, *ctx.saved_tensors, ctx.axes))
    return _first(ctx, _spread(grad, *ctx.saved_tensors, ctx.shape, ctx.order, ctx.axes, ctx.kind))


reduce = define(
    "masked_reduce(Tensor x, Tensor mask, int[] axes, str kind) -> Tensor",
    cpu=_operations.reduce,
    device=_operations.reduce,
    shapes=lambda x, mask, axes, kind: _per_slice(x, axes),
    remember=_remember_reduce,
    backward=_reduce_backward,
)
_spread = define(
    "masked_spread(Tensor grad, Tensor mask, SymInt[] shape, int[] order, "
    "int[] axes, str kind) -> Tensor",
    cpu=_operations.spread,
    device=_operations.spread,
    shapes=lambda grad, mask, shape, order, *_: empty(grad, shape, order=order),
    remember=_remember(1),
    backward=lambda ctx, grad: _first(ctx, reduce(grad, *ctx.saved_tensors, *ctx.settings[2:])),
)
_extreme_gradient = define(
    "masked_extreme_gradient(Tensor grad, Tensor x, Tensor mask, Tensor extremes, "
    "int[] axes) -> Tensor",
    cpu=_operations.extreme_gradient,
    device=_operations.extreme_gradient,
    shapes=lambda grad, x, *_: _like(x),
)

moments = define(
    "masked_moments(Tensor x, Tensor mask, int[] axes, float correction) -> (Tensor, Tensor)",
    cpu=_operations.moments,
    device=_operations.moments,
    shapes=lambda x, mask, axes, _: (_per_slice(x, axes), _per_slice(x, axes)),
    remember=_remember(0, 1),
    backward=lambda ctx, *grads: _first(
        ctx, _moments_gradient(*grads, *ctx.saved_tensors, *ctx.settings)
    ),
)
_moments_gradient: Any = define(
    "masked_moments_gradient(Tensor mean_grad, Tensor variance_grad, Tensor x, Tensor mask, "
    "int[] axes, float correction) -> Tensor",
    cpu=_operations.moments_gradient,
    device=_operations.moments_gradient,
    shapes=lambda mean_grad, variance_grad, x, *_: _like(x),
)

softmax = define(
    "masked_softmax(Tensor x, Tensor mask, int[] axes) -> Tensor",
    cpu=_operations.softmax,
    device=_operations.softmax,
    shapes=_like,
    remember=_remember(1, result=True),
    backward=lambda ctx, grad: _first(
        ctx, _softmax_gradient(grad, *ctx.saved_tensors[::-1], *ctx.settings)
    ),
)
_softmax_gradient: Any = define(
    "masked_softmax_gradient(Tensor grad, Tensor result, Tensor mask, int[] axes) -> Tensor",
    cpu=_operations.softmax_gradient,
    device=_operations.softmax_gradient,
    shapes=lambda grad, result, *_: _like(result),
)


def _remember_batch_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, mask, weight, _, mean, _, axes, eps = inputs
    ctx.settings = (axes, eps, mean is None)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, mask, weight, *output[1:3])


def _batch_norm_backward(ctx: Any, grad: Tensor, *_: Tensor) -> Gradients:
    for_x, __, for_weight, for_bias = ctx.needs_input_grad[:4]
    x, weight, bias = batch_norm_gradients(grad, *ctx.saved_tensors, *ctx.settings, for_x)
    return _first(
        ctx, x if for_x else None, None, weight if for_weight else None, bias if for_bias else None
    )


batch_norm = define(
    "masked_batch_norm(Tensor x, Tensor mask, Tensor? weight, Tensor? bias, Tensor? mean, "
    "Tensor? variance, int[] axes, float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    cpu=_operations.batch_norm,
    device=_operations.batch_norm,
    shapes=lambda x, *rest: (_like(x), *(_per_slice(x, rest[5], torch.float64) for _ in range(3))),
    remember=_remember_batch_norm,
    backward=_batch_norm_backward,
)
batch_norm_gradients = define(
    "masked_batch_norm_gradients(Tensor grad, Tensor x, Tensor mask, Tensor? weight, Tensor mean, "
    "Tensor variance, int[] axes, float eps, bool from_batch, bool for_x) -> (Tensor, "
    "Tensor, Tensor)",
    cpu=_operations.batch_norm_gradients,
    device=_operations.batch_norm_gradients,
    shapes=lambda grad, x, *rest: (
        _like(x) if rest[-1] else x.new_empty(0),
        *(_per_slice(x, rest[4], torch.float64) for _ in range(2)),
    ),
)
batch_statistics = define(
    "masked_batch_statistics(Tensor x, Tensor mask, int[] axes) -> (Tensor, Tensor, Tensor)",
    cpu=_operations.batch_statistics,
    device=_operations.batch_statistics,
    shapes=lambda x, mask, axes: tuple(_per_slice(x, axes, torch.float64) for _ in range(3)),
)
batch_norm_input_gradient = define(
    "masked_batch_norm_input_gradient(Tensor grad, Tensor x, Tensor mask, Tensor? weight, "
    "Tensor mean, Tensor variance, Tensor weight_share, Tensor bias_share, int[] axes, "
    "float eps) -> Tensor",
    cpu=_operations.batch_norm_input_gradient,
    device=_operations.batch_norm_input_gradient,
    shapes=lambda grad, x, *_: _like(x),
)


def _loss_backward(ctx: Any, grad: Tensor) -> Gradients:
    for_weights = ctx.needs_input_grad[2]
    values, weights = _loss_gradients(grad, *ctx.saved_tensors, *ctx.settings, for_weights)
    return _first(ctx, values, None, weights if for_weights else None)


loss = define(
    "masked_loss(Tensor values, Tensor mask, Tensor weights, str reduction) -> Tensor",
    cpu=_operations.loss,
    device=_operations.loss,
    shapes=lambda values, mask, weights, how: (
        _like(values) if how == "none" else values.new_empty(())
    ),
    remember=_remember(0, 1, 2),
    backward=_loss_backward,
)
_loss_gradients = define(
    "masked_loss_gradients(Tensor grad, Tensor values, Tensor mask, Tensor weights, str reduction, "
    "bool for_weights) -> (Tensor, Tensor)",
    cpu=_operations.loss_gradients,
    device=_operations.loss_gradients,
    shapes=lambda grad, values, mask, weights, how, wanted: (
        _like(values),
        weights.new_empty(weights.shape if wanted else 0),
    ),
)

confusion = define(
    "masked_confusion(Tensor truth, Tensor scores, Tensor? mask, Tensor? weights, "
    "Tensor thresholds) -> Tensor",
    cpu=_operations.confusion,
    device=_operations.confusion,
    shapes=lambda truth, scores, mask, weights, thresholds: scores.new_empty(
        (4, *thresholds.shape), dtype=torch.int64 if weights is None else torch.float64
    ),
)
