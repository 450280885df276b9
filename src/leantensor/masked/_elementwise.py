"""Masked operations that keep the shape and need no statistics."""

from typing import Any

import numpy as np

from leantensor.arrays.checks import FLOATS, INTEGERS
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.front_ends import front_end_of, standard_for
from leantensor.masked._arguments import NUMBERS, as_data, as_fill, as_mask
from leantensor.masked._declarations import APPLY, APPLY_INTO


def apply(x: Any, mask: Any, fill: float = 0, *, out: Any = None) -> Any:
    """`x` where the mask keeps it, and the number `fill` elsewhere, in `x`'s dtype.

    `out` has `x`'s shape and dtype, and may be `x` itself. It carries no gradient.
    """
    x = as_data(x, "x", NUMBERS, beside=[mask])
    mask, fill = as_mask(mask, x), as_fill(fill, dtype_name(x))
    if out is None:
        return APPLY(x, mask, fill)
    front_end = front_end_of(x)
    if not front_end.writes:
        raise TypeError("out was given, but JAX arrays cannot be written to; leave out= out")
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


def non_neg(w: Any) -> Any:
    """`w` with its negative elements set to 0, in the same dtype. NaN stays NaN."""
    w = as_data(w, "w", FLOATS + INTEGERS)
    return standard_for(w).at_least(w, 0)
