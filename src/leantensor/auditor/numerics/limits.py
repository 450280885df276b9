"""How many units a right result may be off."""

from typing import NamedTuple

from leantensor.arrays.dtypes import FLOAT32, DType
from leantensor.auditor.numerics.deviation import roundoff
from leantensor.auditor.subject import Step

LARGE_ERROR = 0.01
"""Past this, an output's error is never passed over as rounding without a word."""
NEGLIGIBLE_ERROR = 128 * roundoff(FLOAT32)


class Limits(NamedTuple):
    eps: float
    worst: float
    typical: float


def node_limits(step: Step, dtype: DType) -> Limits:
    """For a result computed in `dtype`."""
    model, eps = step.model, roundoff(dtype)
    if dtype.itemsize < 4:  # Kernels compute in float32 and round once; 128 units would be 6%.
        return Limits(eps, 8, 3)
    growth = model.growth(step.call) if model.growth else 0.0
    eps = max(eps, roundoff(FLOAT32)) if model.float32_constants else eps
    return Limits(eps, max(model.worst, 4 * growth + model.worst / 2), model.typical + growth)


def plain_limits(dtype: DType) -> Limits:
    """Within these, an output needs no explanation."""
    return Limits(roundoff(dtype), *((128, 8) if dtype.itemsize >= 4 else (4, 1)))
