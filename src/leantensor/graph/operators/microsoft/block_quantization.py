"""Weights of a few bits each, with a scale for each block. None is ever unpacked whole."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from leantensor.arrays.axes import normalize_axis_index
from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array, DType
from leantensor.graph.operators.axes import along
from leantensor.graph.operators.microsoft.activations import biased
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.standard.matrices import PRODUCT, multiply_by_blocks
from leantensor.kernels.cpu import packed_weights
from leantensor.kernels.cpu.packed_weights import PackedRows
from leantensor.program.dtypes import is_float, widen
from leantensor.program.error_models import ARITHMETIC, Attributes, Call, ErrorModel
from leantensor.program.manner import current, sums_plainly

INT8_ACTIVATIONS = 4  # the accuracy level that allows them
_RUINOUS = 0.05  # of a row: ten times the ordinary cost, and half that of 4-bit weights
_FEW_COLUMNS, _SIGN_DRAWS = 16, 8
_WORTH_COMPILING = 1 << 14  # bytes of weights
_FEW_ROWS = 2  # past these, unpacking once and calling BLAS is faster
_FP4_SIZES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
# The quantiles of a normal distribution, from Dettmers et al., "QLoRA" (2023), appendix E.
_NF4_NEGATIVE = (1, 0.6961928, 0.52507305, 0.39491749, 0.28444138, 0.18477343, 0.091050036)
_NF4_POSITIVE = (0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1)
_CODEBOOKS = np.array(
    [[*_FP4_SIZES, *-_FP4_SIZES], [*np.negative(_NF4_NEGATIVE), 0, *_NF4_POSITIVE]], np.float32
)


def unpacked(packed: Array, bits: int, work: DType) -> Array:
    """The levels in each byte along the last axis, lowest bits first."""
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) & (2**bits - 1)
    levels = np.take(table.astype(work), packed, axis=0)
    return levels.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


def through_int8(a: Array, block_size: int) -> Array:
    """Each block of a row, rounded to 127ths of its largest value."""
    a, depth = a.astype(FLOAT32), a.shape[-1]
    peaks = np.maximum.reduceat(np.abs(a), np.arange(0, depth, block_size), axis=-1)
    steps = np.repeat(np.where(peaks, peaks / 127, 1), block_size, axis=-1)[..., :depth]
    return np.asarray(np.rint(a / steps) * steps)


def nearer_rows(got: Array, exact: Array, rounded: Array, usual: Array | float = 0.0) -> Array:
    """The rows of `rounded` where `got` is nearer to those, unless the rounding ruins them.

    `usual` is the size that a row would have if it did not happen to cancel.
    """

    def size(x: Array) -> Array:
        return np.asarray(np.linalg.norm(x, axis=-1, keepdims=True))

    wide = widen(exact, FLOAT64)
    is_nearer = size(got - rounded) < size(got - wide)
    is_mild = size(rounded - wide) <= _RUINOUS * np.maximum(size(wide), usual)
    return np.where(is_nearer & is_mild, rounded.astype(exact.dtype), exact)


def _on_int8_blocks(call: Call, got: Sequence[Any]) -> Sequence[Any]:
    """The rows as the documented rounding of the input gives them.

    Gated activations have long tails, so this costs them more than it does ordinary ones.
    """
    (exact,), (a, *weights) = call.results, call.inputs
    if np.shape(got[0]) != exact.shape or not a.size:
        return call.results
    with np.errstate(all="ignore"):
        multiply: Callable[..., Array] = functools.partial(
            matmul_n_bits, work=FLOAT64, **call.attributes
        )
        rounded = multiply(through_int8(a, call.attributes["block_size"]), *weights)
        if exact.shape[-1] >= _FEW_COLUMNS:
            return [nearer_rows(got[0], exact, rounded)]
        # So few sums may all cancel by chance. With other signs they have their usual size.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (_SIGN_DRAWS, a.shape[-1]))
        squares = [np.square(multiply(a * each, *weights[:4])).sum(-1) for each in signs]
        usual = np.sqrt(np.mean(squares, 0))[..., None]
        return [nearer_rows(got[0], exact, rounded, usual)]


def _packed_product(attributes: Attributes) -> ErrorModel:
    model = PRODUCT.but(levels=(1,), level_bits=attributes["bits"], settings=(3,))
    if attributes["accuracy_level"] != INT8_ACTIVATIONS:
        return model
    return model.but(quantises=(0,), closest=_on_int8_blocks)


def _check_depth(a: Array, depth: int) -> None:
    if a.shape[-1] != depth:
        raise ValueError(f"K is {depth}, but the input has shape {a.shape}")


@microsoft("MatMulNBits", _packed_product)
def matmul_n_bits(
    a: Array,
    packed: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    bias: Array | None = None,
    *,
    work: DType,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Literal[2, 4, 8] = 4,
    weight_prepacked: Literal[0] = 0,
) -> Array:
    _check_depth(a, K)
    if not packed.size:  # a projection that is left out
        return biased(np.zeros((*a.shape[:-1], N), work), widen(bias, work))
    blocks = math.ceil(K / block_size)
    packed, scales = packed.reshape(N, blocks * block_size * bits // 8), scales.reshape(N, blocks)
    zeros = None if zeros is None else zeros.reshape(N, -1)
    weights = PackedRows(packed, scales, zeros, bits)
    return biased(multiply_packed(widen(a, work), weights, groups), widen(bias, work))


def multiply_packed(a: Array, weights: PackedRows, groups: Array | None = None) -> Array:
    """`a @ weights.T`. The zero points may be floats, and `groups` each column's block."""
    levels, scales, zeros, bits = weights
    depth, work = a.shape[-1], a.dtype
    block_size, blocks = levels.shape[1] * 8 // bits // scales.shape[1], scales.shape[1]
    is_plain = groups is None and _suits_kernel(weights, block_size)

    def dequantize(_: Array, lines: slice) -> Array:
        part = PackedRows(
            levels[lines], scales[lines], None if zeros is None else zeros[lines], bits
        )
        if is_plain:
            return packed_weights.unpack(part, work)[:, :depth].T
        of_column = np.arange(depth) // block_size if groups is None else groups[:depth]
        values, offsets = unpacked(part.levels, bits, work)[:, :depth], part.zeros
        if offsets is not None and not is_float(offsets.dtype):
            offsets = unpacked(offsets, bits, work)[:, :blocks]
        values -= 2 ** (bits - 1) if offsets is None else offsets.astype(work)[:, of_column]
        values *= part.scales.astype(work)[:, of_column]
        return values.T

    is_few = 0 < a.size <= _FEW_ROWS * depth and depth == blocks * block_size
    if is_plain and is_few and not (sums_plainly() or current().factors):
        return packed_weights.multiply(a.reshape(-1, depth), weights).reshape(*a.shape[:-1], -1)
    columns = np.broadcast_to(0, (depth, len(levels)))
    return multiply_by_blocks(a, columns, dequantize)


def _suits_kernel(weights: PackedRows, block_size: int) -> bool:
    levels, scales, zeros, bits = weights
    packed = [levels] if zeros is None else [levels, zeros]
    return (
        levels.size >= _WORTH_COMPILING
        and block_size % packed_weights.LANES == 0
        and levels.shape[1] * 8 == scales.shape[1] * block_size * bits
        and (zeros is None or zeros.shape[1] * 8 >= scales.shape[1] * bits)
        and len({len(x) for x in (scales, *packed)}) == 1
        and all(x.dtype == np.uint8 for x in packed)
        and is_float(scales.dtype)
        and all(x.flags.c_contiguous for x in (scales, *packed))
    )


@microsoft("MatMulBnb4", PRODUCT.but(levels=(1,), level_bits=4, float32_constants=True))
def matmul_bnb4(
    a: Array,
    packed: Array,
    scales: Array,
    *,
    work: DType,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,  # only keeps a runtime from preparing the weights ahead
    transB: Literal[1] = 1,
) -> Array:
    _check_depth(a, K)

    def dequantize(_: Array, columns: slice) -> Array:
        # Blocks and bytes run on from one column into the next, and the high bits come first.
        at = np.arange(N)[columns] * K + np.arange(K)[:, None]
        codes = (packed.reshape(-1)[at // 2] >> (4 - at % 2 * 4)) & 15
        steps = scales.reshape(-1)[at // block_size].astype(work)
        return np.asarray(_CODEBOOKS[quant_type].astype(work)[codes] * steps)

    return multiply_by_blocks(widen(a, work), np.broadcast_to(0, (K, N)), dequantize)


@microsoft(
    "GatherBlockQuantized",
    lambda attributes: ARITHMETIC.but(levels=(0,), level_bits=attributes["bits"], settings=(0,)),
    result_types=lambda inputs, _: [inputs[2].dtype],
)
def gather_block_quantized(
    table: Array,
    indices: Array,
    scales: Array,
    zeros: Array | None = None,
    *,
    work: DType,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    axis, blocked = (normalize_axis_index(x, table.ndim) for x in (gather_axis, quantize_axis))
    is_packed, length = table.dtype == np.uint8, table.shape[axis]
    flat = indices.reshape(-1).astype(np.int64)
    outside = (flat < -length) | (flat >= length)
    rows = np.where(outside, 0, flat % length)

    def gathered(x: Array, rows: Array) -> Array:
        x = x[along(axis, x.ndim, rows if x.shape[axis] > 1 else np.zeros_like(rows))]
        return unpacked(x, bits, work) if x.dtype == np.uint8 else x.astype(work)

    result = gathered(table, rows)
    size = block_size or table.shape[blocked]

    def for_each_element(parameter: Array) -> Array:
        if axis == blocked:
            return gathered(parameter, rows // size)
        spread = np.take(
            gathered(parameter, rows), np.arange(result.shape[blocked]) // size, blocked
        )
        return spread[..., : result.shape[-1]]  # the last byte may have levels to spare

    if zeros is not None:
        result -= for_each_element(zeros)
    elif is_packed:
        result -= 2 ** (bits - 1)
    result *= for_each_element(scales)
    result[along(axis, result.ndim, outside)] = 0
    return result.reshape(*result.shape[:axis], *indices.shape, *result.shape[axis + 1 :])
