"""Scaled dot-product attention, as all the attention operators share it."""

import math
from collections.abc import Sequence

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.program.manner import product, total

BLOCK_ELEMENTS = 1 << 20
"""The size aimed at for a block of scores; one query's are the least."""


def attend(
    queries: Array,
    keys: Array,
    values: Array,
    *,
    scale: float,
    terms: Sequence[Array | None] = (),
    hidden: Array | None = None,
    softcap: float = 0.0,
    sinks: Array | None = None,
) -> Array:
    """The tensors are (batch, head, token, size). Neighbouring heads may share keys and values.

    Args:
        scale: The factor of the scores, or 0 for the inverse root of the head size.
        terms: What is added to the scores, which are (batch, head, query, key).
        hidden: The scores that count for nothing.
        softcap: If positive, scores are squashed to within this before the terms are added.
        sinks: For each head, one more score, whose value is zero.
    """
    batch, heads, count, size = queries.shape
    groups, length = keys.shape[1:3]
    if heads % groups or keys.shape[:3] != values.shape[:3] or len(keys) != batch:
        shapes = ", ".join(str(x.shape) for x in (queries, keys, values))
        raise ValueError(f"queries, keys and values of shapes {shapes} do not fit")
    shape = (batch, heads, count, length)
    added = [np.broadcast_to(term, shape) for term in terms if term is not None]
    sink = np.asarray(-np.inf, queries.dtype) if sinks is None else sinks.reshape(heads, 1, 1)
    result = np.empty((batch, heads, count, values.shape[-1]), queries.dtype)
    step = max(BLOCK_ELEMENTS // max(heads * length, 1), 1)
    for sample in range(batch):
        for start in range(0, count, step):
            block = np.s_[sample, :, start : start + step]
            scores = _by_group(queries[block], keys[sample].swapaxes(-1, -2))
            scores *= scale or 1 / math.sqrt(size)
            if softcap > 0:
                scores = softcap * np.tanh(scores / softcap)
            for term in added:
                scores += term[block]
            if hidden is not None:
                np.copyto(scores, -np.inf, where=np.broadcast_to(hidden, shape)[block])
            result[block] = _by_group(_softmax(scores, sink), values[sample])
    return result


def _by_group(rows: Array, matrices: Array) -> Array:
    """Multiply the rows of each head by the matrix of its group."""
    heads, count, depth = rows.shape
    stacked = rows.reshape(len(matrices), heads // len(matrices) * count, depth)
    return product(stacked, matrices).reshape(heads, count, matrices.shape[-1])


def _softmax(scores: Array, sink: Array) -> Array:
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    scores -= peak
    np.exp(scores, out=scores)
    scores /= total(scores, [-1], stashed=True) + np.exp(sink - peak)
    return scores
