"""Decide whether a tensor of the copy is one of the original's, but for rounding."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from leantensor.arrays.dtypes import Array
from leantensor.auditor.align.original import Original
from leantensor.auditor.align.regions import Region, Trait, out_of_range
from leantensor.auditor.findings import Diagnosis
from leantensor.auditor.numerics.deviation import (
    Deviation,
    are_alike,
    cast_like,
    furthest,
    is_float,
    is_half,
    roundoff,
)
from leantensor.auditor.numerics.envelope import Leeway, judge_outputs
from leantensor.auditor.subject import Subject
from leantensor.program.nodes import Node
from leantensor.program.values import Value

# float32 rewrites, such as folding, round weights several times over.
_REWRITTEN, _UNCHANGED = 32, 2
_MOST_ERROR_BEYOND_RANGE = 0.02


@dataclass(eq=False)
class Pair:
    """A tensor of the copy with the original's, and the nodes that lead to each."""

    name: str
    theirs: str
    region: Region
    skipped: list[Node]  # the original's, since its last tensors that have a partner
    got: Value  # None if it could not be computed; kept only where the two differ
    expected: Value  # the same as `got` in the elements that are `beyond`
    beyond: Array | None = None  # where the copy's type cannot hold the original's value
    is_rounding: bool = False
    diagnosis: Diagnosis | None = None
    origin: "Pair | None" = None  # an earlier one, whose values out of range do harm here
    reader: Node | None = None  # the only node that gets the original's value
    replaces: str | None = None  # what the tensor stood for until then
    vouches: bool = True  # whether its values depend on all that led to them
    deviation: Deviation = field(init=False)

    def __post_init__(self) -> None:
        got, expected, traits = self.got, self.expected, self.region.traits
        has_halves = is_half(got) or (Trait.NARROW in traits and Trait.QUANTISED not in traits)
        if has_halves and is_float(got) and is_float(expected) and are_alike(got, expected):
            places = out_of_range(got, expected)
            if places.any():
                self.beyond, self.expected = places, expected.copy()
                self.expected[places] = got[places]
        failure = Deviation(math.inf, mismatch="cannot run")
        is_missing = got is None and expected is not None
        self.deviation = failure if is_missing else furthest(got, self.expected)

    @property
    def twin(self) -> Node | None:
        """The original's one node, if it does what the copy's one node does, in wide types."""
        ours, theirs = self.region.nodes, [x for x in self.skipped if x.op_type]
        is_single = len(ours) == len(theirs) == 1 and Trait.NARROW not in self.region.traits
        return theirs[0] if is_single and ours[0].op_type == theirs[0].op_type else None

    def fits(self, piece: Callable[[], Subject], original: Original, runs: int) -> bool:
        """Whether rounding explains the difference. Without `runs`, only the last one may."""
        got, expected, deviation = self.got, self.expected, self.deviation
        if not deviation.score or deviation.mismatch:
            return not deviation.score
        if Trait.OVERFLOWS in self.region.traits:  # Noise in that type would only overflow too.
            most = max(_MOST_ERROR_BEYOND_RANGE, 16 * roundoff(got.dtype)) if is_float(got) else 0
            return deviation.error < most
        if _reaches(original.subject, self.name, got, expected, Leeway(), 0):
            return True
        if (
            not runs
            or self.region.traits & (Trait.RANDOM | Trait.SPLIT)
            or deviation.error == math.inf
        ):
            return False
        is_unchanged = self.twin is not None and self.twin.inputs == self.region.nodes[0].inputs
        stored = _UNCHANGED if is_unchanged and original.subject.has_names else _REWRITTEN
        leeway = Leeway(has_halves=is_half(expected), stored=stored)
        if self.region.nodes and _reaches(piece(), self.name, got, expected, leeway, runs):
            return True
        # An original that is run as it is has rounding of its own.
        if not self.skipped or (original.subject.is_exact and not original.has_halves):
            return False
        base = original.base(self.theirs)
        theirs, ours = (original.laid_out(self.theirs, x, back=True) for x in (expected, got))
        return _reaches(original.piece(self.skipped, base), base, theirs, ours, leeway, runs)


def _reaches(
    piece: Subject, name: str, own: Value, other: Value, leeway: Leeway, runs: int
) -> bool:
    """Whether noisy runs of a piece that gives `own` go as far as `other`."""
    outcomes = judge_outputs(piece, {name: cast_like(other, own)}, {name: own}, leeway, runs)
    return outcomes[name].status != "differs"
