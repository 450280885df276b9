"""Rounding at random, written once for kernel vectors, ndarrays and tensors alike.

The noise is a hash of counters, so it has no state and does not depend on who computes a row.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Values: TypeAlias = Any

_DROPPED_BITS = {"bfloat16": 16, "float16": 13}
HALF_DTYPES = frozenset(_DROPPED_BITS)
_KEY_MASK = 2**60 - 1
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14


class Bits(NamedTuple):
    """What the formulas need besides operators. Integers wrap around."""

    narrowed: Callable[[Values], Values]  # the low half of an int64, as an int32
    of_float: Callable[[Values], Values]  # a float32's bits, as an int32
    as_float: Callable[[Values], Values]
    where: Callable[[Values, Values, Values], Values]


def key_of(parameter: int, step: Values) -> Values:
    """What the rows of one parameter count from in one step. `step` is an int, or int64."""
    return (step * 0x09E3779B97F4A7C1 + (parameter * 0x06A09E667F3BCC91 & _KEY_MASK)) & _KEY_MASK


def row_seeds(counter: Values, b: Bits) -> tuple[Values, Values]:
    """Two random int32s for a key plus a row's number, by SplitMix64."""
    x = counter * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ ((x >> 30) & (2**34 - 1))) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ ((x >> 27) & (2**37 - 1))) * (0x94D049BB133111EB - 2**64)
    x = x ^ ((x >> 31) & (2**33 - 1))
    return b.narrowed(x), b.narrowed(x >> 32)


def noise_of(seeds: tuple[Values, Values], columns: Values) -> Values:
    """Multiply-shift hashing: the top bits are uniform, and independent for any two columns."""
    return seeds[0] + seeds[1] * columns


def rounded(values: Values, noise: Values, dtype: str, b: Bits) -> Values:
    """Float32s that `dtype` holds exactly: each goes to either neighbour, unbiased."""
    dropped, given = _DROPPED_BITS[dtype], values
    if dtype == "float16":  # its subnormals are as far apart as the normal numbers above them
        sign = b.of_float(values) & -(2**31)
        size = b.as_float(b.of_float(values) ^ sign)
        is_subnormal = size < _SMALLEST_NORMAL_FLOAT16
        values = b.where(is_subnormal, size + _SMALLEST_NORMAL_FLOAT16, size)
    share = (noise >> (32 - dropped)) & (2**dropped - 1)
    values = b.as_float((b.of_float(values) + share) & -(2**dropped))
    if dtype == "float16":
        size = b.where(is_subnormal, values - _SMALLEST_NORMAL_FLOAT16, values)
        values = b.as_float(b.of_float(size) | sign)
    return b.where(given == given, values, given)  # a carry could make a number of a NaN
