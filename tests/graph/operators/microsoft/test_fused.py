"""Activations, products and normalisations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.graph.operators.microsoft.checking import (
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

EPSILONS = st.sampled_from([2.0**-40, 2.0**-17, 0.25])
ACTIVATIONS = {
    "Relu": {},
    "Tanh": {},
    "Sigmoid": {},
    "LeakyRelu": {"alpha": 0.25},
    "HardSigmoid": {"alpha": 0.25, "beta": 0.375},
}


def plus(*terms):
    return sum(wide(x) for x in terms if x is not None)


def test_activations():
    x, bias, skip = 3 * normal(2, 3, 8), normal(8), normal(2, 3, 8, seed=1)
    shifted = plus(x, bias)
    check("Gelu", [x], [standard("Gelu", x)])
    check("BiasGelu", [x, bias], [standard("Gelu", shifted)])
    check("FastGelu", [x], [standard("Gelu", x, approximate="tanh")])
    check("FastGelu", [x, bias], [standard("Gelu", shifted, approximate="tanh")])
    check("QuickGelu", [x], [x * standard("Sigmoid", wide(x) * np.float32(1.702))])
    check("QuickGelu", [x], [x * standard("Sigmoid", x)], alpha=1.0)
    check("BiasAdd", [x, bias, skip], [shifted + skip], on_runtime=False)
    gated = shifted[..., :4] * standard("Gelu", shifted[..., 4:])
    check("BiasSplitGelu", [x, bias], [gated], on_runtime=False)
    weights = normal(8, 8)
    expected = standard("Gelu", plus(wide(x) @ weights, bias), approximate="tanh")
    check("GemmFastGelu", [x, weights, bias], [expected], on_runtime=False)


@given(st.data(), st.lists(SIZES, min_size=5, max_size=5), st.lists(FLAGS, min_size=4, max_size=4))
def test_fused_matmul(data, sizes, flags):
    *batch, rows, depth, columns = sizes
    a, b = noise(data.draw, *batch, rows, depth), noise(data.draw, *batch, depth, columns)
    expected = 0.375 * standard("MatMul", a, b)
    a, b = (x.swapaxes(2, 3) if flag else x for x, flag in zip((a, b), flags, strict=False))
    a, b = (x.transpose(2, 0, 1, 3) if f else x for x, f in zip((a, b), flags[2:], strict=True))
    attributes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    check("FusedMatMul", [a.copy(), b.copy()], [expected], alpha=0.375, **attributes)


def test_a_vector_is_not_transposed():
    a, b = normal(3), normal(4, 3)
    check("FusedMatMul", [a, b], [wide(b) @ a], transA=1, transB=1)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *ACTIVATIONS.items(),
        ("Elu", {"alpha": 0.5}),
        ("Selu", {"alpha": 0.5, "gamma": 2.0}),
        ("Softplus", {}),
        ("Softsign", {}),
    ],
)
def test_fused_gemm(activation, parameters):
    inputs, options = [normal(3, 5), normal(4, 5), normal(4)], {"transB": 1, "beta": 0.5}
    expected = standard(activation, standard("Gemm", *inputs, **options), **parameters)
    options |= {f"activation_{name}": value for name, value in parameters.items()}
    check("FusedGemm", inputs, [expected], activation=activation, **options)


@given(st.data(), st.sampled_from([*ACTIVATIONS, "Clip", "HardSwish"]), SIZES, st.integers(1, 2))
def test_fused_conv(data, activation, group, stride):
    draw, window = data.draw, {"group": group, "strides": [stride, 1], "pads": [1, 0, 0, 1]}
    inputs = [noise(draw, 2, 2 * group, 5, 4), noise(draw, 3 * group, 2, 3, 2)]
    inputs.append(maybe(draw, noise(draw, 3 * group)))
    convolved = standard("Conv", *inputs, **window)
    residual = maybe(draw, noise(draw, *convolved.shape))
    parameters = ACTIVATIONS.get(activation, {})
    limits = [np.array(-0.5), np.array(2.0)] if activation == "Clip" else []
    expected = standard(activation, plus(convolved, residual), *limits, **parameters)
    if listed := [*parameters.values(), *map(float, limits)]:
        window["activation_params"] = listed
    check("FusedConv", [*inputs, residual], [expected], activation=activation, **window)


@given(st.data(), st.integers(-3, 2), EPSILONS)
def test_normalisations_that_the_runtime_writes_without_a_domain(data, axis, epsilon):
    x = noise(data.draw, 2, 3, 5)
    scale, shift = noise(data.draw, *x.shape[axis:]), noise(data.draw, *x.shape[axis:])
    options = {"axis": axis, "epsilon": epsilon}
    squares = np.mean(wide(x) ** 2, tuple(range(3)[axis:]), keepdims=True)
    expected = [standard("RMSNormalization", x, scale, **options), (squares + epsilon) ** -0.5]
    check("SimplifiedLayerNormalization", [x, scale], expected, domain="", **options)
    expected = [standard("LayerNormalization", x, scale, shift, **options)]
    check("LayerNormalization", [x, scale, shift], expected, domain="", opset=14, **options)


@given(st.data(), st.sampled_from([(2, 3), (1, 3), (3,)]), st.integers(2, 40), EPSILONS)
def test_skip_normalisations(data, skipped, width, epsilon):
    draw = data.draw
    x, skip, scale = noise(draw, 2, 3, width), normal(*skipped, width, seed=100), noise(draw, width)
    shift, bias = maybe(draw, noise(draw, width)), maybe(draw, noise(draw, width))
    summed = plus(x, skip, bias)
    mean, variance = summed.mean(-1, keepdims=True), summed.var(-1, keepdims=True)
    result = standard("LayerNormalization", summed, scale, shift, epsilon=epsilon)
    expected = [result, mean, (variance + epsilon) ** -0.5, summed]
    inputs = [x, skip, scale, shift, bias]
    check("SkipLayerNormalization", inputs, expected, on_runtime=width > 8, epsilon=epsilon)
    result = standard("RMSNormalization", summed, scale, epsilon=epsilon)
    expected = [result, 0 * mean, (variance + mean**2 + epsilon) ** -0.5, summed]
    check("SkipSimplifiedLayerNormalization", [x, skip, scale, bias], expected, epsilon=epsilon)


@given(st.data(), SIZES, EPSILONS)
def test_embedding(data, batch, epsilon):
    draw = data.draw
    ids, segment_ids, position_ids = (
        levels(draw, np.uint8, rows, 5, bits=3).astype(np.int32)
        for rows in (batch, batch, draw(st.sampled_from([1, batch])))
    )
    segment_ids, position_ids = maybe(draw, segment_ids), maybe(draw, position_ids)
    words, positions, segments = (noise(draw, 8, 12) for _ in range(3))
    scale, shift = noise(draw, 12), noise(draw, 12)
    lengths = ids[:, 0] % 6
    mask = maybe(draw, np.int32(np.arange(5) < lengths[:, None]))
    summed = plus(words[ids], positions[range(5) if position_ids is None else position_ids])
    if segment_ids is None:
        segments = None
    else:
        summed += segments[segment_ids]
    result = standard("LayerNormalization", summed, scale, shift, epsilon=epsilon)
    inputs = [ids, segment_ids, words, positions, segments, scale, shift, mask, position_ids]
    expected = [result, lengths * (mask is not None), summed]
    check("EmbedLayerNormalization", inputs, expected, epsilon=epsilon)


def test_a_negative_id_does_not_count_from_the_end():
    inputs = [np.int32([[0, -1]]), None, normal(4, 3), normal(4, 3), None, normal(3), normal(3)]
    with pytest.raises(IndexError, match="negative"):
        fused("EmbedLayerNormalization", inputs).run(inputs)


@given(st.data(), st.booleans())
def test_quantised_embedding(data, has_segments):
    draw = data.draw
    ids = levels(draw, np.uint8, 2, 5, bits=3).astype(np.int32)
    stored = [levels(draw, np.uint8, *shape) for shape in [(8, 12)] * 3 + [(12,)] * 2]
    scales, zeros = [steps(draw) for _ in stored], [levels(draw, np.uint8) for _ in stored]
    words, positions, segments, scale, shift = (
        standard("DequantizeLinear", *each) for each in zip(stored, scales, zeros, strict=True)
    )
    summed = words[ids] + positions[:5] + has_segments * segments[ids // 2]
    expected = standard("LayerNormalization", summed, scale, shift, epsilon=0.25)
    if not has_segments:
        stored[2] = scales[2] = zeros[2] = None
    inputs = [ids, ids // 2 if has_segments else None, *stored, np.ones_like(ids), *scales, *zeros]
    check("QEmbedLayerNormalization", inputs, [expected, np.int32([5, 5])], epsilon=0.25)


@given(FLAGS, FLAGS, st.sampled_from([1, 2, 6]))
def test_group_norm(activation, channels_last, groups):
    x, scale, shift = normal(2, 6, 3, 4), normal(6), normal(6, seed=1)
    expected = standard("GroupNormalization", x, scale, shift, num_groups=groups)
    expected *= standard("Sigmoid", expected) if activation else 1
    if channels_last:
        x, expected = (each.transpose(0, 2, 3, 1) for each in (x, expected))
    attributes = {"activation": activation, "channels_last": channels_last, "groups": groups}
    check("GroupNorm", [x, scale, shift], [expected], on_runtime=False, **attributes)
