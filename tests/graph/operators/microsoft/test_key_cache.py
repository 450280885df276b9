"""GroupQueryAttention with a window-sized or a quantised cache, and with its own normalisation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from tests.auditor.mutations.case import microsoft, side_by_side
from tests.graph.operators.microsoft.checking import check, fused, judged, maybe, noise
from tests.graph.operators.nodes import normal, runtime

OP, SIZE = "GroupQueryAttention", 16
HEADS = {"num_heads": 4, "kv_num_heads": 2}
ANGLES = normal(40, SIZE // 2)
TABLES = [np.cos(ANGLES), np.sin(ANGLES)]


def by_head(x):
    return x.reshape(*x.shape[:2], -1, SIZE).swapaxes(1, 2).astype(np.float64)


def attention(queries, keys, values, window=99, bias=0.0):
    """For the last tokens of one sequence."""
    behind = np.arange(keys.shape[2])[-queries.shape[2] :, None] - np.arange(keys.shape[2])
    mask = np.where((behind >= 0) & (behind < window), 0.0, -np.inf) + bias
    result = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.tensor, (queries, keys, values, mask)), enable_gqa=True
    )
    return result.transpose(1, 2).flatten(2).numpy()


def lengths(total):
    return [np.int32([total - 1]), np.array(total, np.int32)]


def still_held(count, capacity, window):
    """Token by token: a full cache keeps only what the next token's window needs."""
    tokens = []
    for token in range(count):
        tokens = [*(tokens[capacity - window + 1 :] if len(tokens) == capacity else tokens), token]
    return tokens


@given(st.data(), st.integers(0, 12), st.integers(1, 8), st.integers(1, 4), st.integers(0, 3))
def test_a_window_sized_cache_attends_as_a_whole_one_does(data, old, new, window, slack):
    draw, total, capacity = data.draw, old + new, window + slack
    query, history = noise(draw, 1, new, 64), noise(draw, 2, 1, total, 32)
    whole = np.stack([by_head(x) for x in history])

    def cache(count):
        held, tokens = np.full((2, 1, 2, capacity, SIZE), 9.0), still_held(count, capacity, window)
        held[:, :, :, : len(tokens)] = whole[:, :, :, tokens]
        return held

    bias = maybe(draw, noise(draw, 1, 1, new, total))
    result = attention(by_head(query), *whole, window, 0.0 if bias is None else bias)
    inputs = [query, *history[:, :, old:], *np.float32(cache(old)), *lengths(total)]
    settings = HEADS | {"sliding_window_cache": 1, "local_window_size": window}
    check(OP, [*inputs, None, None, None, bias], [result, *cache(total)], **settings)


def stored(levels, bits):
    if bits == 8:
        return levels.astype(np.int8)
    return (levels[..., ::2] + 8 + 16 * (levels[..., 1::2] + 8)).astype(np.uint8)


def quantised(bits, scaling="PER_TENSOR"):
    return HEADS | {"kv_cache_bit_width": bits, "k_quant_type": scaling, "v_quant_type": scaling}


@pytest.mark.parametrize(("old", "new"), [(0, 5), (6, 1), (3, 4)])
@pytest.mark.parametrize("scaling", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_cache_is_read_as_it_was_written(bits, scaling, old, new):
    query, history, top = normal(1, new, 64), normal(2, 1, old + new, 32), 2 ** (bits - 1)
    steps = np.exp(normal(2, 1 if scaling == "PER_TENSOR" else 32) / 4) * np.float32(2 / top)
    spread = np.broadcast_to(steps, (2, 32)).reshape(2, 1, 2, 1, SIZE).astype(np.float64)
    levels = np.rint(np.stack([by_head(x) for x in history]) / spread).clip(-top, top - 1)
    past = stored(levels[:, :, :, :old], bits)
    inputs = [query, *history[:, :, old:], *past, *lengths(old + new), *[None] * 5, *steps]
    expected = [attention(by_head(query), *levels * spread), *stored(levels, bits)]
    check(OP, inputs, expected, **quantised(bits, scaling))


@pytest.mark.parametrize("bits", [4, 8])
def test_only_a_tie_may_be_stored_on_the_other_side(bits):
    def step(first):
        key = normal(1, 1, 32).copy()
        key[0, 0, 0] = first
        past = stored(np.ones((2, 1, 2, 2, SIZE)), bits)
        scales = np.float32([[0.3], [0.3]])
        return [normal(1, 1, 64), key, normal(1, 1, 32), *past, *lengths(3), *[None] * 5, *scales]

    operator = fused(OP, step(0), outputs=3, **quantised(bits))
    below, above = operator.run(step(0.44)), operator.run(step(0.46))
    assert judged(operator, step(0.45), below).is_right
    assert judged(operator, step(0.45), above).is_right
    assert not judged(operator, step(0.449), [above[0], *below[1:]]).is_right
    assert not judged(operator, step(0.449), above).is_right


def test_queries_and_keys_are_normalised_before_they_turn():
    """No provider for the CPU has this, so the runtime gets the unfused form."""
    (query, key, value), weights = (normal(1, 5, n) for n in (64, 32, 32)), normal(2, SIZE)
    rest = [None, None, *lengths(5), *TABLES]

    def normalised(x, weight, epsilon):
        heads = torch.tensor(x).unflatten(-1, (-1, SIZE))
        heads = torch.nn.functional.rms_norm(heads, [SIZE], torch.tensor(weight), epsilon)
        return heads.flatten(2).numpy()

    unfused = [normalised(query, weights[0], 0.5), normalised(key, weights[1], 0.25), value, *rest]
    settings = HEADS | {"do_rotary": 1, "outputs": 3}
    expected = runtime(OP, unfused, domain="com.microsoft", **settings)
    inputs = [query, key, value, *rest, *[None] * 5, *weights]
    settings |= {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 0.25}
    check(OP, inputs, expected, on_runtime=False, within=3e-6, **settings)


def audited(*inputs, **attributes):
    case = microsoft(OP, *inputs, **HEADS, **attributes).but(outputs=3)
    return lt.audit(*side_by_side({"attention": case}), backend="onnxruntime")


def test_what_a_provider_documents_as_absent_is_unchecked():
    prompt = [normal(1, 5, 64), *normal(2, 1, 5, 32), None, None, *lengths(5), *TABLES]
    chunks = [normal(2, 2, 64), *normal(2, 2, 2, 32), *normal(2, 2, 2, 3, SIZE)]
    for report, reason in [
        (audited(*prompt, *[None] * 5, *normal(2, SIZE)), "only on the CUDA"),
        (audited(*prompt, np.int64([[0, 0, 0, 1, 2]]), do_rotary=1), "first of the position_ids"),
        (audited(*chunks, np.int32([4, 4]), np.array(5, np.int32)), "batch_size must be 1"),
    ]:
        assert (report.verdict, report.culprits) == ("incomplete", [])
        assert reason in report.nodes[0].reason
    assert audited(*prompt, np.arange(3, 8)[None], do_rotary=1).verdict == "clean"
