"""Once the validator has passed some calls, those like them go straight to their kernel.

Checking and dispatching cost several times what a small call does in torch. So they are done once,
and leave a plan: a guard that knows such arguments again, and a launch for them. A plan words no
error. It declines, and the call goes to the validator.
"""

import sys
from typing import Any

import numpy as np

from leantensor.arrays.checks import FLOATS
from leantensor.arrays.dtypes import INT64, named_dtype
from leantensor.arrays.tensors import INTERNALS, is_tensor
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.devices import cpu_route
from leantensor.dispatch.guards import Guard, table_guard
from leantensor.kernels.cpu.addresses import tensor_reader
from leantensor.kernels.cpu.base.patience import is_due
from leantensor.kernels.segment_modes import NO_PADDING
from leantensor.segment.declarations import reduce
from leantensor.segment.planned_launch import Plan, make_plan
from leantensor.segment.request import (
    IDS,
    MOST_SEGMENTS,
    Kind,
    SegmentCall,
)

_MOST_KEYS, _MOST_FOR_A_KEY = 256, 24
_plans: dict[object, list[tuple[Guard, Plan]]] = {}


def follow_plan(
    table: Any, indices: Any, bounds: Any, weights: Any, segments: Any,
    grouping: str, mode: str, padding: Any, sparse: Any, is_valid: bool = False,
) -> Any:  # fmt: skip
    """The result, or None. A plan is made only for a call that `is_valid`."""
    if type(table) is np.ndarray:
        is_training = False
    elif (  # the guards see traces and transforms
        (torch := sys.modules.get("torch")) is None
        or torch.compiler.is_dynamo_compiling()
        or (internals := sys.modules.get(INTERNALS)) is None
        or internals.may_be_in_forward_mode()
        or internals.count_modes()
        or cpu_route() != "cpu"
        or not isinstance(table, torch.Tensor)
    ):
        return None
    else:
        is_training = torch.is_grad_enabled()
    if indices is None:
        arrays: tuple[Any, ...] = (table, bounds)
    else:
        arrays = (table, indices) if bounds is None else (table, indices, bounds)
    if weights is not None:
        arrays += (weights,)
    key = (
        grouping, mode, indices is None, bounds is None, weights is None, padding is None,
        is_training, table.dtype,
    )  # fmt: skip
    if padding is None:
        padding = NO_PADDING
    elif type(padding) is not int or not 0 <= padding < MOST_SEGMENTS:
        return None
    if type(mode) is not str:
        return None
    for guard, plan in _plans.get(key, ()):
        if guard(*arrays):
            if is_valid:  # this plan has just declined
                return None
            return plan(table, indices, bounds, weights, segments, padding, sparse)
    kind = is_valid and _kind_of(table, indices, bounds, weights, grouping, mode, is_training)
    if not (kind and is_due((key, kind))):
        return None
    if type(table) is not np.ndarray and tensor_reader() is None:
        return None
    if not (guard := table_guard(*arrays)):  # type: ignore[assignment]
        return None
    if len(_plans) >= _MOST_KEYS:
        _plans.clear()
    plan = make_plan(kind, table, padding != NO_PADDING, is_training and table.requires_grad)
    _plans[key] = [(guard, plan), *_plans.get(key, ())][:_MOST_FOR_A_KEY]
    return plan(table, indices, bounds, weights, segments, padding, sparse)


def plan_and_reduce(call: tuple[Any, ...], table: Any, request: SegmentCall) -> Any:
    """For the arguments of `follow_plan`, and what the validator has made of them."""
    result = follow_plan(*call, is_valid=True)  # type: ignore[misc]
    return reduce(table, request, call[-1]) if result is None else result


def _kind_of(
    table: Any, indices: Any, bounds: Any, weights: Any, grouping: str, mode: str, is_training: bool
) -> Kind | None:
    """None unless one launch can do it all: on the CPU, for plain rows of floats."""
    arrays = (table, weights, indices, bounds)
    if type(table) is not np.ndarray:
        from leantensor.dispatch.torch_modes import may_bypass_torch

        if not (may_bypass_torch() and table.is_cpu):
            return None
    if not all(x is None or isinstance(x, np.ndarray) or is_tensor(x) for x in arrays):
        return None
    is_scattered = grouping == IDS and mode == "sum" and table.ndim == 1
    if not (is_scattered or (table.ndim == 2 and table.shape[1] > (grouping == IDS))):
        return None
    if weights is not None:
        is_by_head = weights.ndim != (bounds if indices is None else indices).ndim
        if is_by_head or (is_training and getattr(weights, "requires_grad", False)):
            return None
    names = [None if x is None else dtype_name(x) for x in arrays]
    if not ({*names[:2]} <= {*FLOATS, None} and {*names[2:]} <= {"int32", "int64", None}):
        return None
    values, factors, ids, starts = (None if x is None else named_dtype(x) for x in names)
    assert values is not None
    starts = INT64 if starts is None else starts
    return Kind(values, ids, starts, factors, tuple(table.shape[1:]), grouping, mode)
