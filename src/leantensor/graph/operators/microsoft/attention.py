"""Attention with a padding mask and a growing cache, with or without its projection."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.graph.operators.microsoft.activations import biased
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.microsoft.dot_product import attend
from leantensor.graph.operators.microsoft.integer_products import matmul_integer_to_float
from leantensor.graph.operators.microsoft.layouts import join_heads, split_heads
from leantensor.graph.operators.standard.matrices import matmul
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Call, ErrorModel, summing
from leantensor.program.operator import UnsupportedOperatorError

_MASK_FILTER = -10_000.0


class _Attention(NamedTuple):
    scale: float
    unidirectional: int
    mask_filter_value: float


def _padding(mask: Array, batch: int, length: int) -> Array:
    """Which keys each query is to ignore: (batch, query or 1, key)."""
    keys = np.arange(length)
    if mask.shape == (batch,):
        return np.asarray(keys >= mask.reshape(batch, 1, 1))
    if mask.shape == (2 * batch,):
        ends, starts = mask.reshape(2, batch, 1, 1)
        return np.asarray((keys >= ends) | (keys < starts))
    if mask.ndim in (2, 3):
        return (mask if mask.ndim == 3 else mask[:, None]) <= 0
    raise UnsupportedOperatorError(f"an attention mask of shape {mask.shape} is not supported")


def _future(count: int, length: int) -> Array:
    """For each of the last `count` of `length` tokens, the tokens after it."""
    return ~np.tri(count, length, length - count, np.bool_)


def _masked_attention(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array | None,
    bias: Array | None,
    settings: _Attention,
) -> Array:
    batch, _, count, _ = queries.shape
    length, terms = keys.shape[2], [bias]
    if mask is not None:
        filtered = np.asarray(settings.mask_filter_value, queries.dtype)
        terms.append(np.where(_padding(mask, batch, length), filtered, 0)[:, None])
    hidden = _future(count, length) if settings.unidirectional else None
    return join_heads(
        attend(queries, keys, values, scale=settings.scale, terms=terms, hidden=hidden)
    )


def _attending(mask_at: int, key_count: Callable[[Call], int], **changes: Any) -> ErrorModel:
    def rows_without_keys(call: Call) -> Array | None:
        """Kernels give such a query zeros, or the mean of the values, or ignore the mask."""
        mask, result = _input(call, mask_at), call.results[0]
        if mask is None:
            return None
        ignored = _padding(mask, len(result), key_count(call))
        if call.attributes["unidirectional"]:
            ignored = ignored | _future(result.shape[1], key_count(call))
        blind = ignored.all(-1, keepdims=True)
        return np.broadcast_to(blind, result.shape) if blind.any() else None

    # Its sums run one after another: over the input's width, then over the keys.
    model = summing(lambda call: call.inputs[0].shape[-1] + key_count(call), typical=16)
    return model.but(undefined=rows_without_keys, **changes)


def _input(call: Call, position: int) -> Any:
    return call.inputs[position] if position < len(call.inputs) else None


def _cached_length(call: Call, position: int) -> int:
    past = _input(call, position)
    return 0 if past is None else int(past.shape[-2])


def _self_attending(mask_at: int, past_at: int, **changes: Any) -> ErrorModel:
    return _attending(
        mask_at, lambda call: call.inputs[0].shape[1] + _cached_length(call, past_at), **changes
    )


def _after(past: Array | None, new: Array) -> Array:
    return new if past is None else np.concatenate([past, new], axis=-2)


def _self_attention(
    projected: Sequence[Array],
    heads: int,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    settings: _Attention,
    output_count: int,
) -> tuple[Array, ...]:
    queries, keys, values = (split_heads(x, heads) for x in projected)
    if past is not None:
        keys, values = _after(past[0], keys), _after(past[1], values)
    result = _masked_attention(queries, keys, values, mask, bias, settings)
    return (result, np.stack([keys, values])) if output_count > 1 else (result,)


@microsoft("Attention", _self_attending(mask_at=3, past_at=4))
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    score_bias: Array | None = None,
    past_sequence_length: None = None,
    *,
    work: DType,
    output_count: int,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = _MASK_FILTER,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,  # only for the rotation, which is refused
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    projected = biased(matmul(x, weights, work=work), widen(bias, work))
    if qkv_hidden_sizes and sum(qkv_hidden_sizes) != weights.shape[1]:
        raise ValueError(
            f"qkv_hidden_sizes is {list(qkv_hidden_sizes)}, "
            f"but the weights have {weights.shape[1]} columns"
        )
    parts = np.split(projected, np.cumsum(qkv_hidden_sizes[:2]) if qkv_hidden_sizes else 3, -1)
    settings = _Attention(scale, unidirectional, mask_filter_value)
    past, score_bias = widen(past, work), widen(score_bias, work)
    return _self_attention(parts, num_heads, mask, past, score_bias, settings, output_count)


@microsoft(
    "QAttention",
    _self_attending(mask_at=5, past_at=8, levels=(0, 1)),
    result_types=lambda inputs, _: [inputs[2].dtype] * 2,
)
def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    *,
    output_count: int,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = _MASK_FILTER,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    settings = _Attention(scale, unidirectional, mask_filter_value)
    parts = np.split(projected, 3, -1)
    return _self_attention(parts, num_heads, mask, past, None, settings, output_count)


def _key_count(call: Call) -> int:
    keys = call.inputs[0] if _input(call, 1) is None else call.inputs[1]
    return int(keys.shape[2 if keys.ndim == 4 else 1]) + _cached_length(call, 6)


def _unpacked(packed: Array) -> list[Array]:
    """From (batch, token, head, part, size) to each part as (batch, token, width)."""
    batch, tokens, heads, _, size = packed.shape
    return [part.reshape(batch, tokens, heads * size) for part in np.moveaxis(packed, 3, 0)]


@microsoft("MultiHeadAttention", _attending(4, _key_count))
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    score_bias: Array | None = None,
    past_keys: Array | None = None,
    past_values: Array | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    *,
    output_count: int,
    num_heads: int,
    mask_filter_value: float = _MASK_FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, Array, Array]:
    if output_count > 3:
        raise UnsupportedOperatorError("MultiHeadAttention with the output 'qk' is not supported")
    if key is None:
        query, key, value = _unpacked(query)
    elif value is None:
        key, value = _unpacked(key)
    width = query.shape[-1]
    biases = [None] * 3 if bias is None else np.split(bias, [width, 2 * width])
    # Keys and values that are already split into heads come from a cache, and have their bias.
    queries, keys, values = (
        x if x.ndim == 4 else split_heads(biased(x, part), num_heads)
        for x, part in zip((query, key, value), biases, strict=True)
    )
    if unidirectional and keys.shape[2] != queries.shape[2]:
        raise UnsupportedOperatorError(
            "unidirectional MultiHeadAttention across two sequences is not supported"
        )
    keys, values = _after(past_keys, keys), _after(past_values, values)
    settings = _Attention(scale, unidirectional, mask_filter_value)
    return _masked_attention(queries, keys, values, mask, score_bias, settings), keys, values
