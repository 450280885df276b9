"""What a right implementation of an operator may get wrong. Each operator declares its own.

Errors are counted in units: one rounding of the result, plus what one rounding of each input
does to it. `docs/audit.md` has the formula.
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from leantensor.arrays.dtypes import Array
from leantensor.program import hard_cases as cases

Attributes: TypeAlias = Mapping[str, Any]


class Arithmetic(enum.Enum):
    MOVES = enum.auto()
    """Only selects, moves or fills values: the result is bit-exact."""
    DISCRETE = enum.auto()
    """Discontinuous, so only the exact answer is right."""
    ROUNDS = enum.auto()
    """Floating-point arithmetic that rounds."""
    QUANTIZES = enum.auto()
    """Rounds to the steps of a scale, through `manner.to_steps`: a near-tie may go either way."""


class Call(NamedTuple):
    """One run of an operator by the reference."""

    inputs: Sequence[Any]
    attributes: Attributes
    results: Sequence[Any]


Count: TypeAlias = Callable[[Call], float]


@dataclass(frozen=True)
class ErrorModel:
    """The defaults suit an operator of which nothing is known.

    Attributes:
        worst: How many units any one element may be off, in float32 or float64.
        typical: The same for the root mean square over all elements.
        growth: The units that its sums or coordinates add to `typical`; `worst` gains 4 times that.
        sums: It adds up terms through `manner`, so that a plain loop can be imitated.
        pointwise: An element depends on one element of each input, so its neighbours' sizes
            excuse nothing.
        correctly_rounded: NumPy gives the nearest value of its type, so float64 adds nothing.
            No kernel rounds its inputs first, so cancellation excuses nothing.
        near_one: The usual formulas pass through 1, so even a tiny result has the rounding of 1.
        float32_constants: It is defined with them, or with float32 steps, and so is no finer in
            float64.
        settings: The float inputs in which the result is not continuous. They are never perturbed.
        undefined: The elements of the first result for which any value is right, or None.
        unused: The same for each later result, such as the free slots of a cache.
        closest: Of all results that are equally right, those nearest to the ones given.
        random: Whether two right runs on these inputs may differ.
        converts: It keeps the values of its first input, and changes how they are stored.
        reads_shape: It looks only at the shape of its input.
        levels: The inputs that hold quantised data, as opposed to scales and zero points.
        level_bits: The width of each level, where a byte packs several.
        multiplies: It is a product of its first two inputs, or of the first and its weights.
        quantises: The float inputs that a runtime may quantise to 8 bits on its own.
        tabulates: On dequantised input a runtime may read it from a table of 8-bit steps.
        chooses: Rounding can make its result jump, as when a token goes to another expert.
        keeps_levels: It rounds to the steps of a scale on the way, and gives those levels too.
        spread: The standard deviation that a kernel adds to each element by narrowing values
            where nobody sees it, or None.
        blur: The standard deviation that its own rounding to a few levels adds to its result.
        hard: The operands that a search for inputs tries to give it.
        sizes: The inputs whose values set the size of a result, and so its memory.
    """

    arithmetic: Arithmetic = Arithmetic.ROUNDS
    worst: float = 128.0
    typical: float = 32.0
    growth: Count | None = None
    sums: bool = False
    pointwise: bool = False
    correctly_rounded: bool = False
    near_one: bool = False
    float32_constants: bool = False
    settings: tuple[int, ...] = ()
    undefined: Callable[[Call], Array | None] | None = None
    unused: Callable[[Call], Sequence[Array | None]] | None = None
    closest: Callable[[Call, Sequence[Any]], Sequence[Any]] | None = None
    random: Callable[[Sequence[Any]], bool] | None = None
    converts: bool = False
    reads_shape: bool = False
    levels: tuple[int, ...] = ()
    level_bits: int | None = None
    multiplies: bool = False
    quantises: tuple[int, ...] = ()
    tabulates: bool = False
    chooses: bool = False
    keeps_levels: bool = False
    spread: Callable[[Call], Array | None] | None = None
    blur: Callable[[Call], Array | float] | None = None
    hard: tuple[cases.HardCase, ...] = ()
    sizes: tuple[int, ...] = ()

    def but(self, **changes: Any) -> "ErrorModel":
        return replace(self, **changes)


MOVES = ErrorModel(Arithmetic.MOVES)
SELECTS = MOVES.but(hard=(cases.TIES, cases.NEGATIVE, *cases.INTEGERS))
"""It gives the largest or the smallest of its values."""
DISCRETE = ErrorModel(
    Arithmetic.DISCRETE, hard=(cases.TIES, cases.HALVES, cases.ZEROS, *cases.INTEGERS)
)
RANDOM = DISCRETE.but(random=lambda _: True, hard=())
QUANTIZES = ErrorModel(
    Arithmetic.QUANTIZES, worst=16, typical=4, pointwise=True, hard=(cases.OUTLIER, cases.ZEROS)
)
ARITHMETIC = ErrorModel(worst=16, typical=4, pointwise=True, hard=(cases.ZEROS, *cases.INTEGERS))
"""One or two basic operations for each element."""
APPROXIMATES = ErrorModel(
    pointwise=True, hard=(cases.FAR_BELOW, cases.FAR_ABOVE, cases.TINY, cases.ZEROS)
)
"""A polynomial or a table stands in for the function. Right kernels reach about 30 units."""
NEAR_ONE = APPROXIMATES.but(near_one=True)


def summing(terms: Count, **changes: Any) -> ErrorModel:
    """Each element is a sum of this many terms. A plain loop's error grows as their root."""
    model = ErrorModel(typical=4, growth=lambda call: math.sqrt(terms(call)) / 4, sums=True)
    hard = cases.OUTLIER, cases.SINGLE, cases.SQUARE, cases.TAIL, *cases.INTEGERS
    return model.but(**{"hard": hard, **changes})


def normalising(terms: Count, **changes: Any) -> ErrorModel:
    """Each element is scaled by a sum of this many terms, and takes only part of its error."""
    hard = cases.OFFSET, cases.TINY, cases.LARGE, cases.ZEROS, cases.SQUARE, cases.TAIL
    return summing(lambda call: terms(call) / 16, **{"hard": hard, **changes})


def reduced_terms(call: Call) -> float:
    """The length of each sum, where every element of the first input is in exactly one."""
    return float(call.inputs[0].size / max(call.results[0].size, 1))


def longest_axis(call: Call) -> float:
    """An upper estimate, for an operator whose sums are not known."""
    return float(max((n for x in call.inputs for n in getattr(x, "shape", ())), default=1))


ROUNDS = summing(longest_axis, typical=32, sums=False)
"""For an operator that says no more about itself."""
