"""The nodes of a copy between two paired tensors, and why they differ from the original."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.auditor.checks.overflow import first_not_finite
from leantensor.auditor.findings import Diagnosis
from leantensor.auditor.numerics.deviation import Deviation, is_half
from leantensor.auditor.numerics.noise import is_quantised, rerun
from leantensor.auditor.subject import Rule, Step, Subject
from leantensor.auditor.walk import Walk, outputs_of
from leantensor.program.error_models import Arithmetic
from leantensor.program.manner import Manner
from leantensor.program.nodes import Node
from leantensor.program.values import Value

# Converters clamp constants to 1e4 or to 65504, and a model may then scale a mask down.
_LEAST_CLAMPED, _LEAST_LEFT, _MASK = 1e4, 1e3, -1e9
# Calibration clips a few outliers on purpose.
_MOST_CLIPPED_SHARE, _FEW, _LEAST_SATURATION_ERROR = 0.05, 2, 0.1


class Trait(enum.Flag):
    NONE = 0
    NARROW = enum.auto()
    QUANTISED = enum.auto()
    OVERFLOWS = enum.auto()
    RANDOM = enum.auto()
    SPLIT = enum.auto()  # its nodes got different values for one tensor, so it cannot run again


def traits_of(step: Step) -> Trait:
    around, model = (*step.operands, *step.outputs), step.model
    may_quantise = model.levels or model.arithmetic is Arithmetic.QUANTIZES or not step.operator
    traits = Trait.RANDOM if step.is_random else Trait.NONE
    if model.blur or (may_quantise and any(map(is_quantised, around))):
        return traits | Trait.QUANTISED | Trait.NARROW
    return traits | Trait.NARROW if any(map(is_half, around)) else traits


@dataclass(frozen=True)
class Region:
    subject: Subject
    nodes: list[Node]  # in running order
    varying: list[Node]  # those that depend on an input
    entries: Mapping[str, str]  # the paired tensors that it reads, with the original's names
    traits: Trait

    @property
    def only_converts(self) -> bool:
        return all(self.subject.model_of(x).converts for x in self.varying)

    @cached_property
    def working(self) -> list[Node]:
        """Its nodes but for constants and changes of type, the one with the main work first."""
        model_of = self.subject.model_of
        nodes = [x for x in self.varying if not model_of(x).converts]
        quantising = [x for x in self.varying if model_of(x).arithmetic is Arithmetic.QUANTIZES]
        nodes = (
            nodes or quantising[:1] or self.varying[:1] or [x for x in self.nodes if x.op_type][-1:]
        )
        main = [x for x in nodes if model_of(x).multiplies or model_of(x).levels][:1]
        return main + [x for x in nodes if x not in main]


def diagnose(region: Region, piece: Subject, deviation: Deviation) -> Diagnosis:
    """Of a region that rounding does not explain."""
    if deviation.mismatch:
        return Diagnosis("code")
    if deviation.error == np.inf and (stray := first_not_finite(Walk(piece))):
        return stray
    shares = clipped_shares(piece) if Trait.QUANTISED in region.traits else []
    for step, share in shares if deviation.error > _LEAST_SATURATION_ERROR else ():
        if share > _MOST_CLIPPED_SHARE and share * step.outputs[0].size > _FEW:
            text = f"its scale saturates: {share:.0%} of the values are clipped"
            return Diagnosis("saturation", text, step.node)
    if Trait.NARROW in region.traits:
        return Diagnosis("beyond_types", "is further off than its types explain")
    return Diagnosis("code")


def clipped_shares(piece: Subject) -> list[tuple[Step, float]]:
    found = []
    for step in Walk(piece):
        shares: list[float] = []
        if step.model.arithmetic is Arithmetic.QUANTIZES and step.results:
            rerun(step, manner=Manner(clipped=shares))
        found += [(step, max(shares))] if any(shares) else []
    return found


def without_levels(piece: Subject, name: str) -> Value:
    """What it gives when no activation is rounded or clipped. None if it cannot do without."""
    return outputs_of(piece, unrounded(piece)).get(name)


def unrounded(subject: Subject) -> Rule:
    def rule(step: Step) -> None:
        is_coarse = step.model.levels or step.model.arithmetic is Arithmetic.QUANTIZES
        if step.is_constant or not is_coarse:
            return subject.compute(step)
        results = rerun(step, manner=Manner(unrounded=True))
        if results and not (step.model.converts and is_quantised(results[0])):  # as float8 is
            step.results = results
        else:
            step.doubt = "it cannot do without rounding"
        return None

    return rule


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
