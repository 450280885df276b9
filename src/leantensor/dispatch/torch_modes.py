"""Whether torch needs to see an operation, or a kernel may be called behind its back.

Importing this imports torch.
"""

from typing import Any

import torch

from leantensor.arrays.torch_internals import (
    are_transforms_active,
    count_modes,
    is_pre_dispatch,
    is_tracing,
    may_be_in_forward_mode,
)
from leantensor.dispatch.devices import cpu_route


def torch_is_watching() -> bool:
    """True under torch.compile, jit.trace, vmap, forward-mode autograd and dispatch modes."""
    return bool(
        torch.compiler.is_compiling()
        or count_modes()
        or is_pre_dispatch()
        or are_transforms_active()
        or is_tracing()
        or may_be_in_forward_mode()
    )


def may_bypass_torch() -> bool:
    """Whether CPU tensors may go to a kernel as bare addresses."""
    return not torch_is_watching() and cpu_route() == "cpu"


def is_ordinary(tensor: Any) -> bool:
    """Whether torch's dispatcher would hand this tensor to a kernel just as it is."""
    return bool(
        (type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter)
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
    )
