"""The nodes of a converted model between two matched tensors, and why they differ."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.auditor.checks.overflow import first_not_finite
from leantensor.auditor.numerics.deviation import (
    Deviation,
    cast_like,
    is_float,
    is_half,
    roundoff,
)
from leantensor.auditor.numerics.envelope import Leeway, judge_outputs
from leantensor.auditor.numerics.noise import is_quantised, rerun
from leantensor.auditor.subject import Step, Subject
from leantensor.auditor.walk import Walk
from leantensor.program.error_models import Arithmetic
from leantensor.program.manner import Manner
from leantensor.program.nodes import Node
from leantensor.program.values import Value

# Converters clamp constants to 1e4 or to 65504, and a model may then scale a mask down.
_LEAST_CLAMPED, _LEAST_LEFT, _MASK = 1e4, 1e3, -1e9
# Calibration clips a few outliers on purpose.
_MOST_CLIPPED_SHARE, _FEW, _LEAST_SATURATION_ERROR = 0.05, 2, 0.1
# float32 rewrites, such as folding, round weights several times over.
REWRITTEN, UNCHANGED = 32, 2
_MOST_ERROR_BEYOND_RANGE = 0.02


class Cause(NamedTuple):
    kind: Literal["not finite", "saturation", "outliers", "change"]
    text: str = ""
    node: Node | None = None  # where it starts, if that is known


@dataclass
class Region:
    """Only what enters it is kept, so a long one costs no more memory than a short one."""

    subject: Subject
    nodes: dict[Node, bool] = field(default_factory=dict)  # in running order; is it a constant?
    values: dict[str, Value] = field(default_factory=dict)
    constants: set[str] = field(default_factory=set)
    is_narrow: bool = False
    is_quantised: bool = False
    overflows: bool = False
    is_random: bool = False

    def absorb(self, earlier: "Region") -> None:
        self.nodes |= earlier.nodes
        self.values |= earlier.values
        self.constants |= earlier.constants
        self.is_narrow |= earlier.is_narrow
        self.is_quantised |= earlier.is_quantised
        self.overflows |= earlier.overflows
        self.is_random |= earlier.is_random

    def add(self, step: Step) -> None:
        around = (*step.operands, *step.outputs)
        self.nodes[step.node] = step.is_constant
        self.is_quantised |= any(map(is_quantised, around)) and (
            bool(step.model.levels)
            or step.model.arithmetic is Arithmetic.QUANTIZES
            or step.operator is None
        )
        self.is_narrow |= self.is_quantised or any(map(is_half, around))
        self.is_random |= step.is_random

    @property
    def entries(self) -> list[str]:
        return [name for name in self.values if name not in self.constants]

    @property
    def near(self) -> float:
        """The error within which another tensor is worth comparing with its result."""
        return 0.3 if self.is_narrow else 1e-3

    @property
    def only_converts(self) -> bool:
        return all(self.nodes[x] or self.subject.model_of(x).converts for x in self.nodes)

    @property
    def working(self) -> list[Node]:
        """Its nodes but for constants and changes of type, the one with the main work first."""
        model_of = self.subject.model_of
        varying = [x for x, is_constant in self.nodes.items() if not is_constant]
        nodes = [x for x in varying if not model_of(x).converts]
        quantising = [x for x in varying if model_of(x).arithmetic is Arithmetic.QUANTIZES]
        nodes = nodes or quantising[:1] or varying[:1] or list(self.nodes)[-1:]
        main = max(nodes, key=lambda x: model_of(x).multiplies or bool(model_of(x).levels))
        return [main, *(x for x in nodes if x is not main)]

    def piece(self, output: str) -> Subject:
        return self.subject.piece(list(self.nodes), self.values, self.constants, [output])


def find_cause(
    region: Region, name: str, got: Value, expected: Value, deviation: Deviation, stored: float
) -> Cause | None:
    """Why the region's result is not the original's. None if its types explain that."""
    if not deviation.score:
        return None
    if deviation.mismatch:
        return Cause("change")
    piece = region.piece(name)
    if deviation.error == np.inf and is_float(got) and (stray := first_not_finite(Walk(piece))):
        return Cause("not finite", stray[1], stray[0].node)
    if region.overflows:  # Noise in the declared type would only overflow too.
        most = max(_MOST_ERROR_BEYOND_RANGE, 16 * roundoff(got.dtype)) if is_float(got) else 0
        is_explained = deviation.error < most
    else:
        theirs, leeway = {name: cast_like(expected, got)}, Leeway(stored=stored)
        is_explained = judge_outputs(piece, theirs, {name: got}, leeway)[name].status != "differs"
    if is_explained:
        return None
    clipping = _worst_clipping(piece) if region.is_quantised else None
    if clipping and (clipping.kind == "outliers" or deviation.error <= _LEAST_SATURATION_ERROR):
        return Cause("outliers")
    return clipping or Cause("change", "is further off than its types explain" * region.is_narrow)


def _worst_clipping(piece: Subject) -> Cause | None:
    """The first scale that saturates; failing that, one that clips a few outliers."""
    mild = None
    for step in Walk(piece):
        shares: list[float] = []
        if step.model.arithmetic is Arithmetic.QUANTIZES and step.results:
            rerun(step, manner=Manner(clipped=shares))
        share = max(shares, default=0)
        if share > _MOST_CLIPPED_SHARE and share * step.outputs[0].size > _FEW:
            text = f"its scale saturates: {share:.0%} of the values are clipped"
            return Cause("saturation", text, step.node)
        mild = Cause("outliers") if share else mild
    return mild


def out_of_range(got: Array, expected: Array) -> Array:
    """Where a huge value became infinite or was clamped. Only later nodes show if that matters."""
    with np.errstate(all="ignore"):
        huge = np.abs(expected) > _LEAST_CLAMPED
        if not huge.any():
            return np.asarray(huge)
        ours = got.astype(FLOAT64) * np.sign(expected)
        clamped = (ours >= _LEAST_LEFT) & (ours < 0.9 * np.abs(expected))
        return np.asarray(huge & (clamped | (ours == np.inf)) & (got != expected))


def is_mask(got: Array, expected: Array) -> bool:
    """Whether these out-of-range values only have to be very negative."""
    return bool(np.all((expected <= _MASK) | ((expected < 0) & np.isfinite(got))))
