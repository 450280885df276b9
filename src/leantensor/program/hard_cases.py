"""The operands on which kernels tend to go wrong. An error model lists those of its operator.

A test sees the operands that depend on the model's inputs. It gives None if they are not of a kind
that could have the case.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, kind_of

_ROWS = 256  # of a large operand, that are looked at
_VECTOR = 16


class HardCase(NamedTuple):
    name: str
    test: Callable[[Sequence[Array]], bool | None]
    is_size: bool = False


def _case(name: str, kind: str, test: Callable[[Array], object], least_bytes: int = 0) -> HardCase:
    """`test` gets some rows of an operand, in float64."""

    def of_any(operands: Sequence[Array]) -> bool | None:
        fitting = [x for x in operands if kind_of(x.dtype) == kind and x.itemsize >= least_bytes]
        with np.errstate(all="ignore"):
            return any(test(_some_rows(x)) for x in fitting if x.size) if fitting else None

    return HardCase(name, of_any)


def _size(name: str, test: Callable[[tuple[int, ...]], bool]) -> HardCase:
    return HardCase(name, lambda operands: any(test(x.shape) for x in operands if x.ndim), True)


def _some_rows(x: Array) -> Array:
    if x.ndim < 2:
        return x.reshape(1, -1).astype(FLOAT64)
    count = x.size // x.shape[-1]
    places = np.unravel_index(np.arange(0, count, -(-count // _ROWS)), x.shape[:-1])
    return np.asarray(x[places], FLOAT64)


def _has_ties(x: Array) -> bool:
    return any(((x == x.max(at, keepdims=True)).sum(at) > 1).any() for at in (0, 1))


def _has_outlier(x: Array) -> bool:
    sizes = np.abs(x[x != 0])
    return bool(sizes.size and sizes.max() > 256 * np.median(sizes))


TIES = _case("equal maxima", "float", _has_ties)
HALVES = _case("halves", "float", lambda x: (x % 1 == 0.5).any())
ZEROS = _case("zeros", "float", lambda x: not x.all())
NEGATIVE = _case("only negative values", "float", lambda x: (x.max(1) < 0).any())
FAR_BELOW = _case("values below -20", "float", lambda x: (x < -20).any())
FAR_ABOVE = _case("values above 89", "float", lambda x: (x > 89).any())  # exp overflows float32
LARGE = _case("values past 256", "float", lambda x: (abs(x) > 256).any())  # as x² does float16
TINY = _case("tiny values", "float", lambda x: 0 < abs(x).max() < 1e-3)
OUTLIER = _case("an outlier", "float", _has_outlier)
OFFSET = _case("a large mean", "float", lambda x: (abs(x.mean(1)) > 30 * x.std(1)).any())
SIGNED = _case("negative integers", "integer", lambda x: (x < -1).any())
PAST_FLOAT32 = _case("integers past 2^24", "integer", lambda x: (abs(x) > 2**24).any(), 4)
PAST_INT32 = _case("integers past 2^31", "integer", lambda x: (abs(x) > 2**31).any(), 8)
REPEATS = _case("repeated indices", "integer", lambda x: np.unique(x).size < x.size)
UNEQUAL_LENGTHS = _case("unequal lengths", "integer", lambda x: x.min() < x.max())
SINGLE = _size("an axis of 1", lambda shape: 1 in shape[-2:])
SQUARE = _size("equal axes", lambda shape: shape[-1] > 1 and shape[-1] in shape[:-1])
TAIL = _size("a part of a vector", lambda shape: any(x > _VECTOR and x % 2 for x in shape[-2:]))

INTEGERS = (SIGNED, PAST_FLOAT32, PAST_INT32)
