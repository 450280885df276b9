"""What a masked sweep computes for each element that is kept.

`x` and `y` are the two inputs, `s` the statistics of the element's slice, and `f` holds what is
needed besides operators. A formula either fills an array, or gives terms to add up for the slice.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Values = Any  # kernel vectors, or tensors


class MaskedFunctions(NamedTuple):
    exp: Callable[[Values], Values]  # of numbers that are not positive
    where: Callable[[Values, Values, Values], Values]


class Formula(NamedTuple):
    number: int  # what a kernel is specialised on
    compute: Callable[[Values, Values, tuple[Values, ...], MaskedFunctions], Any]
    terms: int  # 0 if it fills an array
    takes_maximum: bool  # of its term, with NaN winning, where others add
    in_integers: bool = False  # whether its totals are int64, which wraps, and not float64


FORMULAS: list[Formula] = []


def _formula(
    compute: Callable[..., Any], terms: int = 0, *,
    takes_maximum: bool = False, in_integers: bool = False,
) -> Formula:  # fmt: skip
    FORMULAS.append(Formula(len(FORMULAS), compute, terms, takes_maximum, in_integers))
    return FORMULAS[-1]


def _if_equal(x: Values, extreme: Values, value: Values, f: MaskedFunctions) -> Values:
    return f.where((x == extreme) | (x != x), value, 0.0)  # a NaN is the extreme of its slice


COPY = _formula(lambda x, y, s, f: x)
SPREAD = _formula(lambda x, y, s, f: s[0])
SCALE = _formula(lambda x, y, s, f: x * s[0])
PRODUCT = _formula(lambda x, y, s, f: x * y)
AFFINE = _formula(lambda x, y, s, f: (x - s[0]) * s[1] + s[2])
AFFINE_PLUS_SCALED = _formula(lambda x, y, s, f: (x - s[0]) * s[1] + s[2] + y * s[3])
AT_EXTREMES = _formula(lambda x, y, s, f: _if_equal(x, s[0], s[1], f))
SOFTMAX = _formula(lambda x, y, s, f: f.exp(x - s[0]) * s[1])
SOFTMAX_GRADIENT = _formula(lambda x, y, s, f: x * (y - s[0]))
LOG_SOFTMAX_GRADIENT = _formula(lambda x, y, s, f: y - f.exp(x) * s[0])

COUNT = _formula(lambda x, y, s, f: (1.0,), 1)
SUM = _formula(lambda x, y, s, f: (x,), 1)
INTEGER_SUM = _formula(lambda x, y, s, f: (x,), 1, in_integers=True)
DOT = _formula(lambda x, y, s, f: (x * y,), 1)
DEVIATIONS = _formula(lambda x, y, s, f: (x - s[0], (x - s[0]) * (x - s[0])), 2)
CENTRED_DOT = _formula(lambda x, y, s, f: (y, y * (x - s[0])), 2)
EXTREME_COUNT = _formula(lambda x, y, s, f: (_if_equal(x, s[0], s[1], f),), 1)
EXP_SUM = _formula(lambda x, y, s, f: (f.exp(x - s[0]),), 1)
LARGEST = _formula(lambda x, y, s, f: (x,), 1, takes_maximum=True)
LARGEST_NEGATED = _formula(lambda x, y, s, f: (-x,), 1, takes_maximum=True)
