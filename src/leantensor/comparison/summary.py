"""What is known of two arrays' differences. Summaries of their pieces merge into the whole's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, Self

Index = tuple[int, ...]
COUNTS = (
    "size",
    "finite_mismatched",
    "nan_mismatched",
    "inf_mismatched",
    "actual_nan",
    "expected_nan",
    "actual_inf",
    "expected_inf",
)
SUMS = ("gap_squares", "actual_squares", "expected_squares", "products")


class Peak(NamedTuple):
    value: float  # an int, and exact, when integers are compared
    at: Index


@dataclass(frozen=True)
class Summary:
    size: int = 0
    finite_mismatched: int = 0
    nan_mismatched: int = 0
    inf_mismatched: int = 0
    actual_nan: int = 0
    expected_nan: int = 0
    actual_inf: int = 0
    expected_inf: int = 0
    first_mismatch: Index | None = None
    max_abs: Peak | None = None
    max_rel: Peak | None = None
    max_ulp: int = 0
    # Fractions, because the square of a float64 need not fit in one.
    gap_squares: Fraction = Fraction(0)
    actual_squares: Fraction = Fraction(0)
    expected_squares: Fraction = Fraction(0)
    products: Fraction = Fraction(0)

    @property
    def mismatched(self) -> int:
        return self.finite_mismatched + self.nan_mismatched + self.inf_mismatched

    @property
    def relative_l2(self) -> float:
        if not self.expected_squares:
            return math.inf if self.gap_squares else 0.0
        return _square_root(self.gap_squares / self.expected_squares)

    @property
    def cosine(self) -> float:
        if not (self.actual_squares and self.expected_squares):
            return 0.0 if self.actual_squares or self.expected_squares else 1.0
        size = _square_root(self.products**2 / (self.actual_squares * self.expected_squares))
        return min(size, 1.0) * (-1 if self.products < 0 else 1)

    def shifted(self, origin: Sequence[int]) -> Self:
        """The summary of a block, with indices into the array in which it begins at `origin`."""
        return self.reindexed(lambda at: tuple(x + y for x, y in zip(at, origin, strict=True)))

    def reindexed(self, move: Callable[[Index], Index]) -> Self:
        """The summary of a piece, with `move` giving each index's place in the whole."""
        first = self.first_mismatch
        max_abs, max_rel = (
            peak and Peak(peak.value, move(peak.at)) for peak in (self.max_abs, self.max_rel)
        )
        return replace(
            self,
            first_mismatch=None if first is None else move(first),
            max_abs=max_abs,
            max_rel=max_rel,
        )


def merge(pieces: Sequence[Summary]) -> Summary:
    firsts = [piece.first_mismatch for piece in pieces if piece.first_mismatch is not None]
    totals: dict[str, Any] = {name: sum(getattr(x, name) for x in pieces) for name in COUNTS + SUMS}
    return Summary(
        first_mismatch=min(firsts, default=None),
        max_abs=_highest(piece.max_abs for piece in pieces),
        max_rel=_highest(piece.max_rel for piece in pieces),
        max_ulp=max((piece.max_ulp for piece in pieces), default=0),
        **totals,
    )


def unravel(position: int, shape: Sequence[int]) -> Index:
    index = []
    for size in reversed(shape):
        position, coordinate = divmod(position, size)
        index.append(coordinate)
    return tuple(reversed(index))


def _highest(peaks: Iterable[Peak | None]) -> Peak | None:
    return min(filter(None, peaks), key=lambda peak: (-peak.value, peak.at), default=None)


def _square_root(value: Fraction) -> float:
    shift = (value.numerator.bit_length() - value.denominator.bit_length()) // 2
    try:
        return math.ldexp(math.sqrt(value / Fraction(4) ** shift), shift)
    except OverflowError:
        return math.inf
