"""Look at any CPU array as a NumPy array, and hand results back as the caller's kind."""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array, DType, is_ml_dtype, named_dtype, native
from leantensor.arrays.tensors import check_not_freed, internals, readable, wants_gradient
from leantensor.arrays.tensors import is_tensor as is_tensor


def dtype_name(array: Any) -> str:
    """A tensor's or an ndarray's dtype, in the spelling that both share."""
    if isinstance(array.dtype, np.dtype):
        return _numpy_name(array.dtype)
    return str(array.dtype).removeprefix("torch.")


@cache
def _numpy_name(dtype: DType) -> str:
    return dtype.name  # NumPy takes microseconds to build it


def address_of(array: Array) -> int:
    """Where the first element lies. `array.ctypes.data` says the same, ten times slower."""
    # NumPy's ABI puts the data pointer right after the object header.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def as_tensor_like(model: Any, value: Any, name: str) -> Any:
    """`value` as a tensor on the device of the tensor `model`."""
    torch = sys.modules["torch"]
    if isinstance(value, (int, float)):  # filled in on the device, where a copy would block
        kind = torch.bool if isinstance(value, bool) else torch.int64
        dtype = torch.float64 if isinstance(value, float) else kind
        return torch.full((), value, dtype=dtype, device=model.device)
    if isinstance(value, (list, tuple)):
        if _holds_gradient(value):
            raise TypeError(
                f"{name} is a list of tensors that require a gradient, which would be lost; "
                f"pass torch.stack({name})"
            )
        tensor = torch.as_tensor(value, device=model.device)
        if tensor.is_floating_point():  # Python's floats are float64, which torch has rounded
            return torch.as_tensor(value, dtype=torch.float64, device=model.device)
        return tensor
    if not is_tensor(value):
        array = as_numpy(value, name)
        return as_tensor(array.astype(native(array.dtype), order="C")).to(model.device)
    if value.device != model.device:
        raise ValueError(
            f"{name} is on {value.device}; it must be on {model.device}, like the data"
        )
    check_not_freed(value, name)
    return value


def _holds_gradient(items: list[Any] | tuple[Any, ...]) -> bool:
    return any(
        _holds_gradient(x) if isinstance(x, (list, tuple)) else wants_gradient(x)
        for x in items
        if type(x) is not int
    )


def refuse_gradient(value: Any, name: str, advice: str = "pass its .detach()") -> None:
    if wants_gradient(value):
        raise TypeError(f"{name} requires a gradient, which a NumPy result cannot carry; {advice}")


def as_numpy(value: Any, name: str) -> Array:
    """View `value` as an ndarray; arrays are not copied. `name` is the argument, for errors.

    A tensor is only borrowed, and its owner may resize it later. So a view that outlives the
    caller's call must go through `kept`.
    """
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        return _view_tensor(value, name)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)"
        )
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from None


class _Borrowed:
    """Shows a tensor's memory to NumPy. `Tensor.numpy` would forbid resizing it for good."""

    __slots__ = ("__array_interface__", "storage")
    __array_interface__: dict[str, Any]
    storage: Any


def _view_tensor(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on device {tensor.device}; it must be on the CPU")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(
            f"{name} must be a plain dense tensor, not a sparse, nested or quantized one"
        )
    tensor = readable(tensor, name)
    if tensor.is_conj() or tensor.is_neg():
        tensor = readable(tensor.detach().resolve_conj().resolve_neg(), name)
    try:
        dtype, code = _described(tensor.dtype)
    except TypeError:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which NumPy cannot hold") from None
    if not tensor.nbytes:
        return np.empty(tensor.shape, dtype)
    steps = None if tensor.is_contiguous() else tuple(x * dtype.itemsize for x in tensor.stride())
    borrowed = _Borrowed()
    borrowed.storage = tensor.untyped_storage()
    borrowed.__array_interface__ = {
        "data": (tensor.data_ptr(), False),
        "shape": tensor.shape,
        "strides": steps,
        "typestr": code,
        "version": 3,
    }
    view = np.asarray(borrowed)
    return view if view.dtype is dtype else view.view(dtype)


@cache
def _described(torch_dtype: Any) -> tuple[DType, str]:
    """NumPy's dtype, and how the array interface spells it, or for ml_dtypes its bits."""
    dtype = named_dtype(str(torch_dtype).removeprefix("torch."))
    return dtype, np.dtype(f"u{dtype.itemsize}").str if is_ml_dtype(dtype) else dtype.str


def kept(array: Array) -> Array:
    """`array`, safe to hold on to: a tensor whose memory it shares can no longer be resized."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, _Borrowed):
        torch = sys.modules["torch"]
        with internals().outside_transforms():  # exporting it is the only way to lock a storage
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(owner.storage).numpy()
    return array


def as_tensor(array: Array) -> Any:
    """View an ndarray as a torch tensor."""
    torch = sys.modules["torch"]
    if is_ml_dtype(array.dtype):
        bits = torch.from_numpy(array.view(f"u{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
