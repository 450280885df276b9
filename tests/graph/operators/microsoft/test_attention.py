"""The attention operators, against a loop over each query."""

from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from leantensor.graph.operators.microsoft import dot_product
from leantensor.program.error_models import Call
from tests.graph.operators.microsoft.checking import (
    BYTES,
    FLAGS,
    SIZES,
    check,
    fused,
    levels,
    maybe,
    noise,
    standard,
    steps,
    wide,
)
from tests.graph.operators.nodes import normal

SCALES = st.sampled_from([0.0, 0.125, 1.0])


def by_head(x, heads):
    return np.stack(np.split(wide(x), heads, axis=-1), axis=1)


def plain_attention(q, k, v, visible, scale, bias=None, softcap=0.0, sinks=None):
    """`visible` is (batch, query, key)."""
    batch, heads, count, size = q.shape
    result = np.zeros((batch, count, heads, v.shape[-1]))
    for b, h, s in np.ndindex(batch, heads, count):
        seen, group = np.flatnonzero(visible[b, s]), h * k.shape[1] // heads
        scores = k[b, group, seen] @ q[b, h, s] * (scale or size**-0.5)
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        if bias is not None:
            scores += bias[b % len(bias), h % bias.shape[1], s, seen]
        weights = np.exp(scores - scores.max(initial=-700))
        sink = 0 if sinks is None else np.exp(wide(sinks)[h] - scores.max(initial=-700))
        result[b, s, h] = weights @ v[b, group, seen] / (weights.sum() + sink or 1)
    return result.reshape(batch, count, -1)


def masking(draw, forms, batch, count, length, causal):
    """A mask in one of the forms, and the keys that each query sees."""
    rng, keys = np.random.default_rng(draw(st.integers(0, 99))), np.arange(length)
    starts, ends = np.sort(rng.integers(0, length + 1, (2, batch)), axis=0)
    raw = rng.random((batch, count, length)) < 0.7
    mask, visible = {
        "none": (None, True),
        "ends": (ends, keys < ends[:, None, None]),
        "spans": (
            np.r_[ends, starts],
            ((keys < ends[:, None]) & (keys >= starts[:, None]))[:, None],
        ),
        "keys": (raw[:, 0], raw[:, :1]),
        "pairs": (raw, raw),
    }[draw(st.sampled_from(forms))]
    visible = np.broadcast_to(visible, raw.shape)
    if causal:
        visible = visible & (keys <= np.arange(length - count, length)[:, None])
    return None if mask is None else np.int32(mask), visible


def score_bias(draw, batch, heads, *shape):
    leading = [draw(st.sampled_from([1, size])) for size in (batch, heads)]
    return maybe(draw, noise(draw, *leading, *shape))


def with_past(past, new):
    return new if past is None else np.concatenate([past, new], axis=-2)


@given(st.data(), SIZES, SIZES, SIZES, FLAGS, SCALES, st.sampled_from([1, 20, 1 << 20]))
@settings(max_examples=120)
def test_attention(data, batch, count, heads, causal, scale, block):
    draw = data.draw
    past = maybe(draw, noise(draw, 2, batch, heads, draw(SIZES), 4))
    sizes = [4 * heads, 4 * heads, heads * (4 if past is not None else draw(SIZES))]
    x, weights = noise(draw, batch, count, 6), noise(draw, 6, sum(sizes)) / 2
    bias = noise(draw, sum(sizes))
    parts = np.split(wide(x) @ weights + bias, np.cumsum(sizes[:2]), -1)
    q, k, v = (by_head(part, heads) for part in parts)
    present = [] if past is None else [with_past(past, np.stack([k, v]))]
    k, v = present[0] if present else (k, v)
    forms = ["none", "ends", "spans", "keys", "pairs"]
    mask, visible = masking(draw, forms, batch, count, k.shape[2], causal)
    added = None if present else score_bias(draw, batch, heads, count, count)
    expected = [plain_attention(q, k, v, visible, scale, added), *present]
    attributes = {"num_heads": heads, "unidirectional": causal, "scale": scale}
    attributes |= {"qkv_hidden_sizes": sizes} if sizes[0] != sizes[2] else {}
    attributes |= {"rotary_embedding_dim": 0} if causal else {}
    with mock.patch.object(dot_product, "BLOCK_ELEMENTS", block):
        check("Attention", [x, weights, bias, mask, past, added], expected, **attributes)


@given(st.data(), SIZES, SIZES, FLAGS, BYTES, st.booleans())
def test_quantised_attention(data, count, heads, causal, dtype, per_column):
    draw, shape = data.draw, [12 * heads] * per_column
    x = levels(draw, np.uint8, 2, count, 6), steps(draw, size=0.01), levels(draw, np.uint8)
    weights = levels(draw, dtype, 6, 12 * heads, bits=7), steps(draw, *shape, size=0.005)
    weights += (levels(draw, dtype, *shape, bits=7),)
    bias, past = noise(draw, 12 * heads), maybe(draw, noise(draw, 2, 2, heads, 3, 4))
    projected = standard("DequantizeLinear", *x) @ standard("DequantizeLinear", *weights) + bias
    q, *new = (by_head(part, heads) for part in np.split(projected, 3, -1))
    present = with_past(past, np.stack(new))
    mask, visible = masking(draw, ["none", "ends", "keys"], 2, count, present.shape[3], causal)
    inputs = [x[0], weights[0], bias, x[1], weights[1], mask, x[2], weights[2], past]
    expected = [plain_attention(q, *present, visible, 0), present]
    check("QAttention", inputs, expected, num_heads=heads, unidirectional=causal)


@given(st.data(), SIZES, SIZES, SIZES, FLAGS, SCALES)
@settings(max_examples=120)
def test_multi_head_attention(data, batch, count, heads, causal, scale):
    draw, width = data.draw, 4 * heads
    new = count if causal else draw(SIZES)
    projected = [noise(draw, batch, tokens, width) for tokens in (count, new, new)]
    bias = maybe(draw, noise(draw, 3 * width))
    biases = [0] * 3 if bias is None else np.split(bias, 3)
    q, k, v = (by_head(wide(x) + b, heads) for x, b in zip(projected, biases, strict=True))
    past = maybe(draw, noise(draw, 2, batch, heads, draw(SIZES), 4))
    k, v = with_past(past, np.stack([k, v]))
    mask, visible = masking(
        draw, ["none", "ends", "keys", "pairs"], batch, count, k.shape[2], causal
    )
    added = score_bias(draw, batch, heads, count, k.shape[2])
    inputs = [*projected, bias, mask, added, *(() if past is None else past)]
    expected = [plain_attention(q, k, v, visible, scale, added), k, v]
    attributes = {"num_heads": heads, "unidirectional": causal, "scale": scale}
    check("MultiHeadAttention", inputs, expected, **attributes)


def test_multi_head_attention_on_cached_and_packed_keys():
    packed, bias = normal(2, 3, 2, 3, 4), normal(24)
    q, k, v = wide(packed).transpose(3, 0, 2, 1, 4)
    query, visible = packed[:, :, :, 0].reshape(2, 3, 8), np.ones((2, 3, 3), bool)
    expected = [plain_attention(q, k, v, visible, 0)]
    for inputs in ([packed], [query, packed[:, :, :, 1:]]):
        check("MultiHeadAttention", inputs, expected, on_runtime=False, num_heads=2)
    expected = [plain_attention(q + bias[:8].reshape(2, 1, 4), k, v, visible, 0)]
    cached = [np.ascontiguousarray(x, np.float32) for x in (k, v)]
    check("MultiHeadAttention", [query, *cached, bias], expected, num_heads=2)


def tables(pairs):
    angles = np.outer(np.arange(24), 0.7 ** np.arange(pairs))
    return [np.float32(np.cos(angles)), np.float32(np.sin(angles))]


def turned(x, positions, cosines, sines, interleaved):
    """Each pair as a complex number."""
    result, pairs = x.copy(), cosines.shape[1]
    turns = (wide(cosines) + 1j * wide(sines))[positions][:, None]
    for pair in range(pairs):
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + pairs)
        z = (x[..., i] + 1j * x[..., j]) * turns[..., pair]
        result[..., i], result[..., j] = z.real, z.imag
    return result


@given(st.data(), SIZES, SIZES, SIZES, FLAGS, st.sampled_from([0, 4, 8]), FLAGS, FLAGS)
def test_rotary_embedding(data, batch, count, heads, interleaved, turning, is_split, is_offset):
    x, table = noise(data.draw, batch, count, 8 * heads), tables((turning or 8) // 2)
    given = positions = levels(data.draw, np.uint8, batch, count, bits=4).astype(np.int64)
    if is_offset:
        given, positions = given[0, :1], given[0, 0] + np.arange(count)[None]
    expected = turned(by_head(x, heads), positions, *table, interleaved)
    if is_split:
        x = np.float32(by_head(x, heads))
    else:
        expected = np.concatenate(list(expected.swapaxes(0, 1)), axis=-1)
    attributes = {"rotary_embedding_dim": turning, "num_heads": heads} if turning else {}
    check("RotaryEmbedding", [x, given, *table], [expected], interleaved=interleaved, **attributes)


@st.composite
def sequences(draw):
    """The tokens in a step, each sequence's old and new ones, and whether to state the new."""
    batch, count = draw(SIZES), draw(SIZES)
    some = [draw(st.integers(1, count)) for _ in range(batch)]
    old = [draw(st.integers(1, 5)) for _ in range(batch)]
    return draw(
        st.sampled_from(
            [
                (count, [0] * batch, [count, *some[1:]], False),  # padded prompts
                (1, old, [1] * batch, False),  # decoding
                (count, old[:1], [count], False),  # a further prompt
                (count, old, some, True),  # padded chunks
            ]
        )
    )


@given(st.data(), sequences(), st.integers(1, 2), st.integers(1, 3), SCALES, FLAGS, FLAGS)
@settings(max_examples=250)
def test_group_query_attention(data, sequence, groups, sharing, scale, is_packed, has_room):
    draw, (count, old, new, states_new), heads = data.draw, sequence, groups * sharing
    batch, ends, total = len(old), np.add(old, new), max(old) + count
    projected = [noise(draw, batch, count, 32 * n) for n in (heads, groups, groups)]
    q, k, v = (by_head(x, x.shape[-1] // 32) for x in projected)
    slots = np.add.outer(old, np.arange(count))
    causal = int(states_new or draw(st.integers(0, 3)) > 0)
    attributes = {
        "num_heads": heads,
        "kv_num_heads": groups,
        "scale": scale,
        "causal": causal,
        "softcap": draw(st.sampled_from([0.0, 2.0])),
        "local_window_size": draw(st.sampled_from([-1, 1, 3])) if causal else -1,
        "smooth_softmax": draw(FLAGS),
        "do_rotary": draw(FLAGS),
        "rotary_interleaved": draw(FLAGS),
    }
    table, positions = [None, None], None
    if attributes["do_rotary"]:
        table, positions = tables(draw(st.sampled_from([8, 16]))), maybe(draw, slots + 3)
        turn = slots if positions is None else positions, *table, attributes["rotary_interleaved"]
        q, k = turned(q, *turn), turned(k, *turn)

    past = noise(draw, 2, batch, groups, total + 2 if has_room else max(old), 32)
    present = np.full((2, batch, groups, max(total, past.shape[3]), 32), 9.0)
    for b in range(batch):
        appended = np.stack([k, v])[:, b, :, : new[b]]
        present[:, b, :, : ends[b]] = with_past(past[:, b, :, : old[b]], appended)
    behind = slots[..., None] - np.arange(total)
    visible = (np.arange(total) < ends[:, None, None]) & ((behind >= 0) | (not causal))
    visible &= behind < attributes["local_window_size"] % 100
    added, sinks = score_bias(draw, batch, heads, count, total), maybe(draw, noise(draw, heads))
    smoothing = np.zeros(heads) if sinks is None and attributes["smooth_softmax"] else sinks
    result = plain_attention(q, *present, visible, scale, added, attributes["softcap"], smoothing)

    inputs = [np.concatenate(projected, -1), None, None] if is_packed else projected
    inputs += [
        *past,
        np.int32(ends - 1),
        np.array(total, np.int32),
        *table,
        positions,
        added,
        sinks,
    ]
    inputs += [None] * 4 + [np.int32(new)] if states_new else []
    check("GroupQueryAttention", inputs, [result, *present], **attributes)


def test_only_padding_is_left_unspecified():
    x = normal(2, 3, 8)
    inputs = [x, x, x, None, None, np.int32([2, 0]), np.array(3, np.int32)]
    operator = fused("GroupQueryAttention", inputs, outputs=3, num_heads=1, kv_num_heads=1)
    call = Call(inputs, operator.attributes, operator.run(inputs))
    padding = [[False, False, False], [False, True, True]]
    assert operator.error_model.undefined(call)[..., 0].tolist() == padding
    _, *caches = operator.error_model.closest(call, [x + 1 for x in call.results])
    for cache, ours in zip(caches, call.results[1:], strict=True):
        assert (cache != ours)[:, 0, :, 0].tolist() == padding

    inputs = [x, x, x, None, np.int32([[1, 0, 0], [0, 1, 1]])]
    operator = fused("MultiHeadAttention", inputs, num_heads=2, unidirectional=1)
    free = operator.error_model.undefined(Call(inputs, operator.attributes, operator.run(inputs)))
    assert free[..., 0].tolist() == [[False, False, False], [True, False, False]]
