"""The one check between a torch tensor and a pointer, for every device."""

import importlib
import sys
from typing import Any

INTERNALS = "leantensor.arrays.torch_internals"
_BY_ROW, _BY_COLUMN = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_SPARSE_PARTS = {
    "coo": ("_indices", "_values"),
    **dict.fromkeys(("csr", "bsr"), (*_BY_ROW, "values")),
    **dict.fromkeys(("csc", "bsc"), (*_BY_COLUMN, "values")),
}


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor. Without torch imported, nothing can be one."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def internals() -> Any:
    """`torch_internals`, for code that must not import torch. `torch.compile` cannot trace this."""
    return sys.modules.get(INTERNALS) or importlib.import_module(INTERNALS)


def owns_its_elements(tensor: Any) -> bool:
    """Whether every element of a dense tensor lies in real memory, where its strides say."""
    try:
        storage = tensor.untyped_storage()
        address = storage.data_ptr()  # torch refuses for what only stands for data
    except RuntimeError:
        return False
    needed = _bytes_needed(tensor)
    return not needed or (address != 0 and needed <= storage.nbytes())


def plain_address(value: Any) -> int:
    """Where a plain, contiguous CPU tensor with elements of its own lies. For anything else, 0."""
    torch = sys.modules["torch"]
    if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
        return 0
    try:
        storage, address, size = value.untyped_storage(), value.data_ptr(), value.nbytes
        fits = size and address + size <= storage.data_ptr() + storage.nbytes()
    except RuntimeError:
        return 0
    is_plain = value.is_cpu and value.is_contiguous() and not (value.is_nested or value.is_neg())
    return address if fits and is_plain else 0


def _bytes_needed(tensor: Any) -> int:
    if not (size := tensor.nbytes):
        return 0
    if not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        size = (1 + sum((length - 1) * step for length, step in axes)) * tensor.itemsize
    return int(size + tensor.storage_offset() * tensor.itemsize)


def readable(tensor: Any, name: str) -> Any:
    """A tensor of the same values that a kernel may read: nearly always `tensor` itself."""
    if owns_its_elements(tensor) or not _reaches_kernels(tensor):
        return tensor
    if (inner := internals().inside_wrapper(tensor)) is not None:
        return readable(inner, name)
    if internals().is_zero_tensor(tensor):
        torch = sys.modules["torch"]
        return readable(torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device), name)
    raise _refusal(tensor, name)


def check_writable(tensor: Any, name: str) -> None:
    """Raise unless a kernel may write to this very tensor."""
    if not owns_its_elements(tensor) and _reaches_kernels(tensor):
        raise _refusal(tensor, name)


def _reaches_kernels(tensor: Any) -> bool:
    return bool(tensor.is_cpu or tensor.is_cuda)  # any other is left to torch's own operations


def check_not_freed(tensor: Any, name: str) -> None:
    """Refuse, before torch's own operations crash on it, a tensor that has lost its memory.

    Tensors that only stand for data pass, because torch may be tracing.
    """
    torch = sys.modules["torch"]
    if (
        torch.compiler.is_compiling()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or tensor.is_nested
        or torch.jit.is_tracing()
        or owns_its_elements(tensor)
        or not _reaches_kernels(tensor)
    ):
        return
    if _has_storage(tensor) and _is_cut_short(tensor):
        raise _refusal(tensor, name)
    for part in _SPARSE_PARTS.get(str(tensor.layout).removeprefix("torch.sparse_"), ()):
        check_not_freed(getattr(tensor, part)(), name)


def _has_storage(tensor: Any) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def _is_cut_short(tensor: Any) -> bool:
    # Some quantized types pack several elements into a byte.
    packed = {"torch.quint4x2": 2, "torch.quint2x4": 4}.get(str(tensor.dtype), 1)
    return bool(tensor.untyped_storage().nbytes() * packed < _bytes_needed(tensor))


def _refusal(tensor: Any, name: str) -> Exception:
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        advice = "its .to_local() or .full_tensor()" if is_sharded(tensor) else "a plain tensor"
        return TypeError(
            f"{name} is a {type(tensor).__name__}, which has no memory of its own; pass {advice}"
        )
    if _has_storage(tensor) and _is_cut_short(tensor):
        return ValueError(
            f"{name} has shape {tuple(tensor.shape)} and needs {_bytes_needed(tensor)} bytes, but "
            f"its storage was freed or shrunk to {tensor.untyped_storage().nbytes()}; bring its "
            "data back first"
        )
    return TypeError(f"{name} has no memory of its own, as inside vmap; it must be a plain tensor")


def is_sharded(value: object) -> bool:
    """Whether this is a DTensor."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return sharded is not None and isinstance(value, sharded)


def wants_gradient(value: Any) -> bool:
    """Whether autograd, backward or forward, follows what is computed from `value`."""
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    return bool(value.requires_grad and torch.is_grad_enabled()) or has_tangent(value)


def has_tangent(tensor: Any) -> bool:
    return sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None
