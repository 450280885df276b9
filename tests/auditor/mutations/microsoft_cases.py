"""A case for each of ONNX Runtime's own operators, with `b` samples of width `n`."""

import numpy as np

from tests.auditor.mutations.case import Draws, microsoft, scalar

_STEP, _ZERO, _NO_OFFSET = scalar(0.0213), scalar(120, np.uint8), scalar(0, np.int8)
_PADS = ([1, 1, 0, 0], [0, 0, 1, 1])
_EPSILON = (1e-5, 1e-3)


def microsoft_cases(b, n):
    for family in (
        _fused,
        _attention,
        _caches,
        _recurrent,
        _experts,
        _quantised_weights,
        _quantised,
    ):
        yield from family(Draws(), b, n)


def _fused(draw, b, n):
    x, skip = draw.normal(b, 3, n), draw.normal(b, 3, n)
    row, matrix = draw.normal(n), draw.normal(n, n) / n**0.5
    yield microsoft("Gelu", x)
    yield from (microsoft(name, x, row) for name in ("BiasGelu", "FastGelu"))
    yield microsoft("QuickGelu", x, alpha=(1.702, 1.7))
    yield microsoft("BiasSplitGelu", draw.normal(b, 3, 2 * n), draw.normal(2 * n))
    yield microsoft("BiasAdd", x, row, skip)
    for name in ("LayerNormalization", "SimplifiedLayerNormalization"):
        yield microsoft(name, x, row, axis=(-1, 1), epsilon=_EPSILON)
        yield microsoft(f"Skip{name}", x, skip, row, row, epsilon=_EPSILON)
    ids = np.arange(3 * b, dtype=np.int32).reshape(b, 3)
    tables = draw.normal(3 * b, n), draw.normal(3, n), None, row, row
    embedding = microsoft("EmbedLayerNormalization", ids, None, *tables, epsilon=_EPSILON)
    yield embedding.but(outputs=2, nan_in=2)
    tables = draw.levels(3 * b, n), draw.levels(3, n), None, draw.levels(n), draw.levels(n)
    steps, zeros = ([x, x, None, x, x] for x in (_STEP, _ZERO))
    inputs = ids, None, *tables, np.ones_like(ids), *steps, *zeros
    yield microsoft("QEmbedLayerNormalization", *inputs, epsilon=_EPSILON).but(outputs=2)
    image, channels = draw.normal(b, 4, n, 4), draw.normal(4)
    settings = {"activation": (1, 0), "groups": (2, 4), "channels_last": (1, 0)}
    yield microsoft("GroupNorm", image, channels, channels, **settings)
    yield microsoft("FusedMatMul", x, matrix, alpha=(0.5, 0.501), transB=(0, 1))
    yield microsoft("FusedGemm", x[0], matrix, row, activation=("Tanh", "Relu"), beta=(1.0, 1.001))
    yield microsoft("GemmFastGelu", x, matrix, row)
    leaky = {"activation": "LeakyRelu", "activation_params": ([0.1], [0.101])}
    yield microsoft("FusedConv", image, draw.normal(4, 4, 2, 2), channels, pads=_PADS, **leaky)


def _attention(draw, b, n):
    query, key, value = (draw.normal(b, n, 32) for _ in range(3))
    settings = {"num_heads": (2, 4), "unidirectional": (0, 1), "scale": (0.25, 0.251)}
    yield microsoft("Attention", query, draw.normal(32, 48) / 6, draw.normal(48), **settings)
    levels = draw.levels(b, n, 32), draw.weight_levels(32, 48)
    inputs = *levels, draw.normal(48), _STEP, scalar(0.003), None, _ZERO, _NO_OFFSET
    yield microsoft("QAttention", *inputs, **settings).but(nan_in=2)
    yield microsoft("MultiHeadAttention", query, key, value, **settings)
    lengths = np.full(b, n - 1, np.int32), scalar(n, np.int32)
    inputs = query, key[..., :16].copy(), value[..., :16].copy(), None, None, *lengths
    settings = {"softcap": (0.0, 30.0), "local_window_size": (-1, 2), "scale": (0.25, 0.251)}
    grouped = microsoft("GroupQueryAttention", *inputs, num_heads=2, kv_num_heads=1, **settings)
    yield grouped.but(outputs=3)
    angles, positions = draw.normal(n, 8), draw.whole(0, n, b, n)
    tables = np.cos(angles), np.sin(angles)
    yield microsoft("RotaryEmbedding", query, positions, *tables, interleaved=(0, 1))


def _caches(draw, b, n):
    step = draw.normal(b, 1, 32), draw.normal(b, 1, 16), draw.normal(b, 1, 16)
    lengths = np.full(b, n, np.int32), scalar(n + 1, np.int32)

    def grouped(past, *more, **settings):
        inputs = *step, *past, *lengths, *[None] * 5, *more
        found = microsoft("GroupQueryAttention", *inputs, num_heads=2, kv_num_heads=1, **settings)
        return found.but(outputs=3)

    yield grouped(draw.normal(2, b, 1, 4, 16), sliding_window_cache=1, local_window_size=(3, 2))
    norms = None, None, *draw.normal(2, 16)
    yield grouped(draw.normal(2, b, 1, n, 16), *norms, qk_norm_epsilon=(1e-6, 1e-2))
    scaled = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR"}
    steps = np.float32([[0.0213], [0.0371]])
    yield grouped(draw.weight_levels(2, b, 1, n, 16), *steps, kv_cache_bit_width=8, **scaled)
    yield grouped(draw.levels(2, b, 1, n, 8), *10 * steps, kv_cache_bit_width=4, **scaled)
    angles, positions = draw.normal(n, 8), draw.whole(0, n, 3, b, n)
    inputs = draw.normal(b, n, 32), positions, np.cos(angles), np.sin(angles)
    yield microsoft(
        "MRotaryEmbedding", *inputs, num_heads=2, mrope_section=[4, 2, 2], mrope_layout=(1, 0)
    )


def _recurrent(draw, b, n):
    x, gate = draw.normal(2, b, n, 16)
    decay, beta = draw.between(-1, 0, b, n, 2), draw.between(0, 1, b, n, 2)
    inputs = x, gate / 3, draw.normal(b, n, 8), draw.normal(b, 2, 8, 4), decay, beta
    settings = {"update_rule": ("gated_delta", "gated"), "scale": (0.25, 0.251)}
    linear = microsoft("LinearAttention", *inputs, q_num_heads=2, kv_num_heads=2, **settings)
    yield linear.but(outputs=2)
    yield microsoft("LinearAttentionGate", x, *draw.normal(2, 16), gate).but(outputs=2)
    inputs = x, draw.normal(n, 1, 4), draw.normal(n), draw.normal(b, n, 3)
    yield microsoft("CausalConvWithState", *inputs, activation=("silu", "none")).but(outputs=2)
    yield microsoft("GatedRMSNorm", x, draw.normal(8), gate, epsilon=_EPSILON)
    yield microsoft("GatedAdd", x, gate, draw.normal(b, n, 1))


def _experts(draw, b, n):
    tokens = draw.normal(b, n, 32), draw.normal(b * n, 4)
    settings = {"k": (2, 3), "normalize_routing_weights": (1, 0), "swiglu_limit": (7.0, 1.0)}
    settings |= {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": (1.702, 1.7)}
    layers = draw.normal(4, 128, 32) / 6, draw.normal(4, 128), draw.normal(4, 32, 64) / 8
    yield microsoft("MoE", *tokens, *layers, **settings)
    first, second = draw.between(0.02, 0.05, 4, 128, 1), draw.between(0.02, 0.05, 4, 32, 2)
    layers = draw.levels(4, 128, 16), first, None, draw.levels(4, 32, 32), second
    yield microsoft("QMoE", *tokens, *layers, block_size=32, **settings)
    settings |= {"activation_alpha": (1.702, 0.3), "accuracy_level": 4}
    yield microsoft("QMoE", *tokens, *layers, block_size=32, **settings).but(is_coarse=True)


def _quantised_weights(draw, b, n):
    x, packed, steps = draw.normal(b, 64), draw.levels(n, 2, 16), draw.between(0.02, 0.05, 2 * n)
    sizes = {"K": 64, "N": n, "block_size": 32}
    yield microsoft("MatMulNBits", x, packed, steps, accuracy_level=1, **sizes)
    yield microsoft("MatMulNBits", x, packed, steps, accuracy_level=4, **sizes).but(is_coarse=True)
    yield microsoft("MatMulBnb4", x, packed.ravel(), steps, quant_type=(1, 0), **sizes)
    inputs = packed.reshape(n, 32), np.arange(n), steps.reshape(n, 2)
    yield microsoft("GatherBlockQuantized", *inputs, block_size=(32, 64)).but(nan_in=2)

    weights, columns = draw.weight_levels(64, n), draw.between(0.02, 0.05, n)
    inputs = draw.levels(b, 64), weights, _STEP, columns, _ZERO
    yield microsoft("MatMulIntegerToFloat", *inputs).but(nan_in=3)
    yield microsoft("DynamicQuantizeMatMul", x, weights, columns).but(nan_in=2, is_coarse=True)
    inputs = draw.levels(b, 64), _STEP, _ZERO, weights, _STEP, _NO_OFFSET
    yield microsoft("QGemm", *inputs, alpha=(1.0, 1.001))
    yield microsoft("QGemm", *inputs, None, scalar(0.371), _ZERO, alpha=(1.0, 1.1))
    weights = draw.weight_levels(1, n, 12), draw.weight_levels(1, 3, 12)
    quantisation = [np.float32([0.01]), np.int8([0])] * 2
    inputs = draw.normal(4, b, n), *weights, draw.normal(1, 24), *[None] * 4, *quantisation
    settings = {"hidden_size": 3, "direction": ("forward", "reverse")}
    yield microsoft("DynamicQuantizeLSTM", *inputs, **settings).but(is_coarse=True, nan_in=None)


def _quantised(draw, b, n):
    steps, zeros = draw.between(0.02, 0.03, n), np.full(n, _ZERO)
    yield microsoft("QuantizeLinear", draw.normal(n, n), steps, zeros, axis=(0, 1))
    yield microsoft("DequantizeLinear", draw.levels(n, n), steps, zeros, axis=(0, 1)).but(nan_in=1)
    x, y = ((draw.levels(b, 3, n, 4), _STEP, _ZERO) for _ in range(2))
    out, fraction = (scalar(0.0371), _ZERO), (scalar(1 / 256), scalar(0, np.uint8))
    yield from (microsoft(name, *x, *y, *out) for name in ("QLinearAdd", "QLinearMul"))
    yield microsoft("QLinearWhere", draw.normal(b, 3, n, 4) > 0, *x, *y, *out)
    yield microsoft("QLinearConcat", *out, *x, *y, axis=(1, 2)).but(nan_in=None)
    yield microsoft("QLinearLeakyRelu", *x, *out, alpha=(0.1, 0.11))
    yield microsoft("QLinearSigmoid", *x, *fraction)
    yield microsoft("QLinearSoftmax", *x, *fraction, opset=13, axis=(-1, 1))
    window = {"kernel_shape": [2, 2], "pads": _PADS}
    yield microsoft("QLinearAveragePool", *x, *out, count_include_pad=(0, 1), **window)
    yield microsoft("QLinearGlobalAveragePool", *x, *out, channels_last=(0, 1))
    yield microsoft("QLinearReduceMean", *x, *out, axes=([1], [3]), keepdims=(1, 0))
    weights = draw.weight_levels(2, 4, 2, 2), _STEP, _NO_OFFSET
    yield microsoft("QLinearConv", *x, *weights, scalar(0.171), _ZERO, channels_last=1, **window)
    yield microsoft("NhwcMaxPool", x[0], **window)
