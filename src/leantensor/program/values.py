"""The values that flow between nodes."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

# An array; a list of arrays for a sequence; None for an empty optional.
Value: TypeAlias = Any
Values: TypeAlias = Mapping[str, Value]
Dim: TypeAlias = int | str | None


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A declared value. `dtype` and `shape` are None where the model does not say.

    For a sequence or an optional they describe the tensors inside it.
    """

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[Dim, ...] | None = None
    is_sequence: bool = False
    is_optional: bool = False
    # The declaration as written, which can also be of a kind that the fields cannot hold (a map).
    proto: Any = field(default=None, compare=False, repr=False)

    @property
    def is_numeric_tensor(self) -> bool:
        """As far as is known."""
        holds_strings = self.dtype is not None and self.dtype.kind == "O"
        return not (self.is_sequence or self.is_optional or holds_strings)


def format_shape(shape: Iterable[Dim]) -> str:
    return "[" + ", ".join("?" if dim is None else str(dim) for dim in shape) + "]"


_name_of = functools.lru_cache(64)(str)  # NumPy works it out anew each time.


def describe_value(value: Value) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return f"{_name_of(value.dtype)} {format_shape(value.shape)}"
    if isinstance(value, list):
        return f"a sequence of {len(value)}"
    return "none" if value is None else type(value).__name__


def read_only(value: Value) -> Value:
    """A view that cannot be written to. The original stays as it is."""
    if isinstance(value, list):
        return [read_only(item) for item in value]
    if not isinstance(value, np.ndarray | np.generic):
        return value
    view = np.asarray(value).view()
    view.flags.writeable = False
    return view


def copy_value(value: Value) -> Value:
    if isinstance(value, list):
        return [copy_value(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value


def count_bytes(value: Value) -> int:
    if isinstance(value, list):
        return sum(map(count_bytes, value))
    return int(getattr(value, "nbytes", 0))
