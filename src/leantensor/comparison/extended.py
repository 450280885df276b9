"""Summarise long doubles, which no vector unit handles, with NumPy in small chunks."""

from fractions import Fraction
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array, DType, float_info, kind_of
from leantensor.comparison.summary import COUNTS, Peak, Summary, merge, unravel
from leantensor.kernels.summary import Rule

_CHUNK = 8192


def is_extended(dtype: DType) -> bool:
    return dtype.char in "gG" and np.finfo(dtype).bits > 64


def summarise_extended(
    actual: Array, expected: Array, rule: Rule, mismatches_only: bool
) -> Summary:
    dtypes = (actual.dtype, expected.dtype)
    wide = np.clongdouble if "complex" in map(kind_of, dtypes) else np.longdouble
    formats = [float_info(dtype) for dtype in dtypes if kind_of(dtype) in ("float", "complex")]
    coarser = min(formats, key=lambda info: int(info.nmant))
    total = Summary()
    for start in range(0, actual.size, _CHUNK):
        a, b = (array.flat[start : start + _CHUNK].astype(wide) for array in (actual, expected))
        with np.errstate(all="ignore"):
            piece = _summarise_chunk(a, b, rule, mismatches_only, coarser.nmant, coarser.minexp)
        placed = piece.reindexed(lambda at, start=start: unravel(start + at[0], actual.shape))  # type: ignore[misc]
        total = merge([total, placed])
    return total


def _summarise_chunk(
    a: Array, b: Array, rule: Rule, mismatches_only: bool, digits: int, least_exponent: int
) -> Summary:
    a_nan, b_nan = np.isnan(a), np.isnan(b)
    a_inf, b_inf = np.isinf(a) & ~a_nan, np.isinf(b) & ~b_nan
    wrong_nan = a_nan ^ b_nan if rule.equal_nan else a_nan | b_nan
    wrong_inf = (a_inf | b_inf) & ~(a_nan | b_nan) & (a != b)
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    gap = abs(a - b)
    size = np.maximum(abs(a), abs(b)) if rule.symmetric else abs(b)
    combine = np.maximum if rule.symmetric else np.add
    wrong = gap > combine(size * rule.rtol, rule.atol)
    counted = wrong if mismatches_only else finite
    any_wrong = np.flatnonzero(wrong | wrong_nan | wrong_inf)
    exponent = np.frexp(np.minimum(abs(a), abs(b)))[1] - 1
    exponent = np.where((a == 0) | (b == 0), least_exponent, np.maximum(exponent, least_exponent))
    ulps = np.minimum(np.ceil(np.ldexp(gap, digits - exponent)), 2.0**80)
    tallied = (wrong, wrong_nan, wrong_inf, a_nan, b_nan, a_inf, b_inf)
    sizes = (a.size, *(int(mask.sum()) for mask in tallied))
    counts: dict[str, Any] = dict(zip(COUNTS, sizes, strict=True))
    return Summary(
        **counts,
        first_mismatch=(int(any_wrong[0]),) if any_wrong.size else None,
        max_abs=_peak(gap, counted),
        max_rel=_peak(np.where(gap == 0, 0, gap / size), counted),
        max_ulp=int(ulps.max()),
        gap_squares=_dot(a / 2 - b / 2, a / 2 - b / 2) * 4,
        actual_squares=_dot(a, a),
        expected_squares=_dot(b, b),
        products=_dot(a, b),
    )


def _peak(values: Array, counted: Array) -> Peak | None:
    position = int(np.where(counted, values, -1).argmax())
    return Peak(float(values[position]), (position,)) if counted[position] else None


def _dot(a: Array, b: Array) -> Fraction:
    a_scale, b_scale = (abs(x).max() or np.longdouble(1) for x in (a, b))
    factors = (np.vdot(a / a_scale, b / b_scale).real, a_scale, b_scale)
    product, first, second = (Fraction(*factor.as_integer_ratio()) for factor in factors)
    return product * first * second
