"""The steps in which right implementations differ: the order of a sum, and the side of a tie.

Operators take these steps through the functions here, so that an audit can ask what another
implementation would have given.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT16, FLOAT32, FLOAT64, Array, DType, float_info
from leantensor.program.dtypes import is_float, value_range

_TIE_ROUNDINGS = 8  # x / scale, x * (1 / scale) and adding the zero point first all occur
_MANY_TERMS, _FEWEST_COLUMNS = 2**22, 16


class Manner(NamedTuple):
    plainly_in: DType | None = None  # add terms one after another, in this type
    lean: float = 0.0  # push values towards a neighbouring step, by this share of a step
    factors: Callable[[Array], Array] | None = None  # what becomes of those of each product
    clipped: list[float] | None = None  # is given the share of the values that each scale clips
    unrounded: bool = False  # levels stay floats, neither rounded nor saturated


_MANNER: ContextVar[Manner] = ContextVar("manner", default=Manner())  # noqa: B039  immutable


@contextmanager
def computing(manner: Manner) -> Iterator[None]:
    token = _MANNER.set(manner)
    try:
        yield
    finally:
        _MANNER.reset(token)


def current() -> Manner:
    return _MANNER.get()


def sums_plainly() -> bool:
    return _MANNER.get().plainly_in is not None


def as_terms(x: Array) -> Array:
    """`x` in the type to add it up in, for a sum that already runs one term after another."""
    dtype = _MANNER.get().plainly_in
    return x if dtype is None or not is_float(x.dtype) else x.astype(dtype, copy=False)


def total(x: Array, axes: Sequence[int], *, stashed: bool = False) -> Array:
    """The sum over `axes`, which keep a length of 1. A `stashed` one is never below float32."""
    if not (sums_plainly() and x.size and is_float(x.dtype)):
        return np.asarray(np.sum(x, tuple(axes), keepdims=True))
    axes = sorted(axis % x.ndim for axis in axes)
    shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    terms = np.moveaxis(x if stashed else as_terms(x), axes, range(len(axes)))
    running = np.add.accumulate(terms.reshape(-1, math.prod(shape)), dtype=terms.dtype)
    return np.asarray(running[-1], x.dtype).reshape(shape)


def suits_our_product(a: Array, b: Array, terms: int, columns: int) -> bool:
    """Whether `stacked_product` may stand in for `product`, and is worth compiling for them."""
    manner = _MANNER.get()
    is_usual = manner.plainly_in is None and manner.factors is None
    is_plain = all(x.dtype in (FLOAT16, FLOAT32, FLOAT64) and x.flags.aligned for x in (a, b))
    return is_usual and is_plain and terms >= _MANY_TERMS and columns >= _FEWEST_COLUMNS


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """`a @ b`."""
    dtype, narrow = _MANNER.get().plainly_in, _MANNER.get().factors
    if narrow and is_float(a.dtype):
        a, b = narrow(a), narrow(b)
    if dtype is None or not (is_float(a.dtype) and a.size and b.size):
        return np.asarray(np.matmul(a, b, out=out))
    from leantensor.kernels.cpu.plain_product import plain_product  # only an audit needs LLVM

    result = plain_product(a, b, dtype).astype(a.dtype)
    if out is not None:
        out[...] = result
    return result


def leaning(steps: Array, zero_point: Any = 0, divided_in: DType = FLOAT32) -> Array:
    """A quotient by a scale, as a right implementation might have it just before rounding."""
    lean = _MANNER.get().lean
    if not lean:
        return steps
    width = _TIE_ROUNDINGS * max(float(float_info(divided_in).eps), 2.0**-23) / 2
    shift = np.copysign(width * (np.abs(steps) + np.abs(zero_point)), lean) + lean
    return np.where(np.isfinite(steps), steps + shift, steps).astype(steps.dtype)


def to_steps(steps: Array, zero_point: Array, dtype: DType, divided_in: DType = FLOAT32) -> Array:
    """Round a quotient by a scale to even, shift it and saturate. May overwrite `steps`."""
    offset = zero_point.astype(steps.dtype)
    if _MANNER.get().unrounded:
        return np.asarray(steps + offset)
    steps = leaning(steps, offset, divided_in)
    np.rint(steps, out=steps)
    steps += offset
    lowest, highest = value_range(dtype)
    shares = _MANNER.get().clipped
    if shares is not None and steps.size:
        # A range that starts at zero does the work of a Relu that was dropped.
        below = (steps < lowest - 1) & (offset > lowest)
        shares.append(float(np.mean(below | (steps > highest + 1))))
    np.clip(steps, lowest, highest, out=steps)
    return steps.astype(dtype)
