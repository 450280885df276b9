"""Summarise with NumPy alone, in small chunks: long doubles, and arrays too small to compile for.

For the types that `kernels/cpu/differences.py` takes, the mismatches and their maxima are the same
to the bit.
"""

from dataclasses import replace
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from leantensor.arrays.blocks import blocks
from leantensor.arrays.dtypes import FLOAT64, Array, DType, complex_parts, float_info, kind_of
from leantensor.comparison.summary import COUNTS, Peak, Summary, merge, unravel
from leantensor.kernels.summary import Rule

_CHUNK = 8192
_EXACT_INTEGERS = 2.0**52


def is_extended(dtype: DType) -> bool:
    return dtype.char in "gG" and np.finfo(dtype).bits > 64


def are_plainly_close(actual: Array, expected: Array, rule: Rule) -> bool:
    """A quick yes for finite, real numbers of one kind. A no says nothing."""
    if actual.size > _CHUNK:
        return all(
            are_plainly_close(actual[x], expected[x], rule) for x in blocks(actual.shape, _CHUNK)
        )
    if not kind_of(actual.dtype) == kind_of(expected.dtype) == "float":
        is_exact = actual.dtype == expected.dtype and not _is_inexact(actual.dtype)
        return is_exact and actual.tobytes() == expected.tobytes()
    with np.errstate(all="ignore"):
        b = expected.astype(FLOAT64)
        gap, allowed = abs(actual.astype(FLOAT64) - b), abs(b) * rule.rtol
        limit = np.maximum(allowed, rule.atol) if rule.symmetric else allowed + rule.atol
        return bool((limit - gap).min() >= 0)  # NaN or -inf wherever a value is not finite


def summarise_uncompiled(
    actual: Array, expected: Array, rule: Rule, mismatches_only: bool
) -> Summary:
    """Without `mismatches_only`, one of the two must hold long doubles."""
    total = Summary()
    for start in range(0, actual.size, _CHUNK):
        a, b = (array.flat[start : start + _CHUNK] for array in (actual, expected))
        with np.errstate(all="ignore"):
            piece = _summarise_chunk(a, b, rule, mismatches_only)
        placed = piece.reindexed(lambda at, start=start: unravel(start + at[0], actual.shape))  # type: ignore[misc]
        total = merge([total, placed]) if start else placed
    return total


def _summarise_chunk(actual: Array, expected: Array, rule: Rule, mismatches_only: bool) -> Summary:
    wide = _wide_dtype(actual.dtype, expected.dtype)
    a, b = _widened(actual, wide), _widened(expected, wide)
    a_nan, b_nan = np.isnan(a), np.isnan(b)
    a_inf, b_inf = np.isinf(a) & ~a_nan, np.isinf(b) & ~b_nan
    wrong_nan = a_nan ^ b_nan if rule.equal_nan else a_nan | b_nan
    wrong_inf = (a_inf | b_inf) & ~(a_nan | b_nan) & (a != b)
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    formats = [float_info(x.dtype) for x in (actual, expected) if _is_inexact(x.dtype)]
    rests = _left_out(actual, a, finite), _left_out(expected, b, finite)
    gap, rest = _distance(a, b, *rests, exact=not formats)
    scaled_gap, size, atol = gap, _size(a, b, rule.symmetric), np.asarray(rule.atol, gap.dtype)
    if not (fits := gap + size < np.inf).all():
        # Near the end of the range the gap overflows, though its ratio to the size does not.
        x, y, atol = (np.where(fits, z, z * 0.25) for z in (a, b, atol))
        scaled_gap, size = np.where(fits, gap, _modulus(x - y)), _size(x, y, rule.symmetric)
    limit = np.fmax(size * rule.rtol, atol) if rule.symmetric else size * rule.rtol + atol
    wrong = (scaled_gap > limit) | ((scaled_gap == limit) & (rest > rule.atol_rest))
    counted = wrong if mismatches_only else finite
    any_wrong = np.flatnonzero(wrong | wrong_nan | wrong_inf)
    tallied = (wrong, wrong_nan, wrong_inf, a_nan, b_nan, a_inf, b_inf)
    sizes = (a.size, *(int(np.count_nonzero(mask)) for mask in tallied))
    counts: dict[str, Any] = dict(zip(COUNTS, sizes, strict=True))
    summary = Summary(
        **counts,
        first_mismatch=(int(any_wrong[0]),) if any_wrong.size else None,
        max_abs=_peak(gap, rest, counted, exact=not formats),
        max_rel=_peak(np.fmax(scaled_gap / size, 0), np.zeros_like(rest), counted, exact=False),
    )
    if mismatches_only:
        return summary
    return replace(
        summary,
        max_ulp=_most_ulps(a, b, gap, min(formats, key=lambda info: int(info.nmant))),
        gap_squares=_dot(a / 2 - b / 2, a / 2 - b / 2) * 4,
        actual_squares=_dot(a, a),
        expected_squares=_dot(b, b),
        products=_dot(a, b),
    )


def _is_inexact(dtype: DType) -> bool:
    return kind_of(dtype) in ("float", "complex")


@cache
def _wide_dtype(*dtypes: DType) -> DType:
    letters = "gG" if any(map(is_extended, dtypes)) else "dD"
    return np.dtype(letters["complex" in map(kind_of, dtypes)])


def _widened(array: Array, wide: DType) -> Array:
    real, imaginary = complex_parts(array)
    widened = real.astype(wide)
    if imaginary is not None:
        widened.imag = imaginary
    return widened


def _left_out(array: Array, widened: Array, finite: Array) -> Array | None:
    """What widening rounded away from 64-bit integers; None if it was exact."""
    if _is_inexact(array.dtype) or abs(widened).max() < _EXACT_INTEGERS:
        return None
    high, low = ((array >> 32).astype(FLOAT64) * 2.0**32, (array & 0xFFFFFFFF).astype(FLOAT64))
    return np.where(finite, (high - widened.real) + low, 0)


def _distance(a: Array, b: Array, a_rest: Any, b_rest: Any, exact: bool) -> tuple[Array, Array]:
    """|a - b|, and for integers what its rounding left out."""
    difference = a - b
    if a_rest is None and b_rest is None:
        return _modulus(difference), np.zeros(a.shape)
    x, y, large = a.real, b.real, difference.real
    lost = (x - (large - (large - x))) - (y + (large - x)) if exact else 0  # Knuth's exact sum
    small = lost + ((0 if a_rest is None else a_rest) - (0 if b_rest is None else b_rest))
    rounded = large + small
    if difference.dtype.kind == "c":
        difference.real = rounded
        return _modulus(difference), np.zeros(a.shape)
    rest = small - (rounded - large)
    return abs(rounded), np.where(rounded < 0, -rest, rest)


def _modulus(values: Array) -> Array:
    if values.dtype != np.complex128:
        return abs(values)
    larger = np.maximum(abs(values.real), abs(values.imag))  # as the kernel; `hypot` rounds less
    scale = np.where(larger > 2.0**500, 2.0**-600, np.where(larger < 2.0**-500, 2.0**600, 1))
    x, y = values.real * scale, values.imag * scale
    return np.asarray(np.sqrt(x * x + y * y) / scale)


def _size(a: Array, b: Array, symmetric: bool) -> Array:
    return np.maximum(_modulus(a), _modulus(b)) if symmetric else _modulus(b)


def _peak(values: Array, rests: Array, counted: Array, exact: bool) -> Peak | None:
    if not counted.any():
        return None
    position = int(np.where(counted & (values == values[counted].max()), rests, -np.inf).argmax())
    value = int(values[position]) + int(rests[position]) if exact else float(values[position])
    return Peak(value, (position,))


def _most_ulps(a: Array, b: Array, gap: Array, coarser: Any) -> int:
    exponent, least = np.frexp(np.minimum(abs(a), abs(b)))[1] - 1, coarser.minexp
    exponent = np.where((a == 0) | (b == 0), least, np.maximum(exponent, least))
    return int(np.minimum(np.ceil(np.ldexp(gap, coarser.nmant - exponent)), 2.0**80).max())


def _dot(a: Array, b: Array) -> Fraction:
    a_scale, b_scale = (abs(x).max() or np.longdouble(1) for x in (a, b))
    factors = (np.vdot(a / a_scale, b / b_scale).real, a_scale, b_scale)
    product, first, second = (Fraction(*factor.as_integer_ratio()) for factor in factors)
    return product * first * second
