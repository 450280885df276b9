"""Summarise any two arrays of one shape: dense, sparse or quantized, from any library."""

import math
import sys
from typing import Any

import numpy as np

from leantensor.arrays.blocks import Block, blocks
from leantensor.arrays.dtypes import DType, kind_of, named_dtype, native
from leantensor.arrays.tensors import check_not_freed
from leantensor.arrays.views import as_numpy, as_tensor_like, dtype_name, is_tensor
from leantensor.comparison.chunked import check_chunks, is_dask, summarise_chunked
from leantensor.comparison.dense import summarise_dense
from leantensor.comparison.entries import Nonzeros, align, entries_of, is_sparse
from leantensor.comparison.forms import SUMMARISE
from leantensor.comparison.summary import Peak, Summary, merge
from leantensor.dispatch.devices import on_host, route_of
from leantensor.kernels.summary import Rule
from leantensor.sparse.interop import is_torch_sparse

_BLOCK_ELEMENTS = 2**17


def as_operand(value: Any, name: str) -> Any:
    """A tensor, Dask array or sparse array as it is, and anything else as an ndarray of numbers."""
    if is_tensor(value):
        check_not_freed(value, name)
    if is_tensor(value) or is_sparse(value):
        return value
    if is_dask(value):
        check_chunks(value, name)
    array = value if is_dask(value) else as_numpy(value, name)
    if kind_of(array.dtype) == "other":
        raise TypeError(
            f"{name} has dtype {array.dtype}; allowed are float, complex, integer and bool"
        )
    return array


def value_name(operand: Any) -> str:
    """The name of the dtype in which its values are compared."""
    if is_tensor(operand) and operand.is_quantized:
        return "float32"
    return dtype_name(operand)


def value_dtype(operand: Any) -> DType:
    is_numpy = isinstance(operand.dtype, np.dtype)
    return native(operand.dtype) if is_numpy else named_dtype(value_name(operand))


def summarise(actual: Any, expected: Any, rule: Rule, *, mismatches_only: bool) -> Summary:
    """Compare by value. Nothing the size of a dense operand is allocated."""
    sides = (actual, expected)
    if _is_plain(actual) and _is_plain(expected):
        route = route_of(actual)
        if route == route_of(expected) and (route == "cpu" or actual.device == expected.device):
            return SUMMARISE.on(route)(actual, expected, rule, mismatches_only)
    if any(map(is_dask, sides)):
        return summarise_chunked(actual, expected, rule, mismatches_only)
    leader = next(filter(_on_device, sides), None)
    if leader is not None and any(_on_device(x) and is_sparse(x) for x in sides):
        if all(map(is_torch_sparse, sides)) and actual.dense_dim() == expected.dense_dim():
            return _summarise_sparse_on_device(actual, expected, rule, mismatches_only)
        raise ValueError(
            f"a sparse tensor on {leader.device} can be compared by value only with another that "
            "has as many sparse axes; pass its .to_dense() or its .cpu()"
        )
    first, second = (entries_of(x) if is_sparse(x) else x for x in sides)
    if isinstance(first, Nonzeros) and isinstance(second, Nonzeros):
        return _summarise_entries(first, second, rule, mismatches_only)
    total = Summary()
    for block in blocks(actual.shape, _BLOCK_ELEMENTS):
        # Blocks go to the device, and never the other way.
        a, b = (_moved_to(leader, _read_block(side, block)) for side in (first, second))
        piece = summarise(a, b, rule, mismatches_only=mismatches_only)
        total = merge([total, piece.shifted([axis.start for axis in block])])
    return total


def _on_device(operand: Any) -> bool:
    return is_tensor(operand) and not on_host(operand)


def _is_plain(operand: Any) -> bool:
    if not is_tensor(operand):
        return isinstance(operand, np.ndarray)
    return operand.layout is sys.modules["torch"].strided and not (
        operand.is_quantized or operand.is_conj() or operand.is_neg()
    )


def _summarise_sparse_on_device(a: Any, b: Any, rule: Rule, mismatches_only: bool) -> Summary:
    torch = sys.modules["torch"]
    a, b = a.detach().to_sparse_coo(), b.detach().to_sparse_coo()

    def with_zeros_at(ours: Any, theirs: Any) -> Any:
        places = torch.cat([ours._indices(), theirs._indices().to(ours.device)], 1)
        values = torch.cat([ours._values(), ours._values().new_zeros(theirs._values().shape)])
        return torch.sparse_coo_tensor(
            places, values, ours.shape, check_invariants=False
        ).coalesce()

    x, y = with_zeros_at(a, b), with_zeros_at(b, a)
    stored = summarise(x.values(), y.values(), rule, mismatches_only=mismatches_only)
    return _placed(stored, x.indices().T, tuple(a.shape), mismatches_only)


def _moved_to(leader: Any, block: Any) -> Any:
    if leader is None:
        return block
    return (
        block.to(leader.device) if is_tensor(block) else as_tensor_like(leader, block, "an array")
    )


def _read_block(operand: Any, block: Block) -> Any:
    if isinstance(operand, Nonzeros):
        return operand.dense_block(block)
    if not is_tensor(operand):
        return np.asarray(operand[block])
    if operand.is_quantized:
        return _dequantize(operand, block)
    return operand.detach()[block].resolve_conj().resolve_neg()


def _dequantize(tensor: Any, block: Block) -> Any:
    torch = sys.modules["torch"]
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):  # packed, so torch cannot slice them
        return tensor.dequantize()[block]
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor[block].dequantize()
    # torch cannot slice a tensor that is quantized by channel either, but its bytes can be read.
    stored = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}
    codes = torch.empty(0, dtype=stored[tensor.dtype], device=tensor.device)
    codes.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    axis = tensor.q_per_channel_axis()
    scales, zeros = (
        x[block[axis]].reshape(-1, *[1] * (tensor.ndim - axis - 1))
        for x in (tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points())
    )
    return ((codes[block] - zeros) * scales).float()


def _summarise_entries(a: Nonzeros, b: Nonzeros, rule: Rule, mismatches_only: bool) -> Summary:
    places, x, y = align(a, b)
    stored = summarise_dense(x, y, rule, mismatches_only=mismatches_only)
    return _placed(stored, places, a.shape, mismatches_only)


def _placed(stored: Summary, places: Any, shape: tuple[int, ...], mismatches_only: bool) -> Summary:
    """The whole's summary, from that of the values at `places`."""
    placed = stored.reindexed(lambda at: (*places[at[0]].tolist(), *at[1:]))
    unstored = math.prod(shape) - stored.size  # zeros on both sides
    origin = (0,) * len(shape)
    peak = Peak(0.0, origin) if unstored and not (mismatches_only or placed.max_abs) else None
    return merge([placed, Summary(size=unstored, max_abs=peak, max_rel=peak)])
