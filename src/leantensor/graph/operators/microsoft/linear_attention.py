"""The parts of a recurrent layer, whose state has a fixed size in the place of a growing cache."""

import math
from typing import Literal

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.graph.operators.microsoft.activations import biased
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.microsoft.layouts import join_heads, split_heads
from leantensor.graph.operators.standard.activations import sigmoid, softplus, swish
from leantensor.program.error_models import NEAR_ONE, Attributes, Call, ErrorModel, summing
from leantensor.program.manner import product


def _recurrence_terms(call: Call) -> float:
    """Each token adds to the state, and a query then sums over its own size."""
    _, tokens, width = call.inputs[0].shape
    return float(tokens + width / call.attributes["q_num_heads"])


def _spread(x: Array, heads: int) -> Array:
    """Neighbouring heads share one of `x`."""
    if heads % x.shape[1]:
        raise ValueError(f"{heads} heads cannot share {x.shape[1]}")
    return np.repeat(x, heads // x.shape[1], axis=1)


@microsoft(
    "LinearAttention",
    summing(_recurrence_terms, typical=16),
    result_types=lambda inputs, _: [
        inputs[0].dtype,
        inputs[0 if len(inputs) < 4 or inputs[3] is None else 3].dtype,
    ],
)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,  # only tunes a kernel
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
) -> tuple[Array, Array]:
    queries, values = split_heads(query, q_num_heads), split_heads(value, kv_num_heads)
    batch, _, tokens, size = queries.shape
    keys = _spread(split_heads(key, key.shape[-1] // size), kv_num_heads)
    queries = _spread(queries, heads := max(q_num_heads, kv_num_heads))
    queries = queries.reshape(batch, kv_num_heads, heads // kv_num_heads, tokens, size)
    if ("gated" in update_rule and decay is None) or ("delta" in update_rule and beta is None):
        raise ValueError(f"the update rule {update_rule!r} lacks its decay or its beta")
    kept, rates = (
        None
        if x is None or word not in update_rule
        else split_heads(x, min(kv_num_heads, x.shape[2]))
        for x, word in ((decay, "gated"), (beta, "delta"))
    )
    state = np.zeros((batch, kv_num_heads, size, values.shape[-1]), query.dtype)
    if past is not None:
        state[...] = past.reshape(state.shape)
    result = np.empty((*queries.shape[:-1], values.shape[-1]), query.dtype)
    for token in range(tokens):
        k, v = keys[:, :, token, None], values[:, :, token, None]
        if kept is not None:
            state *= np.exp(kept[:, :, token, :, None])
        if rates is not None:  # only what the state does not yet give for this key
            v = rates[:, :, token, None] * (v - product(k, state))
        state += k.swapaxes(-1, -2) * v
        result[:, :, :, token] = product(queries[:, :, :, token], state)
    result *= scale or 1 / math.sqrt(size)
    return join_heads(result.reshape(batch, heads, tokens, values.shape[-1])), state


@microsoft("LinearAttentionGate", NEAR_ONE)
def linear_attention_gate(
    a: Array, bias: Array, decay_scale: Array, b: Array | None = None
) -> tuple[Array, ...]:
    decay = decay_scale * softplus(a + bias)
    return (decay,) if b is None else (decay, sigmoid(b))


def _convolves(attributes: Attributes) -> ErrorModel:
    is_gated = attributes["activation"] != "none"
    return summing(lambda call: call.inputs[1].shape[-1], typical=16, near_one=is_gated)


@microsoft("CausalConvWithState", _convolves)
def causal_conv_with_state(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: Literal[0] = 0,
    dilation: int = 1,
    ndim: Literal[1] = 1,
    state_window: Literal[0] = 0,
) -> tuple[Array, Array]:
    batch, channels, tokens = x.shape
    taps = weights.reshape(channels, weights.shape[-1])
    shape = batch, channels, (taps.shape[1] - 1) * dilation
    if past is not None and past.shape != shape:
        raise ValueError(f"the state has shape {past.shape}, not {shape}")
    history = np.concatenate([np.zeros(shape, x.dtype) if past is None else past, x], axis=-1)
    result = np.zeros_like(x)
    for tap in range(taps.shape[1]):
        result += taps[:, tap, None] * history[..., tap * dilation : tap * dilation + tokens]
    result = biased(result, None if bias is None else bias[:, None])
    return result if activation == "none" else swish(result, alpha=1), history[..., tokens:].copy()
