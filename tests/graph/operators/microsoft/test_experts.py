"""Mixtures of experts, against a PyTorch loop over the tokens, and against ONNX Runtime."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as budget
from hypothesis import strategies as st
from torch.nn import functional

from leantensor.program.operator import UnsupportedOperatorError
from tests.graph.operators.microsoft.checking import (
    FLAGS,
    check,
    fused,
    judged,
    levels,
    maybe,
    noise,
    steps,
)
from tests.graph.operators.microsoft.test_packed_weights import packed
from tests.graph.operators.nodes import MICROSOFT, normal, runtime

EXPERTS, WIDTH, INNER = 4, 64, 32
GATED = {"activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = GATED | {"activation_alpha": 1.75, "activation_beta": 1.0, "swiglu_limit": 1.5}
PLAIN = {
    "relu": functional.relu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "identity": lambda x: x,
}


def activated(x, activation_type, swiglu_fusion=0, swiglu_limit=np.inf, **more):
    if activation_type in PLAIN:
        return PLAIN[activation_type](x)
    gate, value = (x[::2], x[1::2]) if swiglu_fusion == 1 else x.chunk(2)
    gate, value = gate.clamp(max=swiglu_limit), value.clamp(-swiglu_limit, swiglu_limit)
    gate = gate * torch.sigmoid(more.get("activation_alpha", 1) * gate)
    return gate * (value + more.get("activation_beta", 0))


def token_by_token(x, scores, layers, k, normalize_routing_weights, **settings):
    def through(row, expert, weights, bias):
        result = torch.tensor(np.float64(weights[expert])) @ row
        return result if bias is None else result + torch.tensor(bias[expert])

    rows = torch.tensor(np.float64(x)).flatten(0, -2)
    result = torch.zeros_like(rows)
    for token, row in enumerate(rows):
        shares, experts = torch.tensor(np.float64(scores[token])).softmax(0).topk(k)
        shares = shares / shares.sum() if normalize_routing_weights else shares
        for share, expert in zip(shares, experts.tolist(), strict=True):
            hidden = activated(through(row, expert, *layers[0]), **settings)
            result[token] += share * through(hidden, expert, *layers[1])
    return result.reshape(x.shape).numpy()


def routed(draw):
    shape = draw(st.sampled_from([(1,), (5,), (2, 3)]))
    settings = {"k": draw(st.integers(1, EXPERTS)), "normalize_routing_weights": draw(FLAGS)}
    return noise(draw, *shape, WIDTH), noise(draw, np.prod(shape), EXPERTS), settings


def shapes(settings):
    return (INNER * (1 + ("swiglu_fusion" in settings)), WIDTH), (WIDTH, INNER)


@given(
    st.data(),
    st.sampled_from(
        [GATED, GPT_OSS, GATED | {"swiglu_fusion": 2}, *({"activation_type": x} for x in PLAIN)]
    ),
)
def test_moe(data, activation):
    draw = data.draw
    x, scores, settings = routed(draw)
    layers = [
        (noise(draw, EXPERTS, n, k) / 6, maybe(draw, noise(draw, EXPERTS, n)))
        for n, k in shapes(activation)
    ]
    settings |= activation
    expected = token_by_token(x, scores, layers, **settings)
    on_runtime = activation.get("swiglu_fusion") != 2  # only CUDA has that
    check("MoE", [x, scores, *layers[0], *layers[1]], [expected], on_runtime=on_runtime, **settings)


def quantised(draw, settings, bits, block_size):
    """The inputs after the scores, and the float layers that they stand for."""
    inputs, zero_points, layers, has_zeros = [], [], [], draw(FLAGS)
    for n, k in shapes(settings):
        blocks = k // (block_size or k)
        codes = levels(draw, np.uint8, EXPERTS, n, blocks, k // blocks, bits=bits)
        zeros = levels(draw, np.uint8, EXPERTS, n, blocks, bits=bits)
        scales = steps(draw, EXPERTS, n, blocks, size=0.3 / 2**bits)
        bias = maybe(draw, noise(draw, EXPERTS, n))
        offsets = zeros[..., None] if has_zeros else 2 ** (bits - 1)
        layers.append((((np.float64(codes) - offsets) * scales[..., None]).reshape(-1, n, k), bias))
        lead = (EXPERTS, n) if block_size else (EXPERTS,)
        codes = packed(codes.reshape(-1, k), bits).reshape(EXPERTS, n, -1)
        inputs += [codes, scales.reshape(*lead, -1), bias]
        zeros = packed(zeros.reshape(np.prod(lead), -1), bits).reshape(*lead, -1)
        zero_points.append(zeros if has_zeros else None)
    return [*inputs, None, None, None, *zero_points], layers


@budget(max_examples=30)
@given(
    st.data(),
    st.sampled_from([GATED, GPT_OSS]),
    st.sampled_from([2, 4, 8]),
    st.sampled_from([0, 16, 32]),
    st.sampled_from([0, 4]),
)
def test_qmoe(data, activation, bits, block_size, accuracy_level):
    x, scores, settings = routed(data.draw)
    settings |= activation
    weights, layers = quantised(data.draw, settings, bits, block_size)
    expected, inputs = token_by_token(x, scores, layers, **settings), [x, scores, *weights]
    settings |= {"expert_weight_bits": bits, "accuracy_level": accuracy_level}
    settings |= {"block_size": block_size} if block_size else {}
    check("QMoE", inputs, [expected], on_runtime=False, **settings)
    settings["normalize_routing_weights"] = 1  # the runtime's CPU kernel does so unasked
    # Only stored weights reach the kernels that round the activations.
    stored = [at for at, each in enumerate(inputs) if at > 1 and each is not None]
    operator = fused("QMoE", inputs, **settings)
    for constants in ((), stored):
        theirs = runtime("QMoE", inputs, constants=constants, domain=MICROSOFT, **settings)
        assert judged(operator, inputs, theirs).is_right
    assert not judged(operator, inputs, [theirs[0] * np.float32(1.2)]).is_right


def test_a_tie_for_the_last_place_excuses_only_its_own_token():
    def inputs(second, third):
        scores = np.float32([[2, second, third, 0], [1, 1, 0, 0]])
        return [normal(2, 8), scores, normal(4, 16, 8), None, normal(4, 8, 16)]

    operator = fused("MoE", inputs(1, 1), k=2)
    (other,) = operator.run(inputs(0.999, 1))
    assert judged(operator, inputs(1, 1), [other]).is_right
    assert not judged(operator, inputs(1, 0.999), [other]).is_right
    assert not judged(operator, inputs(1, 1), [other * np.float32([[1], [1.001]])]).is_right


def test_weights_that_are_laid_out_for_a_gpu_are_refused():
    inputs = [normal(2, 8), normal(2, 4), normal(4, 8, 16), None, normal(4, 16, 8)]
    with pytest.raises(UnsupportedOperatorError, match="not supported"):
        fused("MoE", inputs).run(inputs)
