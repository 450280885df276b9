"""Whether torch needs to see an operation, or a kernel may be called behind its back."""

from typing import Any

from leantensor.dispatch.devices import cpu_route


def torch_is_watching(torch: Any) -> bool:
    """True under torch.compile, jit.trace, vmap, forward-mode autograd and dispatch modes."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.autograd.forward_ad._current_level >= 0
    )


def may_bypass_torch(torch: Any) -> bool:
    """Whether CPU tensors may go to a kernel as bare addresses."""
    return not torch_is_watching(torch) and cpu_route() == "cpu"


def is_exporting(torch: Any) -> bool:
    """Whether what is recorded must later run without leantensor."""
    # Inside `torch.compile`, torch 2.8 takes `is_exporting()` to be true.
    return bool(torch.compiler._is_exporting_flag or torch.jit.is_tracing())


def is_ordinary(torch: Any, tensor: Any) -> bool:
    """Whether torch's dispatcher would hand this tensor to a kernel just as it is."""
    return bool(
        (type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter)
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_neg())
    )
