"""Compare what two arrays are, before their values are looked at."""

import sys
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import native
from leantensor.arrays.views import is_tensor
from leantensor.comparison.assertions.messages import attribute_failure
from leantensor.comparison.assertions.options import Failure, IncomparableError, Options
from leantensor.sparse.interop import is_scipy_sparse

_LAYOUTS = ("strided", "jagged", "coo", "csr", "csc", "bsr", "bsc")


def layout_of(array: Any) -> str:
    """A name that torch and SciPy share."""
    if not is_tensor(array):
        return str(array.format) if is_scipy_sparse(array) else "strided"
    if array.layout is sys.modules["torch"].strided:
        return "strided"
    layout = str(array.layout).removeprefix("torch.").removeprefix("sparse_")
    if layout not in _LAYOUTS:
        raise IncomparableError(ValueError, f"Unsupported tensor layout {array.layout}")
    return layout


def device_of(array: Any) -> str:
    if is_tensor(array):
        return "cpu" if array.is_cpu else str(array.device)
    if hasattr(array, "devices"):  # JAX
        names = {"cpu" if x.platform == "cpu" else str(x) for x in array.devices()}
        return ", ".join(sorted(names))
    return "cpu"


def check_attributes(
    a: Any, b: Any, layouts: tuple[str, str], devices: tuple[str, str], options: Options
) -> Failure | None:
    nested = getattr(a, "is_nested", False), getattr(b, "is_nested", False)
    if nested[0] != nested[1]:
        return attribute_failure("is_nested", *nested)
    if not nested[0] and a.shape != b.shape:
        return attribute_failure("shape", a.shape, b.shape)
    quantized = getattr(a, "is_quantized", False), getattr(b, "is_quantized", False)
    if quantized[0] != quantized[1]:
        return attribute_failure("is_quantized", *quantized)
    if quantized[0] and a.qscheme() != b.qscheme():
        return attribute_failure("qscheme()", a.qscheme(), b.qscheme())
    if layouts[0] != layouts[1]:
        if options.check_layout and not options.sparse_by_value:
            shown = (getattr(x, "layout", name) for x, name in zip((a, b), layouts, strict=True))
            return attribute_failure("layout", *shown)
    elif (
        options.check_stride
        and layouts[0] == "strided"
        and not nested[0]
        and _strides(a) != _strides(b)
    ):
        return attribute_failure("stride()", _strides(a), _strides(b))
    if options.check_device and devices[0] != devices[1]:
        return attribute_failure("device", *devices)
    if options.check_dtype and a.dtype is not b.dtype and _dtype(a) != _dtype(b):
        return attribute_failure("dtype", a.dtype, b.dtype)
    return None


def _strides(array: Any) -> tuple[float, ...]:
    """In elements, as torch counts them."""
    if is_tensor(array):
        return tuple(array.stride())
    size = array.itemsize
    return tuple(step / size if step % size else step // size for step in array.strides)


def _dtype(array: Any) -> str:
    dtype = array.dtype  # byte order is storage, not type
    return native(dtype).name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
