"""Masked operations that keep the shape and need no statistics."""

import numbers
from typing import Any

import numpy as np

from leantensor.arrays.checks import FLOATS, INTEGERS
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.front_ends import front_end_of, standard_for
from leantensor.masked._arguments import NUMBERS, as_data, as_mask
from leantensor.masked._declarations import APPLY, APPLY_INTO

# From here on a finite number rounds to infinity.
_OVERFLOWS = {"float16": 65520.0, "bfloat16": 2.0**128 - 2.0**119, "float32": 2.0**128 - 2.0**103}


def apply(x: Any, mask: Any, fill: float = 0, *, out: Any = None) -> Any:
    """`x` where the mask keeps it, and the number `fill` elsewhere, in `x`'s dtype.

    `out` has `x`'s shape and dtype, and may be `x` itself. It carries no gradient.
    """
    x = as_data(x, "x", NUMBERS)
    mask, fill = as_mask(mask, x), _checked_fill(fill, dtype_name(x))
    if out is None:
        return APPLY(x, mask, fill)
    front_end = front_end_of(x)
    if front_end_of(out) is not front_end or not (
        isinstance(out, np.ndarray) or front_end.is_writable(out)
    ):
        raise TypeError(f"out is a {type(out).__name__}; it must be a {type(x).__name__}, like x")
    if out.shape != x.shape or dtype_name(out) != dtype_name(x):
        given, needed = (f"{dtype_name(z)} {tuple(z.shape)}" for z in (out, x))
        raise ValueError(f"out is {given}; it must be {needed}, like x")
    if front_end.wants_gradient(x) or front_end.wants_gradient(out):
        raise RuntimeError("out= carries no gradient, but x or out requires one; leave out= out")
    APPLY_INTO(out, x, mask, fill)
    return out


def _checked_fill(fill: Any, dtype: str) -> float:
    number = fill.item() if isinstance(fill, np.generic) else fill
    if not isinstance(number, numbers.Real):
        raise TypeError(f"fill is {fill!r}; it must be a number")
    value: Any = number
    if dtype in FLOATS:
        fits = not _OVERFLOWS.get(dtype, float("inf")) <= abs(value) < float("inf")
    else:
        bits, signed = (
            (int(dtype.partition("int")[2]), dtype[0] == "i") if dtype != "bool" else (1, False)
        )
        lowest = -(2 ** (bits - 1)) if signed else 0
        fits = lowest <= value < lowest + 2**bits and value == int(value)
    if not fits:
        raise ValueError(f"fill is {fill!r}, which x's dtype {dtype} cannot hold")
    return float(value) if dtype in FLOATS else int(value)


def non_neg(w: Any) -> Any:
    """`w` with its negative elements set to 0, in the same dtype. NaN stays NaN."""
    w = as_data(w, "w", FLOATS + INTEGERS)
    return standard_for(w).at_least(w, 0)
