"""PyTorch's front end. Importing this imports torch, and registers our operators with it."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from leantensor.arrays import views
from leantensor.arrays.tensors import check_not_freed, wants_gradient
from leantensor.arrays.torch_internals import is_exporting
from leantensor.dispatch.declaration import Declaration
from leantensor.dispatch.front_end import FrontEnd
from leantensor.dispatch.torch_modes import is_ordinary, torch_is_watching
from leantensor.dispatch.torch_operators import WithGradient, compute
from leantensor.dispatch.torch_standard import STANDARD
from leantensor.dispatch.torch_transforms import UNDER_TRANSFORMS, is_transformed

Tensor = torch.Tensor

# Our checks of shapes leave nothing in a trace, as is the case for torch's own.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"leantensor\.")  # type: ignore[attr-defined]


class TorchFrontEnd(FrontEnd):
    standard = STANDARD

    def adopt(self, value: Any, name: str) -> Any:
        check_not_freed(value, name)
        return value

    def convert(self, value: Any, name: str, model: Any) -> Any:
        return views.as_tensor_like(model, value, name)

    def run(self, operation: Declaration, arguments: Sequence[Any]) -> Any:
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        if not torch_is_watching() and all(is_ordinary(x) for x in tensors):
            if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
                return WithGradient.apply(*arguments, operation)  # type: ignore[no-untyped-call]
            return compute(operation, *arguments)
        if operation.portable is not None and is_exporting():
            return operation.portable(STANDARD, *arguments)
        operator = getattr(torch.ops.leantensor, operation.name).default
        if not is_transformed(tensors):
            return operator(*arguments)
        if operation.portable is None:  # torch would silently drop the derivative
            raise NotImplementedError(
                f"leantensor::{operation.name} has no derivative in forward mode or torch.func"
            )
        if not operation.writes:  # a portable form checks no values, so the kernel does
            operator(*[x.detach() if isinstance(x, Tensor) else x for x in arguments])
        return operation.portable(UNDER_TRANSFORMS, *arguments)

    def wants_gradient(self, array: Any) -> bool:
        return wants_gradient(array)

    def is_writable(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def assign(self, target: Any, values: Any) -> None:
        (target.detach() if target.requires_grad else target).copy_(values)

    def sparse_rows(self, rows: Any, values: Any, shape: Sequence[int]) -> Any:
        return torch.sparse_coo_tensor(
            rows[None], values, tuple(shape), is_coalesced=True, check_invariants=False
        )


TORCH = TorchFrontEnd()
