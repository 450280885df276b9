"""Run a planned segment reduction on the CPU."""

import sys
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array, native
from leantensor.arrays.views import as_numpy, as_tensor, is_tensor
from leantensor.kernels.cpu.segment import reduce_segments
from leantensor.segment.checks import MODES
from leantensor.segment.plan import Plan
from leantensor.arrays.tables import as_tables


def reduce_planned(data: Array, plan: Plan, mode: str) -> Array | None:
    """The result, or None if the kernel met a bad index or offset."""
    out = np.empty((plan.segments, *data.shape[1:]), native(data.dtype))
    for result, table in as_tables(out, data):
        arguments = (
            plan.indices,
            plan.bounds,
            plan.weights,
            MODES[mode],
            plan.padding,
            plan.by_ids,
        )
        if not reduce_segments(result, table, *arguments):
            return None
    return out


def view(value: Any, name: str) -> Any:
    if getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which this function cannot give yet")
    return None if value is None else as_numpy(value, name)


def like(data: Any, result: Array) -> Any:
    return as_tensor(result) if is_tensor(data) else result
