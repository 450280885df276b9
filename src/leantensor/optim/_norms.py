"""The arithmetic of clipping by norm, for ndarrays and tensors alike."""

import math
from typing import Any

from leantensor.optim._methods import checked_number
from leantensor.optim._operands import Gradient


def checked_order(norm_type: Any) -> float:
    order = float(norm_type) if isinstance(norm_type, str) else norm_type  # torch takes "inf"
    return checked_number("norm_type", order, -math.inf, None)


def norm_is_zero(gradient: Gradient, order: float) -> bool:
    """Whether the entries that are not stored decide the norm. Otherwise they add nothing."""
    has_gaps = gradient.rows is not None and len(gradient.rows) < gradient.shape[0]
    return 0 in gradient.values.shape or (order < 0 and has_gaps)


def clip_factor(total: Any, limit: float, order: float, error_if_nonfinite: bool) -> Any:
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(
            f"the gradients' total norm of order {order} is {float(total)}, which is non-finite; "
            "pass error_if_nonfinite=False to scale by it anyway"
        )
    return (limit / (total + 1e-6)).clip(max=1.0)
