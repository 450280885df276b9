"""The arithmetic of comparing two vectors of numbers, for every pair of dtypes.

A `Number` is a tuple of its real part and, if it has one, its imaginary part. All is computed in
float64, which holds every narrower type exactly; 64-bit integers are split in two.
"""

import math
from functools import reduce
from typing import TypeAlias

from leantensor.arrays.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64
from leantensor.kernels.cpu.base.formats import register_dtype
from leantensor.kernels.cpu.base.memory import Pointer, advance, read
from leantensor.kernels.cpu.base.registry import primitive
from leantensor.kernels.cpu.base.vectors import (
    Scalar,
    Vector,
    constant,
    convert,
    maximum,
    minimum,
    multiply_add,
    reinterpret,
    sqrt,
    where,
)

Number: TypeAlias = tuple[Vector, ...]
Sums: TypeAlias = tuple[Vector, Vector, Vector, Vector]


@primitive
def read_number(
    real: Pointer,
    imaginary: Pointer | None,
    offset: Scalar,
    step: Scalar,
    count: Scalar,
    lanes: int,
) -> Number:
    parts = (real,) if imaginary is None else (real, imaginary)
    return tuple(read(advance(part, offset), step, count, lanes) for part in parts)


def _floats(number: Number) -> list[Vector]:
    return [convert(part, FLOAT64) for part in number]


def _paired(a: Number, b: Number) -> list[tuple[Vector, Vector]]:
    """Corresponding parts in float64; a real number's imaginary part is zero."""
    zero = [constant(0, FLOAT64, a[0].lanes)]
    return list(zip(_floats(a) + zero, _floats(b) + zero, strict=False))[: max(len(a), len(b))]


def _either(masks: list[Vector]) -> Vector:
    return reduce(Vector.__or__, masks)


@primitive
def is_nan(number: Number) -> Vector:
    return _either([part != part for part in number])


@primitive
def is_finite(number: Number) -> Vector:
    if number[0].dtype.kind != "f":
        return constant(True, BOOL, number[0].lanes)
    return reduce(Vector.__and__, [abs(part) < math.inf for part in number])


@primitive
def is_equal(a: Number, b: Number) -> Vector:
    return ~_either([x != y for x, y in _paired(a, b)])


@primitive
def zero_unless(mask: Vector, number: Number) -> Number:
    return tuple(where(mask, part, 0) for part in number)


def _modulus(parts: list[Vector]) -> Vector:
    if len(parts) == 1:
        return abs(parts[0])
    x, y = parts
    larger = maximum(abs(x), abs(y))
    # A power of two keeps the squares in range and changes no digit.
    scale = where(larger > 2.0**500, 2.0**-600, where(larger < 2.0**-500, 2.0**600, _one(x)))
    x, y = x * scale, y * scale
    return sqrt(x * x + y * y) / scale


def _one(model: Vector) -> Vector:
    return constant(1, FLOAT64, model.lanes)


def _size(a: Number, b: Number, symmetric: int) -> Vector:
    size = _modulus(_floats(b))
    return maximum(_modulus(_floats(a)), size) if symmetric else size


def _is_wide_integer(part: Vector) -> bool:
    return part.dtype in (INT64, UINT64)


def _split(part: Vector) -> tuple[Vector, Vector]:
    """Two floats whose sum is exactly `part`."""
    if not _is_wide_integer(part):
        return convert(part, FLOAT64), constant(0, FLOAT64, part.lanes)
    # Placed in the mantissa of 2**52, a 32-bit number converts with one subtraction.
    bias = 2**31 if part.dtype == INT64 else 0
    bits = reinterpret(part, UINT64)
    high = reinterpret((bits >> 32) ^ (0x43300000_00000000 | bias), FLOAT64) - (2.0**52 + bias)
    low = reinterpret((bits & 0xFFFFFFFF) | 0x43300000_00000000, FLOAT64) - 2.0**52
    return high * 2.0**32, low


def _exact_sum(large: Vector, small: Vector) -> tuple[Vector, Vector]:
    rounded = large + small
    return rounded, small - (rounded - large)


@primitive
def distance(a: Number, b: Number) -> tuple[Vector, Vector]:
    """|a - b| rounded to float64, and for integers what that rounding left out."""
    zero = constant(0, FLOAT64, a[0].lanes)
    if not (_is_wide_integer(a[0]) or _is_wide_integer(b[0])):
        return _modulus([x - y for x, y in _paired(a, b)]), zero
    (a_high, a_low), (b_high, b_low) = _split(a[0]), _split(b[0])
    if "f" in (a[0].dtype.kind, b[0].dtype.kind):
        (a_high, a_low), (b_high, b_low) = _exact_sum(a_high, a_low), _exact_sum(b_high, b_low)
    rounded, rest = _exact_sum(a_high - b_high, a_low - b_low)
    if len(a) > 1 or len(b) > 1:
        return _modulus([rounded, *_floats(a[1:] + b[1:])]), zero
    return abs(rounded), where(rounded < 0, -rest, rest)


@primitive
def estimate(a: Number, b: Number, symmetric: int) -> tuple[Vector, Vector]:
    """|a - b| and what it is relative to, both within a few roundings; float32 if that will do."""
    if a[0].dtype == b[0].dtype == FLOAT32 and len(a) == len(b) == 1:
        return abs(a[0] - b[0]), maximum(abs(a[0]), abs(b[0])) if symmetric else abs(b[0])
    size = _size(a, b, symmetric)
    if len(a) > 1 or len(b) > 1:
        size = where(size < math.inf, size, math.nan)  # a modulus that overflowed says nothing
    return distance(a, b)[0], size


@primitive
def tolerance(size: Vector, rtol: Scalar, atol: Scalar, symmetric: int) -> Vector:
    return maximum(size * rtol, atol) if symmetric else size * rtol + atol


@primitive
def judge(
    a: Number, b: Number, rtol: Scalar, atol: Scalar, atol_rest: Scalar, symmetric: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """For finite numbers: `distance`, then the relative distance, then which are not close."""
    gap, rest = distance(a, b)
    scaled_gap, size = gap, _size(a, b, symmetric)
    if a[0].dtype == b[0].dtype == FLOAT64:
        # Near the end of the range the gap overflows, though its ratio to the size does not.
        shrink = where(gap + size < math.inf, _one(gap), 0.25)
        a, b = (tuple(part * shrink for part in number) for number in (a, b))
        scaled_gap, size, atol = distance(a, b)[0], _size(a, b, symmetric), shrink * atol
    limit = tolerance(size, rtol, atol, symmetric)
    wrong = (scaled_gap > limit) | ((scaled_gap == limit) & (rest > atol_rest))
    return gap, rest, maximum(scaled_gap / size, 0.0), wrong


@primitive
def representable_steps(a: Number, b: Number, scale: Scalar) -> Vector:
    """How many floats lie between a * scale and b * scale, as unsigned integers.

    They are float32 values if both numbers are, and float64 values otherwise.
    """
    narrow = a[0].dtype == b[0].dtype == FLOAT32 and len(a) == len(b)
    steps = []
    for pair in zip(a, b, strict=True) if narrow else _paired(a, b):
        x, y = (_ordinal(value * scale) for value in pair)
        steps.append(reinterpret(maximum(x, y) - minimum(x, y), f"u{x.dtype.itemsize}"))
    return reduce(maximum, steps)


def _ordinal(value: Vector) -> Vector:
    """Floats numbered in order, with both zeros at 0."""
    bits = reinterpret(value, f"i{value.dtype.itemsize}")
    return where(bits < 0, -(1 << (8 * bits.dtype.itemsize - 1)) - bits, bits)


@primitive
def no_steps(
    a: Pointer, a_imaginary: Pointer | None, b: Pointer, b_imaginary: Pointer | None, lanes: int
) -> Vector:
    """The zero that a maximum of `representable_steps` starts from."""
    x, y = (
        tuple(constant(0, register_dtype(part.dtype), lanes) for part in parts if part is not None)
        for parts in ((a, a_imaginary), (b, b_imaginary))
    )
    return representable_steps(x, y, 1.0)


@primitive
def add_squares(
    sums: Sums, a: Number, b: Number, scales: tuple[Scalar, Scalar, Scalar] | None
) -> Sums:
    """Add to the sums of gap², a², b² and a·b, with gap, a and b each scaled first if asked."""
    gaps, actual, expected, products = sums
    pairs = _paired(a, b)
    plain = len(pairs) == 1 and a[0].dtype.kind == b[0].dtype.kind == "f"
    gap = pairs[0][0] - pairs[0][1] if plain else distance(a, b)[0]
    if scales is not None:
        overflowed = _modulus([x * scales[0] - y * scales[0] for x, y in pairs])
        gap = where(abs(gap) < math.inf, gap * scales[0], overflowed)
        pairs = [(x * scales[1], y * scales[2]) for x, y in pairs]
    for x, y in pairs:
        actual = multiply_add(x, x, actual)
        expected = multiply_add(y, y, expected)
        products = multiply_add(x, y, products)
    return multiply_add(gap, gap, gaps), actual, expected, products


@primitive
def read_scales(scales: Pointer | None) -> tuple[Scalar, Scalar, Scalar] | None:
    return None if scales is None else (scales[0], scales[1], scales[2])
