"""The softmax within each segment: the function, its declaration and its forms."""

import importlib
import math
from typing import Any

import numpy as np

from leantensor.arrays.checks import FLOATS
from leantensor.arrays.dtypes import Array, accumulator_of
from leantensor.arrays.layout import new_result
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.declaration import Pullback, Result
from leantensor.dispatch.front_ends import Operation, standard_for
from leantensor.dispatch.standard import Standard
from leantensor.kernels import masked_formulas as formulas
from leantensor.kernels.cpu.segment_softmax import fill_by_id, total_by_id
from leantensor.segment import portable
from leantensor.segment.declarations import in_xla
from leantensor.segment.reductions import by_ids
from leantensor.segment.request import IDS, SegmentCall, as_ids, check_segment_ids


def segment_softmax(data: Any, segment_ids: Any, num_segments: int | None = None) -> Any:
    """The softmax of each column of `data`, over the rows that share a segment id.

    The result has `data`'s kind, shape and dtype. A NaN or +inf spoils only its own segment.

    Args:
        data: Scores of any rank, such as (edges, heads).
        segment_ids: The segment of each row, in any order.
        num_segments: By default, one more than the largest id.

    Raises:
        ValueError: If a segment id is negative or too large, or lengths do not match.
    """
    data, request = by_ids(data, None, segment_ids, num_segments, None, "sum")
    if dtype_name(data) not in FLOATS:
        raise TypeError(f"data has dtype {dtype_name(data)}; allowed are {', '.join(FLOATS)}")
    return SOFTMAX(data, request.bounds, request.segments)


def _as_table(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(len(array), -1)


def _dense_ids(ids: Array, segments: int | None) -> tuple[Array, int]:
    """Checked ids and their limit, renumbered if most segments would be empty."""
    segments = check_segment_ids(ids, segments)
    if segments <= 2 * len(ids):
        return as_ids(ids), segments
    distinct, numbers = np.unique(ids, return_inverse=True)
    return numbers, len(distinct)


@np.errstate(all="ignore")
def _softmax(data: Array, ids: Array, segments: int | None) -> Array:
    out = new_result(data.shape, data.dtype)
    ids, segments = _dense_ids(ids, segments)
    if out.size:
        x, work = _as_table(data), accumulator_of(data.dtype)
        largest = total_by_id(formulas.LARGEST, ids, segments, x, work=work)
        total = total_by_id(formulas.EXP_SUM, ids, segments, x, known=largest, work=work)
        fill_by_id(formulas.SOFTMAX, out, ids, x, None, largest, 1 / total)
    return out


def _gradient(grad: Array, result: Array, ids: Array, segments: int | None) -> Array:
    out = new_result(result.shape, result.dtype)
    ids, segments = _dense_ids(ids, segments)
    if out.size:
        x, y = _as_table(result), _as_table(grad)
        dot = total_by_id(formulas.DOT, ids, segments, x, y, work=accumulator_of(result.dtype))
        fill_by_id(formulas.SOFTMAX_GRADIENT, out, ids, x, y, dot)
    return out


def _of_own_segment(values: Any, ids: Any, segments: int | None, mode: str, check: bool) -> Any:
    """On a device: for each row, the reduction of its segment."""
    device = importlib.import_module("leantensor.segment.device")  # it imports torch
    request = SegmentCall(None, ids, None, segments, IDS, mode, check_indices=check)
    return device.reduce(values, request)[ids.long()]


def _softmax_on_device(data: Any, ids: Any, segments: int | None) -> Any:
    x = standard_for(data).widened(data)
    powers = (x - _of_own_segment(x, ids, segments, "max", True)).exp_()
    powers /= _of_own_segment(powers, ids, segments, "sum", False)
    return powers.to(data.dtype).contiguous()


def _gradient_on_device(grad: Any, result: Any, ids: Any, segments: int | None) -> Any:
    products = standard_for(grad).widened(grad) * result
    products -= result * _of_own_segment(products, ids, segments, "sum", False)
    return products.to(result.dtype).contiguous()


def _portable(xp: Standard, data: Any, ids: Any, segments: Any) -> Any:
    entries = portable.list_entries(
        xp, SegmentCall(None, ids, None, segments, IDS, "sum"), segments
    )
    x, ids = xp.widened(data), entries.segments
    largest = xp.scatter("max", xp.constant(x), ids, entries.count, -math.inf)
    powers = xp.exp(x - xp.take(largest, ids))
    totals = xp.scatter("sum", powers, ids, entries.count, 0)
    return xp.cast_like(powers / xp.take(totals, ids), data)


def _portable_gradient(xp: Standard, grad: Any, result: Any, ids: Any, segments: Any) -> Any:
    entries = portable.list_entries(
        xp, SegmentCall(None, ids, None, segments, IDS, "sum"), segments
    )
    products = xp.widened(grad) * result
    totals = xp.scatter("sum", products, entries.segments, entries.count, 0)
    return xp.cast_like(products - result * xp.take(totals, entries.segments), result)


def _in_c_order(array: Any, *_: Any) -> Result:
    return Result(tuple(array.shape), dtype_name(array))


SOFTMAX = Operation(
    "segment_softmax",
    "(Tensor data, Tensor segment_ids, SymInt? segments) -> Tensor",
    shapes=_in_c_order,
    cpu=_softmax,
    gpu=_softmax_on_device,
    portable=_portable,
    xla=in_xla("softmax"),
    gradient=lambda wanted, out, data, ids, segments: Pullback(
        lambda *given: {"data": _GRADIENT(*given)}, [out, ids], [segments]
    ),
    waits=True,
)
_GRADIENT: Operation = Operation(
    "segment_softmax_gradient",
    "(Tensor grad, Tensor result, Tensor segment_ids, SymInt? segments) -> Tensor",
    shapes=lambda grad, result, *_: _in_c_order(result),
    cpu=_gradient,
    gpu=_gradient_on_device,
    portable=_portable_gradient,
    waits=True,
)
