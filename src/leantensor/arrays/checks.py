"""Checks of plain arguments."""

import numbers
import operator
from typing import Any

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


def as_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; it must be an integer")
    symbolic = type(value).__name__ == "SymInt"  # asking for its value would fix it
    return value if isinstance(value, int) or symbolic else operator.index(value)


def as_number(name: str, value: Any, most: float = float("inf")) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; it must be a number")
    if not 0 <= float(value) <= most:
        raise ValueError(f"{name} is {value}; it must be in [0, {most}]")
    return float(value)
