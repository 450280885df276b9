"""The commonest call, with as little Python as possible.

A reduction leaves the caches cold for the next one, and the general path then costs 0.2 ms: a
quarter of a typical batch's time. This path only accepts or declines; errors come from that one.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from leantensor.arrays.checks import FLOATS
from leantensor.arrays.dtypes import INT32, INT64, Array, DType, named_dtype
from leantensor.arrays.tensors import owns_its_elements
from leantensor.arrays.views import address_of
from leantensor.dispatch.devices import on_host
from leantensor.dispatch.tracing import torch_is_watching
from leantensor.kernels.cpu.segment import prepare_reduction
from leantensor.kernels.segment_modes import NO_PADDING
from leantensor.segment.checks import MODES
from leantensor.segment.request import MOST_SEGMENTS


def reduce_at_once(
    table: Any,
    indices: Any,
    bounds: Any,
    mode: str,
    by_ids: bool,
    segments: int | None,
    last_offset_included: bool = False,
) -> Any:
    """The result for valid, contiguous CPU arrays that need no gradient; otherwise None."""
    kind = type(indices)
    if not isinstance(table, kind) or not (type(bounds) is kind or (bounds is None and not by_ids)):
        return None
    listed = indices if bounds is None else bounds
    if kind is type(table) is np.ndarray:
        if not (
            table.flags.c_contiguous and indices.flags.c_contiguous and listed.flags.c_contiguous
        ):
            return None
        address: Callable[[Any], int] = address_of
    else:
        torch = sys.modules.get("torch")
        if (
            torch is None
            or torch_is_watching(torch)
            or not _are_plain(torch, table, indices, listed)
        ):
            return None
        address = torch.Tensor.data_ptr
    table_shape, index_shape = table.shape, indices.shape
    if len(table_shape) != 2 or len(index_shape) != (2 if bounds is None else 1):
        return None
    rows, width = table_shape
    if bounds is None:
        count = index_shape[0] * index_shape[1]
        bounds = _even_offsets(*index_shape)
        bounds_at, last_offset_included = address_of(bounds), False
    else:
        count, bounds_at = index_shape[0], address(bounds)
    prepared = _prepare(table.dtype, indices.dtype, bounds.dtype, width, mode, by_ids)
    if prepared is None or bounds.ndim != 1 or not (count and (bound_count := bounds.shape[0])):
        return None
    launch, row_bytes, bound_type = prepared
    first = bound_type.from_address(bounds_at).value
    if by_ids:
        last = bound_type.from_address(
            bounds_at + (bound_count - 1) * ctypes.sizeof(bound_type)
        ).value
        segments = last + 1 if segments is None else segments
        if type(segments) is not int or bound_count != count or not 0 <= first <= last < segments:
            return None
    else:
        segments = 0 if first else bound_count - bool(last_offset_included)
    if not 0 < segments <= MOST_SEGMENTS:
        return None
    out = (
        np.empty((segments, width), table.dtype)
        if kind is np.ndarray
        else table.new_empty((segments, width))
    )
    succeeded = launch(
        address(out), address(table), address(indices), bounds_at, 0,
        segments, rows, count, bound_count, row_bytes, row_bytes, row_bytes // width, NO_PADDING,
    )  # fmt: skip
    return out if succeeded else None


def _are_plain(torch: Any, table: Any, indices: Any, bounds: Any) -> bool:
    return bool(
        type(indices) is torch.Tensor
        and type(table) in (torch.Tensor, torch.nn.Parameter)
        and not (table.requires_grad and torch.is_grad_enabled())
        and not (table.is_nested or indices.is_nested or bounds.is_nested)
        and on_host(table)
        and indices.is_cpu
        and bounds.is_cpu
        and table.layout is indices.layout is bounds.layout is torch.strided
        and table.is_contiguous()
        and indices.is_contiguous()
        and bounds.is_contiguous()
        and not (table.is_neg() or indices.is_neg() or bounds.is_neg())
        and owns_its_elements(table)
        and owns_its_elements(indices)
        and owns_its_elements(bounds)
    )


@lru_cache(maxsize=8)
def _even_offsets(bags: int, length: int) -> Array:
    return np.asarray(np.arange(bags, dtype=INT64) * length)


@lru_cache(maxsize=256)
def _prepare(
    table: Any, indices: Any, bounds: Any, width: int, mode: str, by_ids: bool
) -> tuple[Callable[..., bool], int, Any] | None:
    names = [str(dtype).removeprefix("torch.") for dtype in (table, indices, bounds)]
    if not (width and mode in MODES and names[0] in FLOATS and {*names[1:]} <= {"int32", "int64"}):
        return None
    values: DType = named_dtype(names[0])
    ids, starts = np.dtype(names[1]), np.dtype(names[2])
    launch = prepare_reduction(
        values, values, ids, starts, None, width, False, MODES[mode], False, by_ids
    )
    return launch, width * values.itemsize, ctypes.c_int32 if starts == INT32 else ctypes.c_int64
