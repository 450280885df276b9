"""The element types that PyTorch's storage classes stand for."""

from typing import Any

from leantensor.files.pytorch.pickles import Name

_TYPES = {
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "Untyped": ("uint8", 1),
    "Bool": ("bool", 1),
    "ComplexDouble": ("complex128", 16),
    "ComplexFloat": ("complex64", 8),
    "QInt8": ("qint8", 1),
    "QUInt8": ("quint8", 1),
    "QInt32": ("qint32", 4),
    "QUInt4x2": ("quint4x2", 1),
    "QUInt2x4": ("quint2x4", 1),
}


def storage_dtype(kind: Any) -> tuple[str, int]:
    """torch's name for the dtype, and the bytes of one element."""
    name = kind.dotted.rpartition(".")[2].removesuffix("Storage") if isinstance(kind, Name) else ""
    if name not in _TYPES:
        raise ValueError(f"the storage type {kind!r} is unknown")
    return _TYPES[name]
