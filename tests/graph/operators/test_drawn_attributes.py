"""Operators with many attributes, against torch in float64 and ONNX Runtime."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from leantensor.graph.operators.standard import convolution
from tests.graph.operators.nodes import assert_agrees_with_runtime, int64, normal, ours

AUTO_PADS = st.sampled_from(["VALID", "SAME_UPPER", "SAME_LOWER"])


def integers(count, low, high):
    return st.lists(st.integers(low, high), min_size=count, max_size=count)


@st.composite
def windows(draw, dilated=True):
    """Spatial lengths, and the attributes of a window that fits them."""
    rank = draw(st.integers(1, 3))
    kernel, strides = draw(integers(rank, 1, 3)), draw(integers(rank, 1, 3))
    dilations = draw(integers(rank, 1, 2 if dilated else 1))
    lengths = [
        (k - 1) * d + draw(st.integers(1, 6)) for k, d in zip(kernel, dilations, strict=True)
    ]
    pads = [draw(st.integers(0, k - 1)) for k in kernel * 2]
    return lengths, {
        "kernel_shape": kernel,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
    }


@given(windows(), integers(4, 1, 3), st.sampled_from([1, 300, 1 << 20]))
def test_conv(window, sizes, block):
    (lengths, attributes), (samples, group, inner, outer) = window, sizes
    rank, pads = len(lengths), attributes["pads"]
    x = normal(samples, group * inner, *lengths, dtype=float)
    weights = normal(group * outer, inner, *attributes["kernel_shape"], dtype=float)
    bias = normal(group * outer, dtype=float)
    with mock.patch.object(convolution, "BLOCK_ELEMENTS", block):
        (actual,) = ours("Conv", [x, weights, bias], group=group, **attributes)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    expected = getattr(functional, f"conv{rank}d")(
        *map(torch.tensor, (padded, weights, bias)),
        stride=attributes["strides"],
        dilation=attributes["dilations"],
        groups=group,
    )
    np.testing.assert_allclose(actual, expected.numpy(), atol=1e-12, strict=True)


@given(windows(), integers(4, 1, 3), st.sampled_from(["pads", "shape", "auto"]), st.data())
def test_conv_transpose(window, sizes, padding, data):
    (lengths, attributes), (samples, group, inner, outer) = window, sizes
    lengths = [length + 2 for length in lengths]
    kernel, strides = attributes["kernel_shape"], attributes["strides"]
    if padding == "pads":
        attributes["output_padding"] = [data.draw(st.integers(0, s - 1)) for s in strides]
    else:
        del attributes["pads"]
    if padding == "shape":
        attributes["output_shape"] = [
            (n - 1) * s + 1 for n, s in zip(lengths, strides, strict=True)
        ]
    if padding == "auto":
        attributes["strides"] = list(map(min, kernel, strides))
        attributes["auto_pad"] = data.draw(AUTO_PADS)
    x, weights = normal(samples, group * inner, *lengths), normal(group * inner, outer, *kernel)
    inputs = [x, weights, normal(group * outer)]
    assert_agrees_with_runtime("ConvTranspose", inputs, 11, group=group, **attributes)


@given(windows(), st.integers(0, 1), st.integers(0, 1))
def test_max_pool(window, ceil_mode, storage_order):
    lengths, attributes = window
    x = np.round(normal(2, 2, *lengths))  # With ties.
    attributes |= {"ceil_mode": ceil_mode, "storage_order": storage_order}
    assert_agrees_with_runtime("MaxPool", [x], outputs=2, **attributes)


@given(windows(), st.integers(0, 1), st.integers(0, 1))
def test_average_pool(window, ceil_mode, count_include_pad):
    lengths, attributes = window
    attributes |= {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}
    assert_agrees_with_runtime("AveragePool", [normal(2, 2, *lengths)], **attributes)


@given(windows(dilated=False), AUTO_PADS, st.sampled_from(["Conv", "MaxPool", "AveragePool"]))
def test_auto_pad(window, auto_pad, op_type):
    lengths, attributes = window
    kernel = attributes["kernel_shape"]
    strides = list(map(min, kernel, attributes["strides"]))
    inputs = [normal(1, 2, *lengths), *([normal(3, 2, *kernel)] if op_type == "Conv" else [])]
    assert_agrees_with_runtime(
        op_type, inputs, 11, auto_pad=auto_pad, kernel_shape=kernel, strides=strides
    )


@given(windows(), integers(4, 0, 255), st.integers(1, 2))
def test_conv_integer(window, values, group):
    lengths, attributes = window
    generator = np.random.default_rng(values)
    x = generator.integers(0, 256, (1, 40 * group, *lengths), np.uint8)
    weights = generator.integers(0, 256, (2, 40, *attributes["kernel_shape"]), np.uint8)
    zeros = [np.array(value, np.uint8) for value in values[:2]]
    (actual,) = ours("ConvInteger", [x, weights, *zeros], group=group, **attributes)
    centred = [x.astype(float) - zeros[0], weights.astype(float) - zeros[1]]
    (expected,) = ours("Conv", centred, group=group, **attributes)
    np.testing.assert_array_equal(actual, expected.astype(np.int32), strict=True)


TRANSFORMATIONS = st.sampled_from(
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
SCALES = st.lists(st.sampled_from([0.25, 0.5, 0.75, 1.5, 2, 3]), min_size=2, max_size=2)


@given(integers(2, 4, 9), SCALES, TRANSFORMATIONS, st.sampled_from(["linear", "cubic"]), st.data())
def test_resize_interpolating(lengths, scales, transformation, mode, data):
    assert_agrees_with_runtime(
        "Resize",
        [normal(1, 2, *lengths), None, np.float32([1, 1, *scales])],
        coordinate_transformation_mode=transformation,
        cubic_coeff_a=data.draw(st.sampled_from([-0.5, -0.75])),
        exclude_outside=data.draw(st.integers(0, 1)) if mode == "cubic" else 0,
        mode=mode,
    )


@given(
    integers(2, 4, 9),
    SCALES,
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric"]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
)
def test_resize_nearest(lengths, scales, transformation, nearest_mode):
    assert_agrees_with_runtime(
        "Resize",
        [normal(1, 2, *lengths), None, np.float32([1, 1, *scales])],
        coordinate_transformation_mode=transformation,
        nearest_mode=nearest_mode,
    )


@given(integers(2, 2, 20), integers(2, 2, 20), st.sampled_from(["linear", "cubic"]))
def test_resize_antialias(lengths, sizes, mode):
    x = normal(1, 2, *lengths, dtype=float)
    inputs = [x, None, None, int64(*sizes)]
    (actual,) = ours(
        "Resize", inputs, antialias=1, axes=[2, 3], cubic_coeff_a=-0.5, exclude_outside=1, mode=mode
    )
    expected = functional.interpolate(torch.tensor(x), sizes, mode=f"bi{mode}", antialias=True)
    np.testing.assert_allclose(actual, expected.numpy(), atol=1e-12, strict=True)


@given(integers(2, -8, 8), st.sampled_from([-3, -1, 1, 2]), st.integers(-2, 1), st.integers(0, 5))
def test_slice(bounds, step, axis, length):
    inputs = [normal(length, 4), *(int64(value) for value in (*bounds, axis, step))]
    assert_agrees_with_runtime("Slice", inputs)


@given(integers(4, -1, 2), st.sampled_from(["constant", "edge", "reflect", "wrap"]))
def test_pad(pads, mode):
    assume(mode != "wrap" or min(pads) >= 0)  # ONNX does not say what is wrapped after a crop.
    inputs = [normal(5, 6), int64(*pads), np.array(7, np.float32)]
    assert_agrees_with_runtime("Pad", inputs, mode=mode)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "lengths"),
    [("nearest", (4, 5)), ("bilinear", (1, 5)), ("bilinear", (3, 4, 5)), ("bicubic", (4, 5))],
)
def test_grid_sample(mode, lengths, padding, align_corners):
    x = normal(2, 3, *lengths, dtype=float)
    grid = 2 * normal(2, *[6] * len(lengths), len(lengths), dtype=float)
    (actual,) = ours(
        "GridSample",
        [x, grid],
        align_corners=align_corners,
        mode=mode.removeprefix("bi"),
        padding_mode=padding,
    )
    expected = functional.grid_sample(
        torch.tensor(x), torch.tensor(grid), mode, padding, bool(align_corners)
    )
    np.testing.assert_allclose(actual, expected.numpy(), atol=1e-12, strict=True)


@given(st.sampled_from(["RNN", "GRU", "LSTM"]), integers(4, 0, 1), integers(3, 1, 5), st.data())
def test_recurrent(op_type, switches, lengths, data):
    direction = data.draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    count = 2 if direction == "bidirectional" else 1
    gates = 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type]
    inputs = [normal(5, 3, 2), normal(count, gates, 2), normal(count, gates, 4)]
    inputs += [normal(count, 2 * gates), np.int32(lengths), normal(count, 3, 4)]
    attributes = {"direction": direction, "hidden_size": 4, "outputs": 2}
    if switches[0]:
        attributes["clip"] = 0.8
    if switches[1]:
        names = {"RNN": [], "GRU": ["Softsign"], "LSTM": ["Softsign", "Tanh"]}[op_type]
        attributes["activations"] = ["HardSigmoid", *names] * count
        attributes |= {"activation_alpha": [0.3] * count, "activation_beta": [0.4] * count}
    if op_type == "GRU":
        attributes["linear_before_reset"] = switches[2]
    if op_type == "LSTM":
        inputs += [normal(count, 3, 4, seed=1), normal(count, 12) if switches[3] else None]
        attributes |= {"input_forget": switches[2], "outputs": 3}
    assert_agrees_with_runtime(op_type, inputs, 14, **attributes)
