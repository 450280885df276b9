"""Whether torch needs to see an operation, or a kernel may be called behind its back."""

from typing import Any


def torch_is_watching(torch: Any) -> bool:
    """True under torch.compile, jit.trace, vmap, forward-mode autograd and dispatch modes."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )
