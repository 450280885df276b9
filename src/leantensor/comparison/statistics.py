"""`compare`, and the `Comparison` that it returns."""

from dataclasses import dataclass
from typing import Any

from leantensor.comparison.operands import as_operand, summarise, value_name
from leantensor.comparison.summary import Summary
from leantensor.comparison.tolerances import check_tolerances, make_rule


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """How two arrays differ. It is true when they are close.

    Maxima, `relative_l2` and `cosine` cover the pairs in which both values are finite, whether
    close or not. An index is the first in C order, or None if there is no such pair.

    Attributes:
        close: Whether no element is mismatched.
        size: The number of elements.
        mismatched: How many are not close, NaN and inf mismatches included.
        max_abs_diff: The largest |actual - expected|; an exact int for two integer arrays.
        max_rel_diff: The largest such difference divided by |expected|, or with `symmetric`
            by the larger magnitude.
        relative_l2: ‖actual - expected‖ / ‖expected‖.
        cosine: Cosine similarity; 1 if both arrays are zero, 0 if only one is.
        max_ulp: The most representable values between a pair, in the coarser float type.
        nan_mismatched: Mismatches in which either value is NaN.
        inf_mismatched: Mismatches in which either value is infinite, and neither is NaN.
        actual_nan, expected_nan, actual_inf, expected_inf: How many each array holds.
    """

    close: bool
    size: int
    mismatched: int
    max_abs_diff: float
    max_abs_index: tuple[int, ...] | None
    max_rel_diff: float
    max_rel_index: tuple[int, ...] | None
    relative_l2: float
    cosine: float
    max_ulp: int
    nan_mismatched: int
    inf_mismatched: int
    actual_nan: int
    expected_nan: int
    actual_inf: int
    expected_inf: int

    def __bool__(self) -> bool:
        return self.close


def to_comparison(summary: Summary) -> Comparison:
    max_abs_diff, max_abs_index = summary.max_abs or (0.0, None)
    max_rel_diff, max_rel_index = summary.max_rel or (0.0, None)
    return Comparison(
        close=not summary.mismatched,
        size=summary.size,
        mismatched=summary.mismatched,
        max_abs_diff=max_abs_diff,
        max_abs_index=max_abs_index,
        max_rel_diff=max_rel_diff,
        max_rel_index=max_rel_index,
        relative_l2=summary.relative_l2,
        cosine=summary.cosine,
        max_ulp=summary.max_ulp,
        nan_mismatched=summary.nan_mismatched,
        inf_mismatched=summary.inf_mismatched,
        actual_nan=summary.actual_nan,
        expected_nan=summary.expected_nan,
        actual_inf=summary.actual_inf,
        expected_inf=summary.expected_inf,
    )


def compare(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    symmetric: bool = False,
) -> Comparison:
    """Measure how two arrays of one shape differ, in one pass and constant memory.

    Finite values are close if `|actual - expected| <= atol + rtol * |expected|`, and an infinity
    only to itself. The arrays may have any strides and different dtypes; integers are compared
    exactly. Sparse and quantized arrays are compared by value.

    Args:
        rtol, atol: Give both or neither. The defaults are those of `torch.testing.assert_close`
            for the looser of the two dtypes.
        equal_nan: Whether NaN is close to NaN.
        symmetric: Use PEP 485's bound, `max(atol, rtol * max(|actual|, |expected|))`.
    """
    check_tolerances(rtol, atol)
    a, b = as_operand(actual, "actual"), as_operand(expected, "expected")
    if a.shape != b.shape:
        raise ValueError(
            f"actual has shape {tuple(a.shape)} and expected {tuple(b.shape)}; they must be equal"
        )
    rule = make_rule(rtol, atol, equal_nan, symmetric, value_name(a), value_name(b))
    return to_comparison(summarise(a, b, rule, mismatches_only=False))
