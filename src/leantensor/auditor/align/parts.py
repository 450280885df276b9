"""A small part of an output that a conversion wipes out, as one scale for boxes and scores does.

That is only rounding, and hardly shows in the whole output's error. But the part is then useless.
"""

from collections.abc import Iterator

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.auditor.findings import Diagnosis
from leantensor.auditor.numerics.deviation import are_alike, is_float
from leantensor.auditor.subject import Subject
from leantensor.program.error_models import Arithmetic
from leantensor.program.values import Value

# A part is this much smaller than the rest, and is set off from the next larger values by a gap.
_SMALLER, _GAP = 16, 4
_NEGLIGIBLE = 2**15  # what is this much smaller is dead channels, or noise where zero is right
_ENOUGH, _LEAST_SHARE, _WIPED = 8, 0.05, 0.5


def parts_of_outputs(subject: Subject) -> set[str]:
    """The tensors whose values reach an output as they are, or only scaled or shifted."""
    found, constants = set(subject.outputs), set(subject.constants)
    for node in subject.nodes:
        constants.update(node.writes if constants.issuperset(node.reads) else ())
    for node in (x for x in reversed(subject.nodes) if not found.isdisjoint(x.writes)):
        model = subject.model_of(node)
        rescales = model.pointwise and len(node.reads) - 1 == len(constants & {*node.reads}) > 0
        if (
            rescales
            or model.converts
            or (model.arithmetic is Arithmetic.MOVES and not model.reads_shape)
        ):
            found.update(node.reads)
    return found


def wiped_part(got: Value, expected: Value) -> Diagnosis | None:
    if not (is_float(got) and is_float(expected) and are_alike(got, expected) and got.size):
        return None
    with np.errstate(all="ignore"):
        right, errors = expected.astype(FLOAT64), got.astype(FLOAT64) - expected
    right, errors = (np.where(np.isfinite(errors), x, 0) for x in (right, errors))
    if right.min() >= 0 and right.max() <= 1:  # The small ones of some probabilities are no part.
        return None
    for axis, length in enumerate(right.shape):
        slices, wrong = (np.moveaxis(x, axis, 0).reshape(length, -1) for x in (right, errors))
        for part in _small_parts(slices):
            if (error := np.linalg.norm(wrong[part]) / np.linalg.norm(slices[part])) >= _WIPED:
                places = np.flatnonzero(part)
                return Diagnosis(
                    "wiped_out",
                    f"it wipes out a part of an output: along axis {axis}, {len(places)} entries "
                    f"from {places[0]} to {places[-1]} are {error:.0%} off, as they reach only "
                    f"{np.abs(slices[part]).max():.2g} beside {np.abs(right).max():.3g}",
                )
    return None


def _small_parts(slices: Array) -> Iterator[Array]:
    """Which slices are in each, the largest first."""
    peaks, width = np.abs(slices).max(1), slices.shape[1]
    ranked = np.unique(peaks[peaks > 0])[::-1]
    cuts = ranked[1:][(ranked[:-1] >= _GAP * ranked[1:]) & (_SMALLER * ranked[1:] <= ranked[:1])]
    for peak in cuts[cuts * _NEGLIGIBLE >= ranked[:1]]:
        part = peaks <= peak
        count = np.count_nonzero(part & (peaks > 0))
        are_scores = 0.1 < peak <= 1 and slices[part].min() >= 0
        if count < max(_ENOUGH / width, 0 if are_scores else _LEAST_SHARE * len(peaks)):
            return
        # Single values are small by chance, unless they stand together.
        if width >= _ENOUGH or np.count_nonzero(np.diff(part)) <= 2:
            yield part
