"""GroupQueryAttention: heads that share keys, and a cache in which each sequence has a length."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array, DType
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.microsoft.dot_product import attend
from leantensor.graph.operators.microsoft.key_cache import (
    STORED_AS,
    CacheFormat,
    NewTokens,
    appended,
    held,
    moved,
)
from leantensor.graph.operators.microsoft.layouts import join_heads, split_heads
from leantensor.graph.operators.microsoft.normalization import simplified_layer_normalization
from leantensor.graph.operators.microsoft.rotary import rotate
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Attributes, Call, ErrorModel, summing
from leantensor.program.operator import UnsupportedOperatorError, round_results

_LAST_POSITIONS, _SCALES, _NEW_COUNTS = 5, (12, 13), 16
_Scaling = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]


def _spans(tokens: int, last_positions: Array, new_counts: Array | None) -> NewTokens:
    ends = last_positions.reshape(-1).astype(np.int64) + 1
    starts = ends - (np.minimum(ends, tokens) if new_counts is None else new_counts)
    if (starts < 0).any() or (ends < np.maximum(starts, 1)).any() or (ends > starts + tokens).any():
        raise ValueError(f"sequences of {ends.tolist()} tokens do not fit {tokens} new ones")
    return NewTokens(starts, ends)


def _spans_of(call: Call) -> NewTokens:
    new_counts = call.inputs[_NEW_COUNTS] if len(call.inputs) > _NEW_COUNTS else None
    return _spans(call.inputs[0].shape[1], call.inputs[_LAST_POSITIONS], new_counts)


def _padded_rows(call: Call) -> Array | None:
    starts, ends = _spans_of(call)
    result = call.results[0]
    padded = np.arange(result.shape[1]) >= (ends - starts)[:, None]
    return np.broadcast_to(padded[..., None], result.shape) if padded.any() else None


def _free_slots(call: Call) -> list[Array | None]:
    """A cache may hold anything past the end of a sequence."""
    filled, attributes = _spans_of(call).ends, call.attributes
    if attributes["sliding_window_cache"]:
        filled = held(filled, call.inputs[3].shape[2], attributes["local_window_size"])
    return [
        None if cache is None else np.arange(cache.shape[2])[:, None] >= filled.reshape(-1, 1, 1, 1)
        for cache in call.results[1:]
    ]


def _nearest_caches(call: Call, got: Sequence[Any]) -> Sequence[Any]:
    """A quantised cache may also settle a tie either way, and is then read as it was written."""
    results, attributes = list(call.results), call.attributes
    forms = [[(np.shape(x), getattr(x, "dtype", None)) for x in xs[1:]] for xs in (got, results)]
    if attributes["kv_cache_bit_width"] and len(got) == 3 and forms[0] == forms[1]:
        with np.errstate(all="ignore"):
            tipped = group_query_attention(*call.inputs, work=FLOAT64, imitating=got, **attributes)
            results = round_results(tipped, [x.dtype for x in results])
    for at, free in enumerate(_free_slots(call), 1):
        if free is not None and np.shape(got[at]) == results[at].shape:
            results[at] = np.where(free, got[at].astype(results[at].dtype), results[at])
    return results


def _terms(call: Call) -> float:
    keys, window = _spans_of(call).ends.max(initial=0), call.attributes["local_window_size"]
    keys = min(keys, window) if window > 0 else keys
    return float(call.inputs[0].shape[-1] / call.attributes["num_heads"] + keys)


def _error_model(attributes: Attributes) -> ErrorModel:
    model = summing(
        _terms, typical=16, undefined=_padded_rows, unused=_free_slots, closest=_nearest_caches
    )
    if attributes["kv_cache_bit_width"]:
        return model.but(settings=_SCALES, chooses=True, keeps_levels=True)
    return model


def _result_types(inputs: Sequence[Any], attributes: Attributes) -> list[DType]:
    stored = STORED_AS.get(attributes["kv_cache_bit_width"], inputs[0].dtype)
    return [inputs[0].dtype, stored, stored, inputs[0].dtype]


def _positions(
    spans: NewTokens, tokens: int, given: Array | None, is_prompt: bool, most: int
) -> Array:
    slots = spans.starts[:, None] + np.arange(tokens)
    is_real = slots < spans.ends[:, None]
    if given is None:  # Only padding can lie past the tables' end.
        return np.where(is_real, slots, np.minimum(slots, most))
    if is_prompt and given.size and (is_real & (given != given.flat[0] + slots)).any():
        raise UnsupportedOperatorError(
            "on a first prompt, a kernel may read only the first of the position_ids"
        )
    return given


@microsoft("GroupQueryAttention", _error_model, result_types=_result_types)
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
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    new_counts: Array | None = None,
    *,
    work: DType,
    output_count: int,
    imitating: Sequence[Array] | None = None,
    kv_num_heads: int,
    num_heads: int,
    causal: Literal[0, 1] = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: _Scaling = "NONE",
    kv_cache_bit_width: Literal[0, 4, 8] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = float(np.float32(1e-6)),
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0, 1] = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: _Scaling = "NONE",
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

    queries = _normalised(queries, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    keys = _normalised(keys, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)

    spans, least = _spans(tokens, last_positions, new_counts), total_length.item()
    if do_rotary:
        if cosines is None or sines is None:
            raise ValueError("do_rotary is set, but the tables of cosines and sines are missing")
        is_prompt = least == tokens and new_counts is None
        positions = _positions(spans, tokens, position_ids, is_prompt, len(cosines) - 1)
        queries, keys = (
            rotate(x, positions, cosines, sines, rotary_interleaved) for x in (queries, keys)
        )

    # From here on, tokens are counted from the oldest one that the past holds.
    dropped, kept, capacity = np.zeros_like(spans.ends), spans.ends, 0
    if sliding_window_cache:
        capacity = 0 if past_keys is None else past_keys.shape[2]
        if not 0 < local_window_size <= capacity:
            raise ValueError(f"a window of {local_window_size} does not fit {capacity} slots")
        dropped = spans.starts - held(spans.starts, capacity, local_window_size)
        kept, least = held(spans.ends, capacity, local_window_size), capacity + tokens
    starts, ends = spans = NewTokens(spans.starts - dropped, spans.ends - dropped)
    length, presents, contents = ends.max(initial=0), [], []
    sides = (keys, past_keys, k_scale, k_quant_type), (values, past_values, v_scale, v_quant_type)
    for at, (new, past, step, scaling) in enumerate(sides, 1):
        if len({step is None, scaling == "NONE", not kv_cache_bit_width}) > 1:
            raise ValueError("a quantised cache needs scales, their kind and a bit width")
        form = CacheFormat(step, kv_cache_bit_width, query.dtype)
        form.check(past)
        others = None if imitating is None else _written(imitating[at], kept, ends - starts, tokens)
        cache = appended(past, form.encode(new, others), spans, least)
        contents.append(form.decode(cache[:, :, :length], work))
        presents.append(moved(cache, ends - kept, ends, capacity) if capacity else cache)

    slots = starts[:, None] + np.arange(tokens)
    behind = np.minimum(slots, ends[:, None] - 1)[:, None, :, None] - np.arange(length)
    hidden = behind < 0 if causal else np.arange(length) >= ends.reshape(-1, 1, 1, 1)
    if local_window_size >= 0:
        hidden = hidden | (behind >= local_window_size)
    if sinks is None and smooth_softmax == 1:
        sinks = np.zeros(num_heads, work)
    if score_bias is not None and dropped.any():
        columns = dropped.reshape(-1, 1, 1, 1) + np.arange(length)
        score_bias = np.take_along_axis(score_bias, np.minimum(columns, score_bias.shape[3] - 1), 3)
    result = attend(
        queries,
        *contents,
        scale=scale,
        terms=[None if score_bias is None else widen(score_bias[..., :length], work)],
        hidden=hidden,
        softcap=softcap,
        sinks=widen(sinks, work),
    )
    return join_heads(result), presents[0], presents[1]


def _normalised(x: Array, weight: Array | None, epsilon: float) -> Array:
    if weight is None:
        return x
    return simplified_layer_normalization(x, widen(weight, x.dtype), epsilon=epsilon)[0]


def _written(present: Array, filled: Array, counts: Array, tokens: int) -> Array:
    """The slot of each new token. One that was dropped again gets the first slot."""
    slots = np.clip((filled - counts)[:, None] + np.arange(tokens), 0, present.shape[2] - 1)
    return np.take_along_axis(present, slots[:, None, :, None], 2)
