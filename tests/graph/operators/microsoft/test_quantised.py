"""Operators on quantised tensors, against dequantising, computing in float64 and quantising."""

import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi._pybind_state import quantize_matmul_bnb4

from leantensor.graph.operators.standard import matrices
from leantensor.program.manner import Manner, computing
from tests.graph.operators.microsoft.checking import (
    BYTES,
    FLAGS,
    SIZES,
    assert_allowed,
    check,
    fused,
    judged,
    levels,
    maybe,
    noise,
    standard,
    steps,
    wide,
)
from tests.graph.operators.nodes import MICROSOFT, normal, ours, runtime

BITS = st.sampled_from([2, 4, 8])


def quantised(draw, dtype, *shape, bits=8, scales=()):
    return [levels(draw, dtype, *shape, bits=bits), *grid(draw, dtype, *scales, bits=bits)]


def grid(draw, dtype, *shape, bits=8, size=0.02):
    return [steps(draw, *shape, size=size), levels(draw, dtype, *shape, bits=bits)]


def real(triple, **attributes):
    return standard("DequantizeLinear", *triple, **attributes)


def check_levels(op_type, inputs, unfused, output, *, on_runtime=True, **attributes):
    """The runtime may differ only where a near-tie could go either way."""
    operator, sides = fused(op_type, inputs, **attributes), []
    for lean in (-1e-30, 1e-30):
        with computing(Manner(lean=lean)):
            sides.append(operator.run(inputs)[0])
    assert np.abs(sides[1].astype(int) - sides[0]).max() <= 1
    others = [operator.run(inputs)[0], standard("QuantizeLinear", unfused, *output)]
    others += runtime(op_type, inputs, domain=MICROSOFT, **attributes) if on_runtime else []
    for other in others:
        np.testing.assert_array_equal(np.clip(other, *sides), other, strict=True)
        assert other.dtype == sides[0].dtype


def pack(values, bits):
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % (8 // bits))])
    return np.uint8(sum(values[..., i :: 8 // bits] << (i * bits) for i in range(8 // bits)))


@given(st.data(), BYTES, st.sampled_from(["Add", "Mul"]), st.sampled_from([(), (64,), (64, 64)]))
def test_binary(data, dtype, op_type, shape):
    a, b = quantised(data.draw, dtype, 64, 64), quantised(data.draw, dtype, *shape)
    output = grid(data.draw, dtype)
    check_levels(f"QLinear{op_type}", a + b + output, standard(op_type, real(a), real(b)), output)


@given(st.data(), BYTES)
def test_unary(data, dtype):
    x, output = quantised(data.draw, dtype, 40, 50), grid(data.draw, dtype, size=0.005)
    check_levels("QLinearSigmoid", x + output, standard("Sigmoid", real(x)), output)
    check_levels("QLinearLeakyRelu", x + output, standard("LeakyRelu", real(x)), output)
    leaky = standard("LeakyRelu", real(x), alpha=0.3)
    check_levels("QLinearLeakyRelu", x + output, leaky, output, alpha=0.3)


@given(st.data(), BYTES, st.sampled_from([11, 13]), st.integers(-3, 2))
def test_softmax(data, dtype, opset, axis):
    x = quantised(data.draw, dtype, 3, 4, 5)
    output = [np.array(2**-8, np.float32), np.array(np.iinfo(dtype).min, dtype)]
    expected = standard("Softmax", real(x), opset=opset, axis=axis)
    check_levels("QLinearSoftmax", x + output, expected, output, axis=axis, opset_=opset)


@given(st.data(), BYTES, st.integers(-2, 1))
def test_selecting(data, dtype, axis):
    a, b = quantised(data.draw, dtype, 6, 7), quantised(data.draw, dtype, 6, 7)
    output, condition = grid(data.draw, dtype), noise(data.draw, 7) > 0
    joined = np.concatenate([real(a), real(b)], axis)
    check_levels("QLinearConcat", output + a + b, joined, output, axis=axis)
    chosen = np.where(condition, real(a), real(b))
    check_levels("QLinearWhere", [condition, *a, *b, *output], chosen, output)


def laid_out(x, channels_last):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if channels_last else x


@given(st.data(), BYTES, FLAGS, FLAGS, FLAGS)
def test_pooling(data, dtype, last, count_include_pad, keepdims):
    x, output = quantised(data.draw, dtype, 2, 5, 7, 6), grid(data.draw, dtype)
    inputs = [laid_out(x[0], last), *x[1:], *output]
    window = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
    maxima = laid_out(standard("MaxPool", x[0], **window), True)
    check("NhwcMaxPool", [laid_out(x[0], True)], [maxima], **window)
    window["count_include_pad"] = count_include_pad
    expected = laid_out(standard("AveragePool", real(x), **window), last)
    check_levels("QLinearAveragePool", inputs, expected, output, channels_last=last, **window)
    expected = laid_out(standard("GlobalAveragePool", real(x)), last)
    check_levels("QLinearGlobalAveragePool", inputs, expected, output, channels_last=last)
    expected = real(x).mean((1, 3), keepdims=bool(keepdims))
    options = {"axes": [1, -1], "keepdims": keepdims, "on_runtime": False}
    check_levels("QLinearReduceMean", x + output, expected, output, **options)


# Weights have 7 bits, because CPUs without VNNI saturate sums of full 8-bit products.
@given(st.data(), BYTES, FLAGS)
def test_convolution(data, dtype, last):
    x, output = quantised(data.draw, np.uint8, 2, 4, 5, 6), grid(data.draw, np.uint8, size=0.2)
    weights = quantised(data.draw, dtype, 6, 2, 3, 2, bits=7)
    window = {"group": 2, "pads": [1, 0, 0, 1]}
    expected = laid_out(standard("Conv", real(x), real(weights), **window), last)
    inputs = [laid_out(x[0], last), *x[1:], *weights, *output]
    check_levels("QLinearConv", inputs, expected, output, channels_last=last, **window)


@given(st.data(), st.sampled_from([np.uint8, np.int8, np.uint16, np.int16]), st.integers(0, 2))
def test_quantising_and_dequantising(data, dtype, axis):
    x, options = noise(data.draw, 4, 4), {"axis": axis} if axis < 2 else {}
    output = grid(data.draw, dtype, *[4] * len(options))
    expected = ours("QuantizeLinear", [x, *output], **options)
    check("QuantizeLinear", [x, *output], expected, **options)
    check("DequantizeLinear", expected + output, [real(expected + output, **options)], **options)


@given(st.data(), BYTES, st.booleans(), FLAGS, FLAGS)
def test_integer_products(data, dtype, per_column, trans_a, trans_b):
    draw = data.draw
    a, b = (
        quantised(draw, np.uint8, 5, 9),
        quantised(draw, dtype, 9, 6, bits=7, scales=[6] * per_column),
    )
    bias = maybe(draw, noise(draw, 6))
    shift = 0 if bias is None else bias
    inputs = [a[0], b[0], a[1], b[1], a[2], b[2], bias]
    check("MatMulIntegerToFloat", inputs, [real(a) @ real(b) + shift])

    x = noise(draw, 2, 5, 9)
    rounded = real(ours("DynamicQuantizeLinear", [x], outputs=3))
    check("DynamicQuantizeMatMul", [x, *b, bias], [rounded @ real(b) + shift], within=1e-7)

    c, output = levels(draw, np.int32, 6, bits=12), grid(draw, np.uint8, size=0.1)
    expected = 0.5 * (real(a) @ real(b) + c * wide(a[1]) * b[1])
    a[0], b[0] = (x.T.copy() if flag else x for x, flag in ((a[0], trans_a), (b[0], trans_b)))
    options = {"alpha": 0.5, "transA": trans_a, "transB": trans_b}
    check("QGemm", [*a, *b, c], [expected], within=1e-7, **options)
    check_levels("QGemm", [*a, *b, c, *output], expected, output, **options)


@given(st.data(), st.sampled_from(["forward", "reverse", "bidirectional"]), BYTES, st.booleans())
def test_quantised_lstm(data, direction, dtype, per_gate):
    draw, count = data.draw, 1 + (direction == "bidirectional")
    stored, grids, weights = [], [], []
    for depth in (6, 3):
        stored.append(levels(draw, dtype, count, depth, 12, bits=7))
        shape = (count, 12) if per_gate else (count,)
        grids += [steps(draw, *shape, size=0.005), np.full(shape, 64 * (dtype == np.uint8), dtype)]
        scale, zero = (np.float64(x).reshape(count, 1, -1) for x in grids[-2:])
        weights.append(((stored[-1] - zero) * scale).mT)
    x, rest = noise(draw, 4, 2, 6), [noise(draw, count, 24), maybe(draw, np.int32([4, 2]))]
    rest += [maybe(draw, noise(draw, *shape) / 2) for shape in [(count, 2, 3)] * 2 + [(count, 9)]]
    options = {"direction": direction, "hidden_size": 3, "outputs": 3}
    expected = ours("LSTM", [wide(x), *weights, *map(wide, rest)], **options)
    inputs = [x, *stored, *rest, *grids]
    operator = fused("DynamicQuantizeLSTM", inputs, **options)
    for got, unquantised in zip(operator.run_exact(inputs), expected, strict=True):
        np.testing.assert_allclose(got, unquantised, atol=0.05)
    theirs = runtime("DynamicQuantizeLSTM", inputs, domain=MICROSOFT, **options)
    assert judged(operator, inputs, theirs).is_right
    if rest[1] is None:  # The runtime's scales also see what it keeps for a finished sequence.
        assert_allowed(operator, inputs, operator.run_exact(inputs), theirs, 3e-5)


@given(st.data(), BITS, st.sampled_from([16, 32]), st.integers(1, 100), SIZES, st.integers(0, 2))
@settings(max_examples=100)
def test_n_bit_product(data, bits, block_size, depth, width, zero_form):
    draw, blocks = data.draw, -(-depth // block_size)
    codes = levels(draw, np.uint8, width, blocks, block_size, bits=bits)
    scales, zeros = grid(draw, np.uint8, width, blocks, bits=bits)
    zeros = [np.full_like(zeros, 2 ** (bits - 1)), zeros, np.float32(zeros + 0.25)][zero_form]
    groups = np.arange(blocks * block_size, dtype=np.int32) // block_size
    is_reordered = bits == 4 and depth % block_size == 0 and draw(st.booleans())
    groups = groups[::-1].copy() if is_reordered else groups
    weights = (codes.reshape(width, -1) - np.float64(zeros)[:, groups]) * scales[:, groups]
    a, bias = noise(draw, 2, 3, depth), maybe(draw, noise(draw, width))
    expected = a @ weights[:, :depth].T + (0 if bias is None else bias)
    stored = [pack(codes, bits), scales, pack(zeros, bits) if zero_form == 1 else zeros]
    inputs = [
        a,
        *stored[:2],
        stored[2] if zero_form else None,
        groups if is_reordered else None,
        bias,
    ]
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": block_size}
    with mock.patch.object(matrices, "BLOCK_ELEMENTS", draw(st.sampled_from([1, 100, 1 << 20]))):
        check(
            "MatMulNBits", inputs, [expected], on_runtime=bits == 4 or zero_form < 2, **attributes
        )


def test_n_bit_weights_are_never_unpacked_whole():
    size = 4096
    inputs = [normal(1, size), np.ones((size, 32, 64), np.uint8), normal(size, 32)]
    operator = fused("MatMulNBits", inputs, K=size, N=size, block_size=128)
    tracemalloc.start()
    operator.run_exact(inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size * size * 8 / 4


@pytest.mark.parametrize("level", range(5))
def test_only_accuracy_level_4_allows_quantised_activations(level):
    operator = fused("MatMulNBits", [0, 0, 0], K=16, N=1, block_size=16, accuracy_level=level)
    assert operator.error_model.quantises == ((0,) if level == 4 else ())


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bnb4_product(quant_type):
    weights, packed, scales = normal(7, 37), np.zeros(130, np.uint8), np.zeros(17, np.float32)
    quantize_matmul_bnb4(packed, weights, scales, 16, quant_type, 7, 37)
    options = {"K": 37, "N": 7, "block_size": 16, "quant_type": quant_type}
    identity = [np.eye(37, dtype=np.float32), packed, scales]
    (unpacked,) = fused("MatMulBnb4", identity, **options).run_wide(identity)[0]
    assert np.linalg.norm(unpacked - weights.T) < 0.12 * np.linalg.norm(weights)
    a = normal(3, 37)
    check("MatMulBnb4", [a, packed, scales], [a @ unpacked], **options)


@given(st.data(), BITS, st.sampled_from([16, 40, 48]), st.booleans())
def test_gathering_packed_rows(data, bits, width, has_zeros):
    codes = levels(data.draw, np.uint8, 5, width, bits=bits)
    scales, zeros = grid(data.draw, np.uint8, 5, -(-width // 16), bits=bits)
    zeros = zeros if has_zeros else np.full_like(zeros, 2 ** (bits - 1))
    table = real([codes, scales, zeros], block_size=16)
    indices = np.array([[4, -5, 5], [0, -1, -6]])
    expected = table[indices % 5] * ((indices >= -5) & (indices < 5))[..., None]
    inputs = [pack(codes, bits), indices, scales, pack(zeros, bits) if has_zeros else None]
    check("GatherBlockQuantized", inputs, [expected], bits=bits, block_size=16)


@given(st.data(), st.integers(-3, 2), st.integers(-3, 2), st.sampled_from(["int4", "uint4"]))
def test_gathering_along_any_axis(data, axis, blocked, name):
    shape, dtype = [20, 17, 18], getattr(ml_dtypes, name)
    byte = np.int8 if name == "int4" else np.uint8
    codes = levels(data.draw, byte, *shape, bits=4).astype(dtype)
    shape[blocked] = 2
    scales, zeros = grid(data.draw, byte, *shape, bits=4)
    zeros, indices = maybe(data.draw, zeros.astype(dtype)), np.array([[16, -1, 3]])
    expected = np.take(real([codes, scales, zeros], axis=blocked, block_size=16), indices, axis)
    options = {"gather_axis": axis, "quantize_axis": blocked, "block_size": 16}
    check("GatherBlockQuantized", [codes, indices, scales, zeros], [expected], **options)
