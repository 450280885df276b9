"""Count a culprit's output elements by the size of their error."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import Array, kind_of
from leantensor.auditor.numerics.deviation import distance, tensor_pairs
from leantensor.auditor.report.evidence import Evidence
from leantensor.program.values import describe_value

_CHUNK = 2**16
_MOST_BINS = 9
_FEWEST_BINS = 5


class Bar(NamedTuple):
    label: str
    meaning: str
    elements: int
    tone: str


def histogram_of(evidence: Evidence | None) -> list[Bar] | str:
    """The bars, or a sentence that says why there are none."""
    if evidence is None:
        return "No histogram: this culprit's values were not kept."
    if evidence.got is None:
        return "No histogram: the backend gave no result."
    decades: Counter[float] = Counter()
    for name, value in evidence.expected.items():
        for got, expected in tensor_pairs(evidence.got.get(name), value):
            if got is None and expected is None:
                continue
            arrays = isinstance(got, np.ndarray) and isinstance(expected, np.ndarray)
            if not arrays or got.shape != expected.shape:
                return (
                    f"No histogram: the result is {describe_value(got)} where "
                    f"{describe_value(expected)} is right, so elements cannot be paired."
                )
            if not {kind_of(got.dtype), kind_of(expected.dtype)} & {"other", "complex"}:
                decades += _count_decades(got.reshape(-1), expected.reshape(-1))
            elif different := np.count_nonzero(got != expected):
                return f"{different:,} of {got.size:,} elements differ. They are not real numbers."
    return _bars(decades) if decades else "No histogram: the result holds no numbers."


def _count_decades(got: Array, expected: Array) -> Counter[float]:
    """By floor(log10(error)), which is -inf for no error and inf for a stray NaN or inf."""
    decades: Counter[float] = Counter()
    for start in range(0, got.size, _CHUNK):
        gaps = distance(got[start : start + _CHUNK], expected[start : start + _CHUNK])
        with np.errstate(divide="ignore"):
            found, counts = np.unique(np.floor(np.log10(gaps)), return_counts=True)
        decades.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
    return decades


def _bars(decades: Counter[float]) -> list[Bar]:
    bars = [Bar("0", "exactly right", decades[-math.inf], "exact")]
    if finite := [int(decade) for decade in decades if math.isfinite(decade)]:
        highest = max(finite)
        lowest = min(*finite, highest - _FEWEST_BINS + 1)
        step = math.ceil((highest - lowest + 1) / _MOST_BINS)
        for low in range(lowest, highest + 1, step):
            count = sum(decades[decade] for decade in range(low, low + step))
            bars.append(Bar(f"1e{low}", f"off by 1e{low} to 1e{low + step}", count, "off"))
    if decades[math.inf]:
        bars.append(Bar("NaN/∞", "disagree about NaN or infinity", decades[math.inf], "stray"))
    return bars
