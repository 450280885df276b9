"""The few array functions that the operations need, for ndarrays and for tensors on a device."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from leantensor.arrays import layout
from leantensor.arrays.dtypes import DType, named_dtype, native
from leantensor.arrays.views import address_of, dtype_name
from leantensor.dispatch.devices import kernels_for
from leantensor.kernels.cpu import histogram, masked
from leantensor.kernels.masked_formulas import Formula


def is_numpy(array: Any) -> bool:
    return isinstance(array, np.ndarray | np.generic)


def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def dtype_of(array: Any) -> DType:
    return native(array.dtype) if is_numpy(array) else named_dtype(dtype_name(array))


def byte_strides(array: Any) -> tuple[int, ...]:
    return tuple(array.strides if is_numpy(array) else (x * array.itemsize for x in array.stride()))


def empty(
    like: Any, shape: Sequence[int], dtype: DType | None = None, order: Sequence[int] | None = None
) -> Any:
    dtype, order = dtype or dtype_of(like), range(len(shape)) if order is None else order
    if is_numpy(like):
        return layout.empty_in_order(shape, order, dtype)
    return sys.modules["torch"].empty_permuted(
        shape, list(order), dtype=_torch_dtype(dtype), device=like.device
    )


def empty_like(array: Any) -> Any:
    return empty(array, array.shape, order=layout.memory_order(array.shape, byte_strides(array)))


def cast(array: Any, dtype: DType) -> Any:
    return array.astype(dtype) if is_numpy(array) else array.to(_torch_dtype(dtype))


def where(condition: Any, kept: Any, otherwise: Any) -> Any:
    return (np if is_numpy(condition) else sys.modules["torch"]).where(condition, kept, otherwise)


def log(array: Any) -> Any:
    return np.log(array) if is_numpy(array) else array.log()


def summed(array: Any, axis: int) -> Any:
    return array.sum(axis, keepdims=True)


def divide(numerator: Any, denominator: Any) -> Any:
    """0 where there is nothing to divide by."""
    return where(denominator != 0, numerator / denominator, 0)


def overlap_partly(a: Any, b: Any) -> bool:
    """Whether they share memory other than element for element."""
    first, second = (
        (address_of(x) if is_numpy(x) else x.data_ptr(), byte_strides(x), x.shape, x.itemsize)
        for x in (a, b)
    )
    if first == second:
        return False
    return np.shares_memory(*(_stand_in(*each) for each in (first, second)))


def _stand_in(address: int, strides: tuple[int, ...], shape: Sequence[int], itemsize: int) -> Any:
    """An ndarray with this layout, for NumPy to reason about. It is never read."""
    interface = {
        "data": (address or 1, True),
        "shape": tuple(shape),
        "strides": strides,
        "typestr": f"|V{itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def sweep(
    formula: Formula,
    shape: tuple[int, ...],
    axes: tuple[int, ...],
    mask: Any,
    *inputs: Any,
    work: DType,
    **options: Any,
) -> list[Any]:
    if is_numpy(mask):
        return masked.sweep(formula, shape, axes, mask, *inputs, work=work, **options)
    kernels = kernels_for(mask, "masked")
    return list(
        kernels.sweep(formula, shape, axes, mask, *inputs, work=_torch_dtype(work), **options)
    )


def counts_by_side(
    truth: Any, scores: Any, mask: Any, weights: Any, thresholds: Any
) -> tuple[Any, Any]:
    """For each class and threshold, the weight at or below the threshold, and that above it."""
    if is_numpy(scores):
        distinct, places = np.unique(thresholds, return_inverse=True)
        histograms = histogram.class_histograms(truth, scores, mask, weights, distinct)
        above = histograms[:, ::-1].cumsum(1)[:, ::-1]
    else:
        distinct, places = thresholds.unique(return_inverse=True)
        histograms = kernels_for(scores, "masked").class_histograms(
            truth, scores, mask, weights, distinct
        )
        above = histograms.flip(1).cumsum(1).flip(1)
    # Summed from each end: taking one from the total would cancel.
    return histograms.cumsum(1)[:, places], above[:, places + 1]
