"""Default tolerances, and the checks on those that users give."""

import numbers
from functools import cache
from typing import Any

from leantensor.kernels.summary import Rule

# (rtol, atol), as in torch.testing.assert_close. Every other dtype must match exactly.
_DEFAULTS = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "float128": (1e-7, 1e-7),
    "complex32": (1e-3, 1e-5),
    "bcomplex32": (1.6e-2, 1e-5),
    "complex64": (1.3e-6, 1e-5),
    "complex128": (1e-7, 1e-7),
    "complex256": (1e-7, 1e-7),
}


@cache
def default_tolerances(*dtypes: str) -> tuple[float, float]:
    """The loosest of the defaults for the dtypes of these names."""
    rtols, atols = zip(*(_DEFAULTS.get(dtype, (0.0, 0.0)) for dtype in dtypes), strict=True)
    return max(rtols), max(atols)


def check_tolerances(rtol: Any, atol: Any) -> None:
    if rtol is None and atol is None:
        return
    if rtol is None or atol is None:
        raise ValueError(
            "Both 'rtol' and 'atol' must be either specified or omitted, "
            f"but got no {'rtol' if rtol is None else 'atol'}."
        )
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a real number, got {value!r}")
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, got {value!r}")
        if isinstance(value, int) and value.bit_length() > 1023:
            raise ValueError(
                f"{name} has {value.bit_length()} bits; it must fit a float, or be inf"
            )


def make_rule(
    rtol: Any, atol: Any, equal_nan: bool, symmetric: bool, first: str, second: str
) -> Rule:
    """The rule for two dtypes, from tolerances that `check_tolerances` has passed."""
    if rtol is None:
        return Rule(*default_tolerances(first, second), bool(equal_nan), bool(symmetric))
    rest = 0
    if atol > 2**53 and rtol == 0 and isinstance(atol, numbers.Integral):
        rest = int(atol) - int(float(atol))
    return Rule(float(rtol), float(atol), bool(equal_nan), bool(symmetric), float(rest))
