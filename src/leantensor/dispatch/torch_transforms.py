"""Derivatives that no kernel has: torch takes them of an operation's portable form."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from leantensor.arrays.tensors import has_tangent
from leantensor.arrays.torch_internals import is_deriving, unwrapped
from leantensor.dispatch.declaration import Declaration, Pullback
from leantensor.dispatch.sparsity_warning import warn_of_dense_gradient
from leantensor.dispatch.torch_standard import STANDARD, TorchStandard

Tensor = torch.Tensor


def is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether `torch.func` or forward mode differentiates, neither of which can use a kernel."""
    if is_deriving(tensors):
        return any(x.is_floating_point() for x in tensors)
    return any(has_tangent(x) for x in tensors)


def layers_of(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor, and what each transform has wrapped. The last holds all items of a `vmap`."""
    yield tensor
    while (inner := unwrapped(tensor)) is not tensor:
        yield (tensor := inner)


class _UnderTransforms(TorchStandard):
    def take(self, table: Any, ids: Any, sparse: bool = False, frozen: int = -1) -> Any:
        # torch cannot batch a sparse gradient, and `jacrev` batches only after the forward pass.
        if sparse and torch.compiler.is_compiling():
            sparse = False
        elif sparse and any(x.requires_grad for x in list(layers_of(table))[:-1]):
            sparse = False
            warn_of_dense_gradient(
                self, "sparse=True is ignored under torch.func, which gives a dense gradient"
            )
        return super().take(table, ids, sparse, frozen)


UNDER_TRANSFORMS = _UnderTransforms(torch)


def portable_pullback(
    operation: Declaration, wanted: set[str], _: Any, *arguments: Any
) -> Pullback:
    """As a declaration's `gradient`, for an operation that states none."""
    names, portable = operation.argument_names, operation.portable
    assert portable is not None
    given = dict(zip(names, arguments, strict=True))
    settings = {name: x for name, x in given.items() if not isinstance(x, Tensor)}
    kept = [name for name in names if name not in settings]

    def pull(upstream: Tensor, *arrays: Tensor) -> Any:
        known = settings | dict(zip(kept, arrays, strict=True))

        def form(moving: dict[str, Tensor]) -> Any:
            return portable(STANDARD, *((known | moving)[name] for name in names))

        (found,) = torch.func.vjp(form, {name: known[name] for name in wanted})[1](upstream)
        return found

    return Pullback(pull, [given[name] for name in kept])
