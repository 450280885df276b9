"""Summarise any two arrays of one shape: dense, sparse or quantized, from any library."""

import sys
from typing import Any

import numpy as np

from leantensor.arrays.blocks import Block, blocks
from leantensor.arrays.dtypes import FLOAT32, Array, DType, kind_of, named_dtype, native
from leantensor.arrays.views import as_numpy, dtype_name, is_tensor
from leantensor.comparison.dense import summarise_dense
from leantensor.comparison.entries import Entries, align, entries_of, is_sparse
from leantensor.comparison.summary import Peak, Summary, merge
from leantensor.kernels.summary import Rule

_BLOCK_ELEMENTS = 2**17


def as_operand(value: Any, name: str) -> Any:
    """A tensor or sparse array as it is, and anything else as an ndarray of numbers."""
    if is_tensor(value) or is_sparse(value):
        return value
    array = as_numpy(value, name)
    if kind_of(array.dtype) == "other":
        raise TypeError(
            f"{name} has dtype {array.dtype}; allowed are float, complex, integer and bool"
        )
    return array


def value_dtype(operand: Any) -> DType:
    """The dtype in which its values are compared."""
    if isinstance(operand.dtype, np.dtype):
        return native(operand.dtype)
    return FLOAT32 if operand.is_quantized else named_dtype(dtype_name(operand))


def summarise(actual: Any, expected: Any, rule: Rule, *, mismatches_only: bool) -> Summary:
    """Compare by value. Nothing the size of a dense operand is allocated."""
    if _is_viewable(actual) and _is_viewable(expected):
        a, b = as_numpy(actual, "actual"), as_numpy(expected, "expected")
        return summarise_dense(a, b, rule, mismatches_only=mismatches_only)
    sides = [entries_of(x) if is_sparse(x) else x for x in (actual, expected)]
    if isinstance(sides[0], Entries) and isinstance(sides[1], Entries):
        return _summarise_entries(sides[0], sides[1], rule, mismatches_only)
    total = Summary()
    for block in blocks(actual.shape, _BLOCK_ELEMENTS):
        a, b = (_read_block(side, block) for side in sides)
        piece = summarise_dense(a, b, rule, mismatches_only=mismatches_only)
        total = merge([total, piece.shifted([axis.start for axis in block])])
    return total


def _is_viewable(operand: Any) -> bool:
    if not is_tensor(operand):
        return isinstance(operand, np.ndarray)
    return bool(
        operand.is_cpu
        and operand.layout is sys.modules["torch"].strided
        and not (operand.is_quantized or operand.is_conj() or operand.is_neg())
    )


def _read_block(operand: Any, block: Block) -> Array:
    if isinstance(operand, Entries):
        return operand.dense_block(block)
    if not is_tensor(operand):
        return np.asarray(operand[block])
    if operand.is_quantized:
        return _dequantize(operand, block)
    return as_numpy(operand.detach()[block].cpu(), "a tensor")


def _dequantize(tensor: Any, block: Block) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):  # packed, so torch cannot slice them
        return as_numpy(tensor.dequantize()[block].cpu(), "a tensor")
    if tensor.qscheme() == torch.per_tensor_affine:
        return as_numpy(tensor[block].dequantize().cpu(), "a tensor")
    # torch cannot slice a tensor that is quantized by channel either, but its bytes can be read.
    stored = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
    codes = torch.empty(0, dtype=stored[tensor.dtype], device=tensor.device)
    codes.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    axis = tensor.q_per_channel_axis()
    scales, zeros = (
        x[block[axis]].reshape(-1, *[1] * (tensor.ndim - axis - 1))
        for x in (tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points())
    )
    return as_numpy(((codes[block] - zeros) * scales).float().cpu(), "a tensor")


def _summarise_entries(a: Entries, b: Entries, rule: Rule, mismatches_only: bool) -> Summary:
    places, x, y = align(a, b)
    stored = summarise_dense(x, y, rule, mismatches_only=mismatches_only)
    placed = stored.reindexed(lambda at: (*places[at[0]].tolist(), *at[1:]))
    unstored = a.size - x.size  # zeros on both sides
    origin = (0,) * len(a.shape)
    peak = Peak(0.0, origin) if unstored and not (mismatches_only or placed.max_abs) else None
    return merge([placed, Summary(size=unstored, max_abs=peak, max_rel=peak)])
