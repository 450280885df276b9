"""Gradients of segment reductions, for those who have no autograd."""

from typing import Any

from leantensor.arrays.checks import FLOATS
from leantensor.arrays.views import dtype_name, is_tensor
from leantensor.dispatch.devices import on_host
from leantensor.dispatch.front_ends import ForJax, as_kind_of, is_traced, standard_for, unwrapped
from leantensor.segment.declarations import WEIGHTS_GRADIENT, table_gradient
from leantensor.segment.reductions import by_ids
from leantensor.segment.request import SegmentCall


def sparse_segment_grad(
    grad: Any,
    data: Any,
    indices: Any,
    segment_ids: Any,
    *,
    mode: str = "sum",
    weights: Any = None,
    sparse: bool = False,
) -> Any:
    """The gradient of `sparse_segment_<mode>` for `data`, given the gradient `grad` of its result.

    It is dense or, with `sparse`, a coalesced `IndexedSlices` (for tensors, a COO tensor).
    With `indices=None` it is the gradient of `segment_<mode>`.
    """
    grad, data, request = _checked(grad, data, indices, segment_ids, weights, mode)
    grad = standard_for(data).cast_like(grad, data) if is_tensor(data) else grad
    return table_gradient(grad, data, data.shape[0], request, sparse)


def sparse_segment_weights_grad(
    grad: Any, data: Any, indices: Any, segment_ids: Any, weights: Any, *, mode: str = "sum"
) -> Any:
    """The gradient of `sparse_segment_<mode>` for `weights`; see `sparse_segment_grad`."""
    grad, data, request = _checked(grad, data, indices, segment_ids, weights, mode)
    if request.weights is None or dtype_name(request.weights) not in FLOATS:
        given = None if request.weights is None else dtype_name(request.weights)
        raise TypeError(f"weights is {given}; only floats have a gradient")
    return WEIGHTS_GRADIENT(grad, data, *request)


def _checked(
    grad: Any, data: Any, indices: Any, segment_ids: Any, weights: Any, mode: str
) -> tuple[Any, Any, SegmentCall]:
    if is_traced(unwrapped(grad)) and not isinstance(data, ForJax):
        data = ForJax(data)
    data, request = by_ids(data, indices, segment_ids, None, weights, mode)
    grad = as_kind_of(data, grad, "grad")
    for name, array in (("data", data), ("grad", grad)):
        if dtype_name(array) not in FLOATS:
            raise TypeError(
                f"{name} has dtype {dtype_name(array)}; allowed are {', '.join(FLOATS)}"
            )
    if grad.ndim != data.ndim or grad.shape[1:] != data.shape[1:]:
        allowed = ", ".join(["segments", *map(str, data.shape[1:])])
        raise ValueError(f"grad has shape {tuple(grad.shape)}; it must be ({allowed})")
    if is_tensor(data) and not on_host(data):
        from leantensor.segment import device

        device.check_values(request, len(data), len(grad))
    return grad, data, request
