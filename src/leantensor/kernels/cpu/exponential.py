"""A vectorised exponential."""

import math

from leantensor.arrays.dtypes import FLOAT32
from leantensor.kernels.cpu.base.vectors import Vector, full_like, multiply_add, reinterpret, where

# ln 2 in two parts; the first has so few digits that its product with an exponent is exact.
_LN2_SHORT = (0.693359375, -2.1219444005469057e-4)
_LN2_LONG = (0.6931471803691238, 1.9082149292705877e-10)


def exp_of_non_positive(x: Vector) -> Vector:
    """Within about an ulp. Results near the smallest normal number or below it are 0."""
    digits, bias, degree, ln2 = (
        (23, 127, 7, _LN2_SHORT) if x.dtype == FLOAT32 else (52, 1023, 13, _LN2_LONG)
    )
    # Adding this leaves round(x / ln 2), with the exponent's bias, in the lowest bits.
    shifter = 1.5 * 2.0**digits + bias
    shifted = multiply_add(x, 1 / math.log(2), shifter)
    power = shifted - shifter
    rest = multiply_add(power, -ln2[1], multiply_add(power, -ln2[0], x))
    series = full_like(x, 1 / math.factorial(degree))
    for order in reversed(range(degree)):
        series = multiply_add(series, rest, 1 / math.factorial(order))
    scale = reinterpret(reinterpret(shifted, f"i{x.dtype.itemsize}") << digits, x.dtype)
    return where(x < (1.5 - bias) * math.log(2), 0.0, series * scale)
