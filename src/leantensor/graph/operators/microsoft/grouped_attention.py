"""GroupQueryAttention: heads that share keys, and a cache in which each sequence has a length."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from leantensor.arrays.dtypes import Array, DType
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.microsoft.dot_product import attend
from leantensor.graph.operators.microsoft.layouts import join_heads, split_heads
from leantensor.graph.operators.microsoft.rotary import rotate
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Call, summing
from leantensor.program.operator import UnsupportedOperatorError

_LAST_POSITIONS, _NEW_COUNTS = 5, 16


def _spans(tokens: int, last_positions: Array, new_counts: Array | None) -> tuple[Array, Array]:
    """Where each sequence's new tokens start and end. Any further tokens are padding."""
    ends = last_positions.reshape(-1).astype(np.int64) + 1
    starts = ends - (np.minimum(ends, tokens) if new_counts is None else new_counts)
    if (starts < 0).any() or (ends < np.maximum(starts, 1)).any() or (ends > starts + tokens).any():
        raise ValueError(f"sequences of {ends.tolist()} tokens do not fit {tokens} new ones")
    return starts, ends


def _spans_of(call: Call) -> tuple[Array, Array]:
    new_counts = call.inputs[_NEW_COUNTS] if len(call.inputs) > _NEW_COUNTS else None
    return _spans(call.inputs[0].shape[1], call.inputs[_LAST_POSITIONS], new_counts)


def _padded_rows(call: Call) -> Array | None:
    starts, ends = _spans_of(call)
    result = call.results[0]
    padded = np.arange(result.shape[1]) >= (ends - starts)[:, None]
    return np.broadcast_to(padded[..., None], result.shape) if padded.any() else None


def _any_unused_slots(call: Call, got: Sequence[Any]) -> Sequence[Any]:
    """The cache may hold anything past the end of a sequence."""
    ends, results = _spans_of(call)[1], list(call.results)
    for position, cache in enumerate(results[1:], 1):
        if cache is not None and np.shape(got[position]) == cache.shape:
            unused = np.arange(cache.shape[2])[:, None] >= ends.reshape(-1, 1, 1, 1)
            results[position] = np.where(unused, got[position].astype(cache.dtype), cache)
    return results


def _appended(past: Array | None, new: Array, starts: Array, counts: Array, least: int) -> Array:
    """A cache of at least `least` slots, with each sequence's new tokens from its start on."""
    held = 0 if past is None else past.shape[2]
    if starts.max(initial=0) > held:
        raise ValueError(f"a cache of {held} slots cannot hold {starts.max()} earlier tokens")
    cache = np.zeros((*new.shape[:2], max(held, least), new.shape[3]), new.dtype)
    for sample, (start, count) in enumerate(zip(starts, counts, strict=True)):
        if past is not None:
            cache[sample, :, :start] = past[sample, :, :start]
        cache[sample, :, start : start + count] = new[sample, :, :count]
    return cache


@microsoft(
    "GroupQueryAttention",
    summing(
        lambda call: (
            call.inputs[0].shape[-1] / call.attributes["num_heads"]
            + _spans_of(call)[1].max(initial=0)
        ),
        typical=16,
        undefined=_padded_rows,
        closest=_any_unused_slots,
    ),
)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_keys: Array | None,
    past_values: Array | None,
    last_positions: Array,
    total_length: Array,
    cosines: Array | None = None,
    sines: Array | None = None,
    position_ids: Array | None = None,
    score_bias: Array | None = None,
    sinks: Array | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: None = None,
    k_norm_weight: None = None,
    new_counts: Array | None = None,
    *,
    work: DType,
    output_count: int,
    kv_num_heads: int,
    num_heads: int,
    causal: Literal[0, 1] = 1,
    do_rotary: int = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = float(np.float32(1e-6)),  # only for the two weights that are refused
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Array, Array, Array]:
    tokens = query.shape[1]
    if output_count > 3 or (key is not None and key.shape[1] != tokens):
        raise UnsupportedOperatorError(
            "GroupQueryAttention with an output of scores, or without new keys, is not supported"
        )
    if key is None:
        packed = split_heads(widen(query, work), num_heads + 2 * kv_num_heads)
        queries, keys, values = np.split(packed, [num_heads, num_heads + kv_num_heads], axis=1)
    else:
        queries = split_heads(widen(query, work), num_heads)
        keys, values = (split_heads(widen(x, work), kv_num_heads) for x in (key, value))

    starts, ends = _spans(tokens, last_positions, new_counts)
    slots = starts[:, None] + np.arange(tokens)
    if do_rotary:
        if cosines is None or sines is None:
            raise ValueError("do_rotary is set, but the tables of cosines and sines are missing")
        # Only padding can lie past the tables' end.
        inside = np.where(slots < ends[:, None], slots, np.minimum(slots, len(cosines) - 1))
        positions = inside if position_ids is None else position_ids
        queries, keys = (
            rotate(x, positions, cosines, sines, rotary_interleaved) for x in (queries, keys)
        )
    keys = _appended(past_keys, keys, starts, ends - starts, total_length.item())
    values = _appended(past_values, values, starts, ends - starts, total_length.item())

    length = ends.max(initial=0)
    behind = np.minimum(slots, ends[:, None] - 1)[:, None, :, None] - np.arange(length)
    hidden = behind < 0 if causal else np.arange(length) >= ends.reshape(-1, 1, 1, 1)
    if local_window_size >= 0:
        hidden = hidden | (behind >= local_window_size)
    if sinks is None and smooth_softmax == 1:
        sinks = np.zeros(num_heads, work)
    result = attend(
        queries,
        keys[:, :, :length],
        values[:, :, :length],
        scale=scale,
        terms=[None if score_bias is None else widen(score_bias[..., :length], work)],
        hidden=hidden,
        softcap=softcap,
        sinks=widen(sinks, work),
    )
    return join_heads(result), keys, values
