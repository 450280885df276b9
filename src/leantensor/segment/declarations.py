"""The segment reductions and their gradients, declared for every front end."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from leantensor.arrays.views import dtype_name
from leantensor.dispatch.declaration import Pullback, Result
from leantensor.dispatch.front_ends import Operation, front_end_of, standard_for
from leantensor.segment import backward, heads, portable
from leantensor.segment.request import IDS, LOOKUP, ROWS, SegmentCall, bag_count
from leantensor.sparse.slices import IndexedSlices

_REQUEST = (
    "Tensor? indices, Tensor? bounds, Tensor? weights, SymInt? segments, str grouping, str mode, "
    "SymInt padding, bool check_indices"
)
_GRADIENT = f"Tensor grad, Tensor? data, SymInt rows, {_REQUEST}"
_FIELDS = len(SegmentCall._fields)


def reduce(data: Any, request: SegmentCall, sparse: bool) -> Any:
    waits = request.check_indices or (request.grouping == IDS and request.segments is None)
    return (REDUCE if waits else REDUCE_UNCHECKED)(data, bool(sparse), *request)


def table_gradient(grad: Any, data: Any, rows: int, request: SegmentCall, sparse: bool) -> Any:
    """Only max and min need `data`; if given, it sets the dtype."""
    if not sparse:
        return DENSE_GRADIENT(grad, data, rows, *request)
    # An operation that returned a sparse tensor itself could not be traced.
    used, values = SPARSE_GRADIENT(grad, data, rows, *request)
    shape = (rows, *grad.shape[1:])
    if isinstance(values, np.ndarray):
        return IndexedSlices(values, used, shape, copy=False)
    return front_end_of(values).sparse_rows(used, values, shape)


def _on_request(function: Callable[..., Any]) -> Callable[..., Any]:
    """Signatures spell out a request's fields, last; the kernels take it whole."""
    return lambda *arguments: function(*arguments[:-_FIELDS], SegmentCall(*arguments[-_FIELDS:]))


def _by_head(function: Callable[..., Any]) -> Callable[..., Any]:
    return _on_request(heads.by_head(function))


def _device() -> Any:
    return importlib.import_module("leantensor.segment.device")  # it imports torch


def in_xla(name: str) -> Callable[..., Any]:
    """The function of this name in `segment.xla`, which imports JAX."""
    return lambda *given: getattr(importlib.import_module("leantensor.segment.xla"), name)(*given)


def _reduce_shape(data: Any, sparse: bool, request: SegmentCall) -> Result:
    segments = request.segments if request.grouping == IDS else bag_count(request)
    return Result((segments, *data.shape[1:]), dtype_name(data))


def _reduce_gradient(wanted: set[str], _: Any, data: Any, sparse: bool, *fields: Any) -> Pullback:
    request = SegmentCall(*fields)
    # Keeping the table would forbid changing it in place before the backward pass.
    needs_data = request.mode in ("max", "min") or "weights" in wanted
    settings = (request[3:], wanted, data.shape[0], sparse)
    return Pullback(_reduce_backward, (data if needs_data else None, *request[:3]), settings)


def _reduce_backward(
    grad: Any, data: Any, indices: Any, bounds: Any, weights: Any,
    settings: tuple[Any, ...], wanted: set[str], rows: int, sparse: bool,
) -> dict[str, Any]:  # fmt: skip
    request, gradients = SegmentCall(indices, bounds, weights, *settings), {}
    if "data" in wanted:
        extremes = standard_for(grad).constant(data) if request.mode in ("max", "min") else None
        gradients["data"] = table_gradient(grad, extremes, rows, request, sparse)
    if "weights" in wanted:
        gradients["weights"] = WEIGHTS_GRADIENT(grad, data, *request)
    return gradients


def _second_gradient(
    wanted: set[str], result: Any, grad: Any, data: Any, rows: int, *fields: Any
) -> Pullback:
    request = SegmentCall(*fields)._replace(segments=grad.shape[0])
    kept = (
        result[0] if isinstance(result, tuple) else None,
        grad if "weights" in wanted else None,
        data if request.mode in ("max", "min") else None,
    )
    return Pullback(_second_backward, (*kept, *request[:3]), (request[3:], wanted, rows))


def _second_backward(*given: Any) -> dict[str, Any]:
    """The gradient is the forward pass transposed, so its own gradient is the forward pass."""
    *_, table, used, grad, data, indices, bounds, weights, settings, wanted, rows = given
    request, xp = SegmentCall(indices, bounds, weights, *settings), standard_for(table)
    if used is not None:  # a sparse gradient, whose own gradient has only the rows that were used
        table = xp.scatter("sum", table, used, rows, 0)
    if request.grouping == LOOKUP:  # as bags of one, which leave the padding out
        request = request._replace(indices=indices[:, None], grouping=ROWS)
    if data is not None:  # the winners stay as they are, so `data` itself has no gradient
        return {"grad": portable.at_extremes(xp, table, xp.constant(data), request)}
    gradients = {"grad": reduce(table, request, False)} if "grad" in wanted else {}
    if "weights" in wanted:
        gradients["weights"] = WEIGHTS_GRADIENT(grad, table, *request)
    return gradients


def _rows_like(grad: Any, data: Any, rows: int | None) -> Result:
    return Result((rows, *grad.shape[1:]), dtype_name(grad if data is None else data))


REDUCE = Operation(
    "segment_reduce",
    f"(Tensor data, bool sparse, {_REQUEST}) -> Tensor",
    shapes=_on_request(_reduce_shape),
    cpu=_on_request(lambda data, sparse, request: heads.reduce(data, request)),
    gpu=_by_head(lambda data, sparse, request: _device().reduce(data, request)),
    portable=_on_request(portable.reduce),
    xla=in_xla("reduce"),
    gradient=_reduce_gradient,
    waits=True,
)
REDUCE_UNCHECKED = replace(REDUCE, name="segment_reduce_unchecked", waits=False)
DENSE_GRADIENT = Operation(
    "segment_dense_gradient",
    f"({_GRADIENT}) -> Tensor",
    shapes=lambda grad, data, rows, *_: _rows_like(grad, data, rows),
    cpu=_on_request(heads.table_gradient),
    gpu=_by_head(lambda *arguments: _device().table_gradient(*arguments, sparse=False)[1]),
    portable=_on_request(portable.table_gradient),
    xla=in_xla("table_gradient"),
    gradient=_second_gradient,
)
SPARSE_GRADIENT = Operation(
    "segment_sparse_gradient",
    f"({_GRADIENT}) -> (Tensor, Tensor)",
    shapes=lambda grad, data, *_: [Result((None,), "int64"), _rows_like(grad, data, None)],
    cpu=_by_head(lambda grad, data, rows, x: backward.table_gradient(grad, data, rows, x, True)),
    gpu=_by_head(lambda *arguments: _device().table_gradient(*arguments, sparse=True)),
    gradient=_second_gradient,
    differentiable=2,
    waits=True,
)
WEIGHTS_GRADIENT = Operation(
    "segment_weights_gradient",
    f"(Tensor grad, Tensor data, {_REQUEST}) -> Tensor",
    shapes=_on_request(lambda grad, data, x: Result(x.weights.shape, dtype_name(x.weights))),
    cpu=_on_request(heads.weights_gradient),
    gpu=_by_head(lambda *arguments: _device().weights_gradient(*arguments)),
    portable=_on_request(portable.weights_gradient),
    xla=in_xla("weights_gradient"),
)
