"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.microsoft.layouts import join_heads, split_heads
from leantensor.program.dtypes import widen
from leantensor.program.error_models import ARITHMETIC
from leantensor.program.operator import UnsupportedOperatorError


def rotate(x: Array, positions: Array, cosines: Array, sines: Array, interleaved: int) -> Array:
    """Turn as many pairs in each head as the tables have columns.

    `x` is (batch, head, token, size). `positions` is (batch or 1, token), or has one more axis
    with a position for each pair.
    """
    if (positions < 0).any():
        raise IndexError(f"position {positions.min()} is negative")
    pairs = cosines.shape[-1]
    rows = positions if positions.ndim < 3 else (positions, np.arange(pairs))
    cos, sin = (widen(table[rows], x.dtype)[:, None] for table in (cosines, sines))
    if interleaved:
        real, imaginary = np.s_[..., 0 : 2 * pairs : 2], np.s_[..., 1 : 2 * pairs : 2]
    else:
        real, imaginary = np.s_[..., 0:pairs:1], np.s_[..., pairs : 2 * pairs : 1]
    result = x.copy()
    result[real] = x[real] * cos - x[imaginary] * sin
    result[imaginary] = x[imaginary] * cos + x[real] * sin
    return result


@microsoft("RotaryEmbedding", ARITHMETIC.but(pointwise=False))
def rotary_embedding(
    x: Array,
    positions: Array,
    cosines: Array,
    sines: Array,
    *,
    work: DType,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    if scale != 1:
        raise UnsupportedOperatorError(f"RotaryEmbedding with scale={scale} is not supported")
    heads = widen(x, work)
    if x.ndim == 3:
        count = num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cosines.shape[1])
        heads = split_heads(heads, count)
    if positions.ndim < 2:  # only the first is given
        positions = positions.item() + np.arange(heads.shape[2])[None]
    pairs = (rotary_embedding_dim or heads.shape[-1]) // 2
    if cosines.shape[1] != pairs:
        # Runtimes disagree on where each row of a wider table starts.
        raise UnsupportedOperatorError(
            f"RotaryEmbedding of {pairs} pairs from a table of {cosines.shape[1]} is not supported"
        )
    result = rotate(heads, positions, cosines, sines, interleaved)
    return join_heads(result) if x.ndim == 3 else result


@microsoft("MRotaryEmbedding", ARITHMETIC.but(pointwise=False))
def multimodal_rotary_embedding(
    x: Array,
    positions: Array,
    cosines: Array,
    sines: Array,
    *,
    work: DType,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """Each pair turns by one of a token's three positions: in time, height or width."""
    sources = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:  # they take turns, for as long as each section lasts
        rounds, turns = np.divmod(np.arange(len(sources)), 3)
        sources = np.where(rounds < np.take(mrope_section, turns), turns, 0)
    return rotary_embedding(
        x,
        np.moveaxis(positions[sources], 0, -1),
        cosines,
        sines,
        work=work,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
        scale=scale,
    )
