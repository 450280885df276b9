"""What `assert_close` was asked, and what it finds."""

import math
from typing import Any, NamedTuple

from leantensor.comparison.summary import Summary


class Options(NamedTuple):
    allow_subclasses: bool
    rtol: Any
    atol: Any
    equal_nan: bool
    check_device: bool
    check_dtype: bool
    check_layout: bool
    check_stride: bool
    check_type: bool
    symmetric: bool
    sparse_by_value: bool
    max_mismatched: int | None
    max_mismatched_fraction: float | None

    def tolerates(self, summary: Summary) -> bool:
        """Whether the mismatches are few enough. A stray NaN or infinity is never an outlier."""
        count, most, share = summary.mismatched, self.max_mismatched, self.max_mismatched_fraction
        if not count:
            return True
        if count > summary.finite_mismatched or (most is None and share is None):
            return False
        return (most is None or count <= most) and (share is None or count / summary.size <= share)


class Failure(NamedTuple):
    text: str
    # A wrong structure ranks above a stray NaN or inf, which ranks above any finite difference.
    rank: tuple[int, float] = (2, math.inf)


class IncomparableError(Exception):
    """A pair that cannot be compared at all; `assert_close` raises `kind` for it."""

    def __init__(self, kind: type[Exception], text: str) -> None:
        super().__init__(text)
        self.kind = kind
