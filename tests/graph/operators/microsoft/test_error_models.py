"""At a real model's sizes, the runtime's results are right and a small fault beside them is not."""

import numpy as np
import pytest

from tests.graph.operators.microsoft.checking import fused, judged
from tests.graph.operators.nodes import MICROSOFT, normal, runtime

WIDTH, TOKENS = 384, 48


def codes(*shape, low=0, high=256, dtype=np.uint8):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def scales(*shape, size=1e-3):
    return np.asarray(size * np.exp(normal(*shape) / 4), np.float32)


def weights(*shape):
    return normal(*shape) / np.float32(shape[0] ** 0.5)


def cases():
    """Each with the relative change of its result that has to be caught."""
    x, other, vector = normal(2, TOKENS, WIDTH), normal(2, TOKENS, WIDTH, seed=1), normal(WIDTH)
    mask = np.int32(np.arange(TOKENS) < [[TOKENS], [0]])
    projection = [3 * weights(WIDTH, 3 * WIDTH), normal(3 * WIDTH)]
    yield "Attention", [x, *projection, mask], {"num_heads": 6}, 1e-4
    yield "MultiHeadAttention", [3 * x, other, x, None, mask], {"num_heads": 6}, 1e-4
    angles, past = np.outer(range(600), 0.8 ** np.arange(32)), normal(2, 2, 2, 512, 64)
    tables = [np.float32(np.cos(angles)), np.float32(np.sin(angles))]
    step = [3 * x[:, :1], *normal(2, 2, 1, 128), *past, np.int32([500, 40]), np.int32([501])]
    heads = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    yield "GroupQueryAttention", step + tables, heads, 1e-4
    yield "RotaryEmbedding", [x, np.array([7]), *tables], {}, 1e-5
    yield "SkipLayerNormalization", [x + 3, other, vector, vector, vector], {"outputs": 4}, 1e-5
    yield "SkipSimplifiedLayerNormalization", [x, -x + other / 2, vector], {"outputs": 4}, 1e-5
    yield "BiasGelu", [3 * x, vector], {}, 1e-4
    yield "FastGelu", [3 * x, vector], {}, 1e-4
    yield "QuickGelu", [30 * x], {}, 1e-4
    yield "FusedMatMul", [x, other], {"transB": 1, "alpha": 0.125}, 1e-5
    for activation in ("Relu", "Sigmoid"):
        inputs = [normal(1, 32, 12, 12), normal(16, 32, 3, 3), normal(16) - 20]
        yield "FusedConv", inputs, {"activation": activation}, 1e-3
    packed = [x, codes(64, WIDTH // 32, 16), scales(64, WIDTH // 32)]
    sizes = {"K": WIDTH, "N": 64, "block_size": 32}
    yield "MatMulNBits", packed, sizes, 1e-5
    yield "MatMulNBits", packed, sizes | {"accuracy_level": 4}, 0.05
    matrix = codes(WIDTH, 64, low=-64, high=64, dtype=np.int8)
    yield "DynamicQuantizeMatMul", [x, matrix, scales(64), None, normal(64)], {}, 0.05
    inputs = [codes(TOKENS, WIDTH), matrix, scales(), scales(64), codes(), None, normal(64)]
    yield "MatMulIntegerToFloat", inputs, {}, 1e-5
    gates = [codes(2, depth, 256, low=-64, high=64, dtype=np.int8) for depth in (WIDTH, 64)]
    zeros = np.zeros(2, np.int8)
    for size in (1, 0.01):  # the second is driven by its own state
        inputs = [size * x.swapaxes(0, 1), *gates, normal(2, 512), *[None] * 4]
        inputs += [scales(2), zeros, scales(2, size=4e-3), zeros]
        options = {"hidden_size": 64, "direction": "bidirectional", "outputs": 3}
        yield "DynamicQuantizeLSTM", inputs, options, 0.1


CASES = [pytest.param(*case, id=case[0]) for case in cases()]
HALF_CASES = [x for x in CASES if "Quantize" not in x.id and "Integer" not in x.id]


def verdicts(op_type, inputs, attributes, fault):
    operator = fused(op_type, inputs, **attributes)
    # Only with constant weights does MatMulNBits use its 8-bit kernel.
    constants = (1, 2) if op_type == "MatMulNBits" else ()
    first, *others = runtime(op_type, inputs, constants=constants, domain=MICROSOFT, **attributes)
    return [judged(operator, inputs, [first * x, *others]).is_right for x in (1, 1 + fault)]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "fault"), CASES)
def test_in_float32(op_type, inputs, attributes, fault):
    assert verdicts(op_type, inputs, attributes, fault) == [True, False]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "fault"), HALF_CASES)
def test_in_float16(op_type, inputs, attributes, fault):
    inputs = [x if x is None or x.dtype != np.float32 else np.float16(x) for x in inputs]
    assert verdicts(op_type, inputs, attributes, max(fault, 0.03)) == [True, False]


@pytest.mark.parametrize(("outlier", "expected"), [(1, [True, False]), (1e5, [False, False])])
def test_int8_activations_may_have_long_tails_but_not_ruin_the_result(outlier, expected):
    gated = normal(4, WIDTH) ** 5
    gated[:, 0], gated[:, 2] = outlier, 100  # a large value shares the outlier's block
    packed = codes(64, WIDTH // 32, 16)
    packed[:, 0, 0] = 0x88  # the outlier's own weights are zero
    inputs = [gated, packed, scales(64, WIDTH // 32)]
    attributes = {"K": WIDTH, "N": 64, "block_size": 32, "accuracy_level": 4}
    assert verdicts("MatMulNBits", inputs, attributes, 0.005) == expected
