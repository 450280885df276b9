"""Each declared operation as `torch.ops.leantensor.<name>`, and as a cheaper eager function."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch

from leantensor.arrays.tensors import check_writable, readable
from leantensor.arrays.torch_internals import unknown_size
from leantensor.arrays.views import as_numpy, as_tensor
from leantensor.dispatch.declaration import Declaration, Result, for_each_declaration
from leantensor.dispatch.devices import on_host
from leantensor.dispatch.torch_standard import STANDARD
from leantensor.dispatch.torch_transforms import portable_pullback

Tensor = torch.Tensor
_LIBRARY = torch.library.Library("leantensor", "FRAGMENT")


def compute(operation: Declaration, *arguments: Any) -> Any:
    """Run the kernel for the arguments' device. Autograd does not see it."""
    named = zip(arguments, operation.argument_names, strict=True)
    if operation.writes:
        check_writable(arguments[0], operation.argument_names[0])
    if on_host(arguments[0]):
        results = operation.cpu(*[as_numpy(x, n) if isinstance(x, Tensor) else x for x, n in named])
        if isinstance(results, tuple):
            return tuple(map(as_tensor, results))
        results = None if results is None else as_tensor(np.asarray(results))
    else:
        portable: Any = operation.portable
        kernel = operation.gpu or partial(portable, STANDARD)
        with torch.no_grad():
            results = kernel(*[readable(x, n) if isinstance(x, Tensor) else x for x, n in named])
    if operation.writes:  # or a backward pass would use the changed values
        torch.autograd.graph.increment_version(arguments[0])
    return results


def _remember(operation: Declaration, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.pull = None
    if operation.gradient is None and (operation.portable is None or isinstance(output, tuple)):
        return
    gradient = operation.gradient or partial(portable_pullback, operation)
    ctx.wanted = wanted = set(compress(operation.argument_names, ctx.needs_input_grad))
    ctx.pull, arrays, ctx.settings = gradient(wanted, output, *inputs)
    ctx.save_for_backward(*arrays)
    if isinstance(output, tuple):
        ctx.mark_non_differentiable(*output[operation.differentiable :])


def _pull_back(operation: Declaration, ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.pull is None:
        raise RuntimeError(
            f"leantensor::{operation.name} has no derivative, so this gradient has none either"
        )
    found = ctx.pull(*upstream[: operation.differentiable], *ctx.saved_tensors, *ctx.settings)
    names = operation.argument_names
    return tuple(found.get(name) if name in ctx.wanted else None for name in names)


class WithGradient(torch.autograd.Function):
    """`apply(*arguments, operation)` costs a third of an operator's way through the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        *arguments, operation = given
        ctx.operation, output = operation, compute(operation, *arguments)
        _remember(operation, ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_pull_back(ctx.operation, ctx, *upstream), None


def _without_data(operation: Declaration, *arguments: Any) -> Any:
    results = operation.shapes(*arguments)
    unknown: Any = None
    if results is None:
        return None
    tensors = []
    for shape, dtype, order in [results] if isinstance(results, Result) else results:
        if unknown is None and any(size is None for size in shape):
            unknown = _unknown_size(even_if_discouraged=operation.portable is None)
        tensors.append(
            torch.empty_permuted(
                [unknown if size is None else size for size in shape],
                list(range(len(shape)) if order is None else order),
                dtype=getattr(torch, dtype),
                device=arguments[0].device,
            )
        )
    return tensors[0] if isinstance(results, Result) else tuple(tensors)


def _unknown_size(even_if_discouraged: bool) -> Any:
    """Without `fullgraph`, torch breaks the graph at a size that depends on values, lest the
    user's code branch on it. No such code follows a gradient."""
    context = torch.library.get_ctx()
    return unknown_size(context) if even_if_discouraged else context.new_dynamic_size()


def _item_by_item(operation: Declaration, info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
    """Under `vmap`. torch's own fallback does the same, with a warning."""
    operator = getattr(torch.ops.leantensor, operation.name).default
    columns = [
        x.unbind(axis) if isinstance(axis, int) else [x] * info.batch_size
        for x, axis in zip(arguments, axes, strict=True)
    ]
    results = [operator(*item) for item in zip(*columns, strict=True)]
    if not results:
        raise RuntimeError(f"leantensor::{operation.name} cannot be mapped over an axis of size 0")
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


def _register(operation: Declaration) -> None:
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * operation.waits]
    name = f"leantensor::{operation.name}"
    _LIBRARY.define(operation.name + operation.signature, tags=tags)
    _LIBRARY.impl(operation.name, partial(compute, operation), "CompositeExplicitAutograd")
    torch.library.register_fake(name, partial(_without_data, operation), lib=_LIBRARY)
    if not operation.writes:
        torch.library.register_autograd(
            name,
            partial(_pull_back, operation),
            setup_context=partial(_remember, operation),
            lib=_LIBRARY,
        )
        torch.library.register_vmap(name, partial(_item_by_item, operation), lib=_LIBRARY)


for_each_declaration(_register)
