"""Weights of 2, 4 or 8 bits, in blocks with a scale and a zero point: unpacked, or multiplied."""

from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.kernels.cpu.base.launch import count_tasks, kernel
from leantensor.kernels.cpu.base.memory import Pointer, load, store
from leantensor.kernels.cpu.base.registry import inline, primitive
from leantensor.kernels.cpu.base.vectors import (
    Scalar,
    Vector,
    constant,
    convert,
    convert_like,
    full_like,
    lane_numbers,
    lane_sum,
    multiply_add,
    shuffle,
)
from leantensor.kernels.cpu.tiles import task_range

LANES = 16
"""The size of a block must be a multiple of this."""

_INT32 = np.dtype(np.int32)


class PackedRows(NamedTuple):
    """Contiguous matrices with a row for each row of weights. The lowest bits come first."""

    levels: Array
    scales: Array  # one for each block
    zeros: Array | None  # packed as the levels are; by default the middle level
    bits: int


def unpack(weights: PackedRows, dtype: DType) -> Array:
    """`(level - zero) * scale` in `dtype`."""
    count, width = weights.levels.shape
    result = np.empty((count, width * 8 // weights.bits), dtype)
    _launch(weights, None, 1, result, result.nbytes)
    return result


def multiply(rows: Array, weights: PackedRows) -> Array:
    """`rows @ unpack(weights).T`, with no weight stored. Each row unpacks them anew."""
    result = np.empty((len(rows), len(weights.levels)), rows.dtype)
    _launch(weights, np.ascontiguousarray(rows), len(rows), result, result.size * rows.shape[1])
    return result


def _launch(weights: PackedRows, rows: Array | None, row_count: int, out: Array, cost: int) -> None:
    levels, scales, zeros, bits = weights
    (count, blocks), tasks = scales.shape, count_tasks(cost, len(scales))
    if zeros is None:  # one row serves all
        middle = 255 // (2**bits - 1) << bits - 1
        zeros = np.full((1, blocks), middle, np.uint8)
    sizes = count, blocks, levels.shape[1] // blocks, zeros.shape[1] * (len(zeros) > 1)
    _dequantize(tasks, tasks, levels, scales, zeros, rows, out, row_count, *sizes, bits, LANES)


@primitive
def _levels(packed: Pointer, bits: int, lanes: int) -> Vector:
    in_byte = 8 // bits
    spread = shuffle(load(packed, lanes // in_byte), [at // in_byte for at in range(lanes)])
    shifts = convert((lane_numbers(lanes) * bits) & 7, _INT32)
    return (convert(spread, _INT32) >> shifts) & ((1 << bits) - 1)


@primitive
def _zeros_like(pointer: Pointer, lanes: int) -> Vector:
    return constant(0, pointer.dtype, lanes)


@inline
def _zero_point(zeros: Pointer, block: int, bits: int) -> Scalar:
    return (zeros[block * bits >> 3] >> (block * bits & 7)) & ((1 << bits) - 1)


@kernel
def _dequantize(
    task: int, tasks: int, levels: Pointer, scales: Pointer, zeros: Pointer,
    rows: Pointer | None, out: Pointer, row_count: int, count: int, blocks: int,
    block_bytes: int, zero_bytes: int, BITS: int, LANES: int,
) -> None:  # fmt: skip
    """Stores the weights, or their product with `rows`."""
    depth, blank = blocks * block_bytes * 8 // BITS, _zeros_like(out, LANES)
    for line in task_range(task, tasks, count):
        for row in range(row_count):
            packed, at, total = levels + line * blocks * block_bytes, 0, blank
            for block in range(blocks):
                scale = full_like(blank, scales[line * blocks + block])
                zero = full_like(blank, _zero_point(zeros + line * zero_bytes, block, BITS))
                for _ in range(block_bytes // (LANES * BITS // 8)):
                    part = _levels(packed + (at * BITS >> 3), BITS, LANES)
                    weights = (convert_like(part, blank) - zero) * scale
                    if rows is None:
                        store(out + (line * depth + at), weights)
                    else:
                        total = multiply_add(weights, load(rows + (row * depth + at), LANES), total)
                    at += LANES
            if rows is not None:
                out[row * count + line] = lane_sum(total)
