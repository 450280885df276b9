"""Split a quantised region's loss between its weights and its activations."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from leantensor.auditor.checks.conversion.original import Original
from leantensor.auditor.checks.conversion.regions import Region
from leantensor.auditor.numerics.deviation import cast_like, furthest
from leantensor.auditor.numerics.noise import is_quantised, rerun
from leantensor.auditor.subject import Step
from leantensor.auditor.walk import outputs_of
from leantensor.program.error_models import Arithmetic
from leantensor.program.manner import Manner


def emptied(region: Region, entries: Mapping[str, str]) -> Region:
    """With only the types of the values that the original can supply again."""
    arrays = (name for name in entries if isinstance(region.values[name], np.ndarray))
    stubs = {name: np.empty(0, region.values[name].dtype) for name in arrays}
    return replace(region, values=region.values | stubs)


def split_loss(
    region: Region, entries: Mapping[str, str], name: str, theirs: str, original: Original
) -> tuple[float, float] | None:
    """The error that is left when no activation is rounded or clipped, and what doing so adds."""
    values = {x: cast_like(original.value(entries[x]), region.values[x]) for x in entries}
    piece = replace(region, values=region.values | values).piece(name)

    def unrounded(step: Step) -> None:
        is_coarse = step.model.levels or step.model.arithmetic is Arithmetic.QUANTIZES
        if step.is_constant or not is_coarse:
            return piece.compute(step)
        results = rerun(step, manner=Manner(unrounded=True))
        if results and not (step.model.converts and is_quantised(results[0])):  # as float8 is
            step.results = results
        else:
            step.doubt = "it cannot do without rounding"
        return None

    smooth, got = (outputs_of(piece, rule).get(name) for rule in (unrounded, None))
    expected = furthest(smooth, original.value(theirs))
    if smooth is None or not 0 < expected.size < np.inf or expected.error == np.inf:
        return None
    return expected.error, furthest(got, smooth).gap / expected.size
