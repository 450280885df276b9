"""`assert_close`."""

import numbers
from collections.abc import Callable
from typing import Any

from leantensor.comparison.assertions.containers import find_failures
from leantensor.comparison.assertions.messages import report
from leantensor.comparison.assertions.options import Options
from leantensor.comparison.tolerances import check_tolerances


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
    check_type: bool = True,
    symmetric: bool = False,
    sparse_by_value: bool = False,
    max_mismatched: int | None = None,
    max_mismatched_fraction: float | None = None,
) -> None:
    """`torch.testing.assert_close` in constant memory: raise unless the two are close.

    They may be numbers, None, torch tensors, NumPy, JAX, Dask or sparse arrays, or sequences,
    mappings and dataclasses of those. Finite values are close if
    `|actual - expected| <= atol + rtol * |expected|`. Every failing leaf is reported, worst first.

    Args:
        allow_subclasses: Whether an array may meet one of a subclass.
        rtol, atol: Give both or neither. The defaults follow the looser dtype.
        equal_nan: Whether NaN is close to NaN.
        check_device, check_dtype, check_layout, check_stride: Whether these must be equal.
        msg: Replaces the message, or as a function gets it and returns another.
        check_type: If False, arrays of different libraries may meet.
        symmetric: Use PEP 485's bound, `max(atol, rtol * max(|actual|, |expected|))`.
        sparse_by_value: Compare what sparse arrays mean, not how they are stored.
        max_mismatched, max_mismatched_fraction: How many finite outliers each array may have.
            If both are given, both must hold.

    Raises:
        TypeError: If the two cannot be compared at all.
        ValueError: If an option is out of range.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    options = Options(
        allow_subclasses, rtol, atol, equal_nan, check_device, check_dtype, check_layout,
        check_stride, check_type, symmetric, sparse_by_value, max_mismatched,
        max_mismatched_fraction,
    )  # fmt: skip
    try:
        check_tolerances(rtol, atol)
        _check_outlier_limits(max_mismatched, max_mismatched_fraction)
        failures = list(find_failures(actual, expected, options))
    except (TypeError, ValueError) as error:
        raise error.with_traceback(None) from error.__cause__
    if failures:
        text = msg if isinstance(msg, str) else report(failures)
        raise AssertionError(msg(text) if callable(msg) else text)


def _check_outlier_limits(count: Any, share: Any) -> None:
    if count is not None and not (isinstance(count, numbers.Integral) and int(count) >= 0):
        raise ValueError(f"max_mismatched must be an integer, 0 or more, got {count!r}")
    if share is not None and not (isinstance(share, numbers.Real) and 0 <= float(share) <= 1):
        raise ValueError(f"max_mismatched_fraction must be between 0 and 1, got {share!r}")
