"""Look at any CPU array as a NumPy array, and hand results back as the caller's kind."""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array, DType, is_ml_dtype, named_dtype, native


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor. Without torch imported, nothing can be one."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(array: Any) -> str:
    """A tensor's or an ndarray's dtype, in the spelling that both share."""
    if isinstance(array, np.ndarray):
        return _numpy_name(array.dtype)
    return str(array.dtype).removeprefix("torch.")


@cache
def _numpy_name(dtype: DType) -> str:
    return dtype.name  # NumPy takes microseconds to build it


def address_of(array: Array) -> int:
    """Where the first element lies. `array.ctypes.data` says the same, ten times slower."""
    # NumPy's ABI puts the data pointer right after the object header.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def as_array(value: Any, name: str) -> Any:
    """A tensor as it is, and anything else as an ndarray."""
    return value if is_tensor(value) else as_numpy(value, name)


def as_kind_of(model: Any, value: Any, name: str) -> Any:
    """`value` as a tensor on `model`'s device if that is a tensor, and else as an ndarray."""
    if not is_tensor(model):
        if getattr(value, "requires_grad", False):
            raise TypeError(f"{name} requires a gradient, which a NumPy result cannot carry")
        return as_numpy(value, name)
    if not is_tensor(value):
        torch = sys.modules["torch"]
        if isinstance(value, list | tuple | int | float):
            # Python floats are float64, and torch would round them to float32.
            tensor = torch.as_tensor(value, device=model.device)
            return (
                torch.as_tensor(value, dtype=torch.float64, device=model.device)
                if tensor.is_floating_point()
                else tensor
            )
        array = as_numpy(value, name)
        return as_tensor(array.astype(native(array.dtype), order="C")).to(model.device)
    if value.device != model.device:
        raise ValueError(
            f"{name} is on {value.device}; it must be on {model.device}, like the data"
        )
    return value


def as_numpy(value: Any, name: str) -> Array:
    """View `value` as an ndarray; arrays are not copied. `name` is the argument, for errors."""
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


def _view_tensor(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on device {tensor.device}; it must be on the CPU")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(
            f"{name} must be a plain dense tensor, not a sparse, nested or quantized one"
        )
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    try:
        dtype = named_dtype(dtype_name(tensor))
    except TypeError:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which NumPy cannot hold") from None
    if is_ml_dtype(dtype):
        # torch will not export these types, but it exports their bits.
        bits = getattr(torch, f"uint{8 * tensor.element_size()}")
        return np.asarray(tensor.view(bits).numpy()).view(dtype)
    return np.asarray(tensor.numpy())


def as_tensor(array: Array) -> Any:
    """View an ndarray as a torch tensor."""
    torch = sys.modules["torch"]
    if is_ml_dtype(array.dtype):
        bits = torch.from_numpy(array.view(f"u{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
