"""Register an operation with torch. Importing this imports torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from leantensor.arrays.tensors import check_writable, readable
from leantensor.arrays.views import as_numpy, as_tensor
from leantensor.dispatch.devices import on_host

_LIBRARY = torch.library.Library("leantensor", "FRAGMENT")


def define(
    schema: str,
    *,
    cpu: Callable[..., Any],
    device: Callable[..., Any],
    shapes: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    remember: Callable[..., None] | None = None,
) -> Any:
    """`torch.ops.leantensor.<name>`. `cpu` gets ndarrays; `device`, any other device's tensors.

    `shapes` gives its results without data, for tracing.
    `remember(ctx, inputs, output)` and `backward(ctx, *gradients)` are its autograd formula.
    An operator without results writes to its first argument.
    """
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    names, writes = [x.name for x in torch._C.parse_schema(schema).arguments], "!" in schema

    def run(*arguments: Any) -> Any:
        if writes:
            check_writable(arguments[0], names[0])
        arguments = tuple(
            readable(x, label) if torch.is_tensor(x) else x
            for x, label in zip(arguments, names, strict=True)
        )
        if on_host(arguments[0]):
            results = cpu(*(as_numpy(x, name) if torch.is_tensor(x) else x for x in arguments))
            if isinstance(results, tuple):
                return tuple(map(as_tensor, results))
            results = None if results is None else as_tensor(np.asarray(results))
        else:
            with torch.no_grad():
                results = device(*arguments)
        if results is None:
            # Autograd cannot see a kernel's writes, and would use the changed values.
            torch.autograd.graph.increment_version(arguments[0])
        return results

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"leantensor::{name}", shapes, lib=_LIBRARY)
    operator = getattr(torch.ops.leantensor, name).default

    if schema.endswith("-> ()"):
        return operator

    def refuse(*_: Any) -> None:
        raise RuntimeError(
            f"leantensor::{name} has no derivative, so this gradient has none either"
        )

    torch.library.register_autograd(
        operator, backward or refuse, setup_context=remember, lib=_LIBRARY
    )
    return operator


def refuse_forward_mode(*tensors: torch.Tensor | None) -> None:
    """torch would silently drop the tangents of an operator like ours."""
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError("leantensor's operators have no forward-mode derivatives")
