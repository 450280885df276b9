"""Compare two Python numbers. Integers of any size are exact."""

import cmath
import math
from fractions import Fraction
from typing import Any

from leantensor.comparison.assertions.messages import Tolerances, scalar_failure
from leantensor.comparison.assertions.options import Failure, Options
from leantensor.comparison.summary import Summary
from leantensor.comparison.tolerances import default_tolerances


def check_numbers(actual: Any, expected: Any, options: Options) -> Failure | None:
    if options.check_dtype and type(actual) is not type(expected):
        return Failure(f"The (d)types do not match: {type(actual)} != {type(expected)}.")
    if actual == expected:
        return None
    tolerances: Tolerances = (options.rtol, options.atol)
    if options.rtol is None:
        whole = isinstance(actual, int) and isinstance(expected, int)
        tolerances = (0.0, 0.0) if whole else default_tolerances("float64")
    if _is_finite(actual) and _is_finite(expected):
        gap, size = _gap_and_size(actual, expected, options.symmetric)
        if _is_within(gap, size, tolerances, options.symmetric):
            return None
        if options.tolerates(Summary(size=1, finite_mismatched=1)):
            return None
    elif options.equal_nan and actual != actual and expected != expected:
        return None
    return describe_numbers("Scalars", actual, expected, tolerances, options.symmetric)


def describe_numbers(
    subject: str, actual: Any, expected: Any, tolerances: Tolerances, symmetric: bool
) -> Failure:
    gaps: tuple[Any, Any]
    if _is_finite(actual) and _is_finite(expected):
        gap, size = _gap_and_size(actual, expected, symmetric)
        whole = isinstance(actual, int) and isinstance(expected, int)
        gaps = (int(gap) if whole else _rounded(gap), _rounded(gap / size) if size else math.inf)
    elif actual != actual or expected != expected:
        gaps = (math.nan, math.nan)
    else:
        gaps = (math.inf, math.inf)
    return scalar_failure(subject, actual, expected, gaps, tolerances)


def _is_finite(number: Any) -> bool:
    return isinstance(number, int) or cmath.isfinite(number)


def _gap_and_size(actual: Any, expected: Any, symmetric: bool) -> tuple[Fraction, Fraction]:
    (a, i), (b, j) = (
        (Fraction(*x.real.as_integer_ratio()), Fraction(*x.imag.as_integer_ratio()))
        for x in (actual, expected)
    )
    size = max(_modulus(a, i), _modulus(b, j)) if symmetric else _modulus(b, j)
    return _modulus(a - b, i - j), size


def _modulus(real: Fraction, imaginary: Fraction) -> Fraction:
    if not (real and imaginary):
        return abs(real + imaginary)
    scale = Fraction(2) ** (real.numerator.bit_length() - real.denominator.bit_length())
    scale = max(
        scale,
        Fraction(2) ** (imaginary.numerator.bit_length() - imaginary.denominator.bit_length()),
    )
    return Fraction(math.hypot(real / scale, imaginary / scale)) * scale


def _is_within(gap: Fraction, size: Fraction, tolerances: Tolerances, symmetric: bool) -> bool:
    rtol, atol = (x if isinstance(x, int) else float(x) for x in tolerances)
    if math.inf in (rtol, atol):
        return True
    relative, absolute = Fraction(rtol) * size, Fraction(atol)
    bound = max(relative, absolute) if symmetric else relative + absolute
    # Also as floats, like arrays: 0.3 * 10 is a little less than 3, which nobody means.
    rounded = (_rounded(relative), _rounded(absolute))
    float_bound = max(rounded) if symmetric else sum(rounded)
    return gap <= bound or (bool(rtol) and gap <= float_bound < math.inf)


def _rounded(value: Fraction) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf
