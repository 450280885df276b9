"""NumPy's types as ONNX and its runtimes know them."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper


def onnx_type_of(dtype: np.dtype[Any]) -> int:
    if dtype.kind in "OUST":
        return TensorProto.STRING
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def is_numpy_number(dtype: np.dtype[Any]) -> bool:
    """False for strings and for ml_dtypes' types, which runtimes do not take as arrays."""
    return issubclass(dtype.type, np.number | np.bool_)
