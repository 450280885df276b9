"""The masked operations and their gradients, declared for every front end."""

import importlib
from collections.abc import Callable
from typing import Any

from leantensor.arrays.layout import order_of
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.declaration import Pullback, Result, like
from leantensor.dispatch.front_ends import Operation
from leantensor.masked import _operations, _portable
from leantensor.masked._additive import refuse_additive
from leantensor.masked._slices import Array, Axes, group_axes, reduced_dtype, reduced_shape


def _declare(name: str, signature: str, shapes: Callable[..., Any], **rest: Any) -> Operation:
    """Its kernels and its portable form are the functions of this name."""
    kernel = getattr(_operations, name)

    def cpu(*arguments: Any) -> Any:
        mask = arguments[operation.argument_names.index("mask")]
        if mask is not None:
            refuse_additive(mask)  # only here: on a device, looking would mean waiting
        return kernel(*arguments)

    portable = getattr(_portable, name, None)
    operation = Operation(
        f"masked_{name}", signature, shapes, cpu, kernel, portable, xla=_in_xla, **rest
    )
    return operation


def _in_xla(*arguments: Any) -> Any:
    return importlib.import_module("leantensor.masked._xla").run(*arguments)  # it imports JAX


def _per_slice(x: Array, axes: Axes, dtype: str | None = None) -> Result:
    return Result(reduced_shape(x.shape, axes), dtype or dtype_name(x))


def _for(name: str, operation: Operation) -> Callable[..., dict[str, Any]]:
    """The backward pass in which `operation` gives the gradient of the argument `name`."""
    return lambda *arguments: {name: operation(*arguments)}


APPLY: Operation = _declare(
    "apply",
    "(Tensor x, Tensor mask, Scalar fill) -> Tensor",
    lambda x, *_: like(x),
    gradient=lambda wanted, out, x, mask, fill: Pullback(_for("x", APPLY), [mask], [0]),
)
APPLY_INTO = _declare(
    "apply_into", "(Tensor(a!) out, Tensor x, Tensor mask, Scalar fill) -> ()", lambda *_: None
)


def _reduce_gradient(_: Any, out: Array, x: Array, mask: Array, axes: Axes, kind: str) -> Pullback:
    if kind in ("max", "min"):
        return Pullback(_for("x", _EXTREME_GRADIENT), [x, mask, out], [axes])
    return Pullback(_for("x", _SPREAD), [mask], [x.shape, order_of(x), axes, kind])


REDUCE = _declare(
    "reduce",
    "(Tensor x, Tensor mask, int[] axes, str kind) -> Tensor",
    lambda x, mask, axes, kind: _per_slice(x, axes, reduced_dtype(dtype_name(x), kind)),
    gradient=_reduce_gradient,
)
_SPREAD = _declare(
    "spread",
    "(Tensor grad, Tensor mask, SymInt[] shape, int[] order, int[] axes, str kind) -> Tensor",
    lambda grad, mask, shape, order, *_: Result(shape, dtype_name(grad), order),
    gradient=lambda wanted, out, grad, mask, *rest: Pullback(
        _for("grad", REDUCE), [mask], rest[2:]
    ),
)
_EXTREME_GRADIENT = _declare(
    "extreme_gradient",
    "(Tensor grad, Tensor x, Tensor mask, Tensor extremes, int[] axes) -> Tensor",
    lambda grad, x, *_: like(x),
)

MOMENTS = _declare(
    "moments",
    "(Tensor x, Tensor mask, int[] axes, float correction) -> (Tensor, Tensor)",
    lambda x, mask, axes, _: [_per_slice(x, axes)] * 2,
    gradient=lambda wanted, out, x, mask, *rest: Pullback(
        _for("x", _MOMENTS_GRADIENT), [x, mask], rest
    ),
    differentiable=2,
)
_MOMENTS_GRADIENT: Operation = _declare(
    "moments_gradient",
    "(Tensor mean_grad, Tensor variance_grad, Tensor x, Tensor mask, int[] axes, "
    "float correction) -> Tensor",
    lambda mean_grad, variance_grad, x, *_: like(x),
)


def _with_gradient(name: str, extra: str, shapes: Callable[..., Any], kept: str) -> Operation:
    """One of softmax's family. Its gradient needs the mask, and `kept`: "x" or "result"."""
    signature = "({}, Tensor mask, int[] axes{}) -> Tensor"
    back = _declare(
        f"{name}_gradient",
        signature.format(f"Tensor grad, Tensor {kept}", ""),
        lambda grad, model, *_: like(model),
    )

    def gradient(_: Any, out: Array, x: Array, mask: Array, axes: Axes, *__: Any) -> Pullback:
        return Pullback(_for("x", back), [x if kept == "x" else out, mask], [axes])

    return _declare(name, signature.format("Tensor x", extra), shapes, gradient=gradient)


SOFTMAX = _with_gradient("softmax", "", lambda x, *_: like(x), "result")
LOG_SOFTMAX = _with_gradient("log_softmax", ", Scalar fill", lambda x, *_: like(x), "result")
LOGSUMEXP = _with_gradient("logsumexp", "", lambda x, mask, axes: _per_slice(x, axes), "x")


def _for_norm(operation: Operation) -> Callable[..., dict[str, Any]]:
    return lambda *given: dict(zip(("x", "weight", "bias"), operation(*given), strict=True))


GROUP_NORM = _declare(
    "group_norm",
    "(Tensor x, Tensor mask, Tensor? weight, Tensor? bias, int groups, float eps) "
    "-> (Tensor, Tensor, Tensor)",
    lambda x, *rest: [like(x), *[_per_slice(x, group_axes(x.ndim, rest[3])[0], "float64")] * 2],
    gradient=lambda wanted, out, x, mask, weight, bias, *rest: Pullback(
        _for_norm(_GROUP_NORM_GRADIENTS), [x, mask, weight, *out[1:]], rest
    ),
)
_GROUP_NORM_GRADIENTS: Operation = _declare(
    "group_norm_gradients",
    "(Tensor grad, Tensor x, Tensor mask, Tensor? weight, Tensor mean, Tensor variance, "
    "int groups, float eps) -> (Tensor, Tensor, Tensor)",
    lambda grad, x, *rest: [
        like(x),
        *[_per_slice(x, [0, *group_axes(x.ndim, rest[4])[1]], "float64")] * 2,
    ],
)


def _batch_norm_gradient(
    wanted: set[str], out: tuple[Array, ...], x: Array, mask: Array, weight: Array, bias: Array,
    mean: Array, variance: Array, axes: Axes, eps: float,
) -> Pullback:  # fmt: skip
    return Pullback(
        _for_norm(BATCH_NORM_GRADIENTS),
        [x, mask, weight, *out[1:3]],
        [axes, eps, mean is None, "x" in wanted],
    )


BATCH_NORM = _declare(
    "batch_norm",
    "(Tensor x, Tensor mask, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, "
    "int[] axes, float eps) -> (Tensor, Tensor, Tensor, Tensor)",
    lambda x, *rest: [like(x), *[_per_slice(x, rest[5], "float64")] * 3],
    gradient=_batch_norm_gradient,
)
BATCH_NORM_GRADIENTS = _declare(
    "batch_norm_gradients",
    "(Tensor grad, Tensor x, Tensor mask, Tensor? weight, Tensor mean, Tensor variance, "
    "int[] axes, float eps, bool from_batch, bool for_x) -> (Tensor, Tensor, Tensor)",
    lambda grad, x, *rest: [
        like(x) if rest[-1] else Result((0,), dtype_name(x)),
        *[_per_slice(x, rest[4], "float64")] * 2,
    ],
)
BATCH_STATISTICS = _declare(
    "batch_statistics",
    "(Tensor x, Tensor mask, int[] axes) -> (Tensor, Tensor, Tensor)",
    lambda x, mask, axes: [_per_slice(x, axes, "float64")] * 3,
)
BATCH_NORM_INPUT_GRADIENT = _declare(
    "batch_norm_input_gradient",
    "(Tensor grad, Tensor x, Tensor mask, Tensor? weight, Tensor mean, Tensor variance, "
    "Tensor weight_share, Tensor bias_share, int[] axes, float eps) -> Tensor",
    lambda grad, x, *_: like(x),
)


def _loss_gradient(wanted: set[str], _: Array, *arguments: Any) -> Pullback:
    return Pullback(
        lambda *given: dict(zip(("values", "weights"), _LOSS_GRADIENTS(*given), strict=True)),
        arguments[:3],
        [arguments[3], "weights" in wanted],
    )


LOSS = _declare(
    "loss",
    "(Tensor values, Tensor mask, Tensor weights, str reduction) -> Tensor",
    lambda x, mask, weights, how: like(x) if how == "none" else Result((), dtype_name(x)),
    gradient=_loss_gradient,
)
_LOSS_GRADIENTS = _declare(
    "loss_gradients",
    "(Tensor grad, Tensor values, Tensor mask, Tensor weights, str reduction, bool for_weights) "
    "-> (Tensor, Tensor)",
    lambda grad, values, mask, weights, how, wanted: [
        like(values),
        Result(weights.shape if wanted else (0,), dtype_name(weights)),
    ],
)

CONFUSION = _declare(
    "confusion",
    "(Tensor truth, Tensor scores, Tensor? mask, Tensor? weights, Tensor thresholds) -> Tensor",
    lambda truth, scores, mask, weights, thresholds: Result(
        (4, *thresholds.shape), "int64" if weights is None else "float64"
    ),
    waits=True,
)
