"""The parts of recurrent layers, against PyTorch or a plain loop, and against ONNX Runtime."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.graph.operators.microsoft.checking import FLAGS, SIZES, check, maybe, noise
from tests.graph.operators.nodes import normal


def wide(x):
    return None if x is None else torch.tensor(x, dtype=torch.float64)


@given(
    st.data(),
    st.sampled_from(["linear", "gated", "delta", "gated_delta"]),
    st.sampled_from([(1, 1, 1), (4, 2, 2), (2, 2, 4), (2, 4, 4)]),
    st.sampled_from([0.0, 0.5]),
)
def test_linear_attention(data, rule, counts, scale):
    draw, (asking, keyed, heads) = data.draw, counts
    batch, tokens, size, width = draw(SIZES), draw(st.integers(1, 9)), 8, 4
    q, k = noise(draw, batch, tokens, asking, size), noise(draw, batch, tokens, keyed, size) / 3
    v, past = noise(draw, batch, tokens, heads, width), noise(draw, batch, heads, size, width)
    decay = -np.abs(noise(draw, batch, tokens, heads, draw(st.sampled_from([1, size]))))
    beta = np.abs(np.tanh(noise(draw, batch, tokens, draw(st.sampled_from([1, heads])))))
    past, most = maybe(draw, past), max(asking, heads)

    states = np.zeros((batch, heads, size, width)) + (0 if past is None else past)
    result = np.zeros((batch, tokens, most, width))
    for b, t in np.ndindex(batch, tokens):
        for h, state in enumerate(states[b]):
            key, value = np.float64(k[b, t, h * keyed // heads]), np.float64(v[b, t, h])
            if "gated" in rule:
                state *= np.exp(np.float64(decay[b, t, h]))[:, None]
            if "delta" in rule:
                value = beta[b, t, h % beta.shape[2]] * (value - state.T @ key)
            state += np.outer(key, value)
        for h in range(most):
            result[b, t, h] = q[b, t, h * asking // most] @ states[b, h * heads // most]
    result *= scale or size**-0.5

    q, k, v, decay, result = (x.reshape(batch, tokens, -1) for x in (q, k, v, decay, result))
    inputs = [q, k, v, past, decay if "gated" in rule else None, beta if "delta" in rule else None]
    settings = {"q_num_heads": asking, "kv_num_heads": heads, "update_rule": rule, "scale": scale}
    check("LinearAttention", inputs, [result, states], **settings)


@given(st.data(), SIZES, SIZES, st.integers(1, 3), st.sampled_from(["none", "silu", "swish"]))
def test_causal_conv_with_state(data, tokens, taps, dilation, activation):
    draw, reach = data.draw, (taps - 1) * dilation
    x, weights = noise(draw, 2, 5, tokens), noise(draw, 5, 1, taps)
    bias, past = maybe(draw, noise(draw, 5)), maybe(draw, noise(draw, 2, 5, reach))
    history = np.concatenate([np.zeros((2, 5, reach)) if past is None else past, x], -1)
    result = functional.conv1d(*map(wide, (history, weights, bias)), dilation=dilation, groups=5)
    result = result if activation == "none" else functional.silu(result)
    expected, settings = [result.numpy(), history[..., tokens:]], {"activation": activation}
    check("CausalConvWithState", [x, weights, bias, past], expected, dilation=dilation, **settings)


@pytest.mark.parametrize("size", [1, 10])
def test_the_gates_of_a_recurrent_layer(size):
    x, gate = size * normal(2, 3, 50, 16)
    bias, factor, weight = *normal(2, 16), normal(8)
    decay = wide(factor) * functional.softplus(wide(x) + wide(bias), threshold=99)
    expected = [decay.numpy(), wide(gate).sigmoid().numpy()]
    check("LinearAttentionGate", [x, bias, factor, gate], expected)
    check("GatedAdd", [x, gate, x[..., :1]], [(wide(x) + wide(gate) * wide(x[..., :1])).numpy()])
    normed = functional.rms_norm(wide(x).unflatten(-1, (2, 8)), [8], wide(weight), 0.25).flatten(2)
    for name, activation in (("silu", functional.silu), ("sigmoid", torch.sigmoid)):
        expected = [(normed * activation(wide(gate))).numpy()]
        check("GatedRMSNorm", [x, weight, gate], expected, activation=name, epsilon=0.25)


@given(st.data(), FLAGS, FLAGS, st.sampled_from([[8, 0, 0], [4, 2, 2], [3, 3, 2], [1, 3, 4]]))
def test_multimodal_rotary_embedding(data, layout, interleaved, sections):
    x, angles = noise(data.draw, 2, 3, 2, 32), noise(data.draw, 9, 8)
    positions = np.random.default_rng(0).integers(0, 9, (3, 2, 3))
    tables = np.cos(angles), np.sin(angles)
    turns = (np.float64(tables[0]) + 1j * tables[1])[positions]
    chosen = turns[0].copy()
    for axis in (1, 2):
        start = sum(sections[:axis])
        part = (
            slice(axis, 3 * sections[axis], 3) if layout else slice(start, start + sections[axis])
        )
        chosen[..., part] = turns[axis][..., part]
    real, imaginary = (
        (slice(0, 16, 2), slice(1, 16, 2)) if interleaved else (slice(8), slice(8, 16))
    )
    result = x.astype(np.float64)
    turned = (result[..., real] + 1j * result[..., imaginary]) * chosen[:, :, None]
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    settings = {"mrope_section": sections, "mrope_layout": layout, "interleaved": interleaved}
    settings |= {"num_heads": 2, "rotary_embedding_dim": 16}
    inputs = [x.reshape(2, 3, 64), positions, *tables]
    check("MRotaryEmbedding", inputs, [result.reshape(2, 3, 64)], **settings)
