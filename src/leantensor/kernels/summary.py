"""What a comparison kernel is told, and the two rows of numbers that it leaves."""

from typing import NamedTuple

NOWHERE = 2**63 - 1  # the index of something that was not found

# A maximum has its C-order index among the counts, and its value (then what rounding left out of
# that) among the floats, at the same position.
MAX_ABS, MAX_REL = 0, 2

FIRST_MISMATCH = 1
MISMATCHED = 3  # finite pairs only
NAN_MISMATCHED, INF_MISMATCHED, ACTUAL_NAN, EXPECTED_NAN, ACTUAL_INF, EXPECTED_INF = range(4, 10)
STEPS = 10  # unsigned
COUNT_FIELDS = 16  # two cache lines, so that tasks do not share one

SQUARES = 4  # four sums: (actual - expected)², actual², expected², actual · expected
FLOAT_FIELDS = 16


class Rule(NamedTuple):
    """When two numbers count as close."""

    rtol: float
    atol: float
    equal_nan: bool = False
    symmetric: bool = False
    atol_rest: float = 0.0  # what float64 cannot hold of an integer tolerance
