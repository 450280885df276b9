"""`assert_allclose`: NumPy's rules and wording, on our kernel."""

import numbers
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import kind_of
from leantensor.arrays.views import as_numpy, as_tensor_like, is_tensor
from leantensor.comparison.chunked import is_dask
from leantensor.comparison.entries import is_sparse
from leantensor.comparison.operands import as_operand, summarise, value_dtype, value_name
from leantensor.comparison.summary import Summary
from leantensor.comparison.tolerances import make_rule


def assert_allclose(
    actual: Any,
    desired: Any,
    rtol: float = 1e-7,
    atol: float = 0,
    equal_nan: bool = True,
    err_msg: Any = "",
    verbose: bool = True,
    *,
    strict: bool = False,
) -> None:
    """`numpy.testing.assert_allclose` in constant memory: raise unless the two are close.

    Values are close if `|actual - desired| <= atol + rtol * |desired|`. As in NumPy, a scalar is
    compared with every element, and other shapes must be equal. The two may be anything that
    `numpy.asarray` or `compare` takes. Masked arrays, objects and times are left to NumPy.

    Args:
        equal_nan: Whether NaN is close to NaN.
        err_msg: Added to the message.
        verbose: Whether the message shows the arrays.
        strict: Whether the dtypes must be equal, and a scalar may only meet a scalar.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    a, b = _for_kernel(actual, "actual"), _for_kernel(desired, "desired")
    is_usual = all(isinstance(x, numbers.Real) and float(x) >= 0 for x in (rtol, atol))
    if a is None or b is None or not is_usual:
        options = (rtol, atol, equal_nan, err_msg, verbose)
        newer: dict[str, Any] = {"strict": True} if strict else {}  # NumPy 1 lacks it
        np.testing.assert_allclose(actual, desired, *options, **newer)
        return
    shapes, dtypes = (tuple(a.shape), tuple(b.shape)), (value_dtype(a), value_dtype(b))
    if shapes[0] != shapes[1] and (strict or () not in shapes):
        remarks = [f"(shapes {shapes[0]}, {shapes[1]} mismatch)"]
    elif strict and dtypes[0] != dtypes[1]:
        remarks = [f"(dtypes {dtypes[0]}, {dtypes[1]} mismatch)"]
    else:
        rule = make_rule(rtol, atol, equal_nan, False, value_name(a), value_name(b))
        summary = summarise(_spread(a, b), _spread(b, a), rule, mismatches_only=True)
        if not summary.mismatched:
            return
        remarks = _describe(summary)
    raise AssertionError(
        np.testing.build_err_msg(
            [a, b],
            "\n".join([str(err_msg), *remarks]),
            header=f"Not equal to tolerance rtol={float(rtol):g}, atol={float(atol):g}",
            verbose=verbose,
            precision=6,
        )
    )


def _for_kernel(value: Any, name: str) -> Any:
    """None for what only NumPy can compare, such as an array with units or a mask of its own."""
    if not (is_tensor(value) or is_sparse(value) or is_dask(value)):
        if isinstance(value, np.ndarray) and (
            isinstance(value, np.ma.MaskedArray)
            or type(value).__array_ufunc__ is not np.ndarray.__array_ufunc__
        ):
            return None
        value = as_numpy(value, name)
        if kind_of(value.dtype) == "other":
            return None
    return as_operand(value, name)


def _spread(array: Any, other: Any) -> Any:
    """A scalar as a view with the other's shape."""
    if array.ndim or not other.ndim:
        return array
    if is_tensor(other) and not (other.is_cpu or is_tensor(array)):
        array = as_tensor_like(other, array, "the scalar")
    return array.expand(other.shape) if is_tensor(array) else np.broadcast_to(array, other.shape)


def _describe(summary: Summary) -> list[str]:
    count, size = summary.mismatched, summary.size
    strays = (("nan", summary.nan_mismatched), ("inf", summary.inf_mismatched))
    lines = [f"{kind} location mismatch: {found}" for kind, found in strays if found]
    lines.append(f"Mismatched elements: {count} / {size} ({100 * count / size:.3g}%)")
    if summary.first_mismatch:
        lines.append(f"First mismatch at index: {list(summary.first_mismatch)}")
    for kind, peak in (("absolute", summary.max_abs), ("relative", summary.max_rel)):
        if peak:
            place = f" at {list(peak.at)}" if peak.at else ""
            lines.append(f"Max {kind} difference among violations: {peak.value:.8g}{place}")
    return lines
