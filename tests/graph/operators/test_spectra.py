"""The phase of a spectrum jumps by 2π where a part that should be zero is rounded."""

import numpy as np
import pytest

import leantensor as lt
from tests.graph.building import model, node, tensor
from tests.graph.operators.microsoft.checking import judged
from tests.graph.operators.nodes import bound, normal, runtime


def phases():
    """atan2, as PyTorch exports it, of frames whose length is no power of two."""
    # In a short model the audit could simply follow the runtime's own results.
    nodes = [node("Neg", [f"x{index or ''}"], [f"x{index + 1}"]) for index in range(100)]
    nodes += [
        node("STFT", ["x100", "step", "window"], ["spectrum"], name="stft"),
        node("Gather", ["spectrum", "first"], ["real"], axis=3),
        node("Gather", ["spectrum", "second"], ["imaginary"], axis=3),
        node("Div", ["imaginary", "real"], ["slope"]),
        node("Atan", ["slope"], ["angle"]),
        node("Add", ["angle", "pi"], ["above"]),
        node("Sub", ["angle", "pi"], ["below"]),
        node("Greater", ["imaginary", "zero"], ["is_above"]),
        node("Where", ["is_above", "above", "below"], ["turned"]),
        node("Less", ["real", "zero"], ["is_left"]),
        node("Where", ["is_left", "turned", "angle"], ["phase"]),
        node("Conv", ["phase", "mixer"], ["y"]),
    ]
    weights = {"step": 5, "first": 0, "second": 1, "pi": np.float32(np.pi), "zero": np.float32(0)}
    weights |= {"window": np.float32(np.hanning(21)[:20]), "mixer": normal(8, 97, 3)}
    return model(nodes, [tensor("x", [1, 500, 1])], ["y"], weights)


def test_the_jumps_are_put_down_to_rounding():
    report = lt.audit(phases(), {"x": normal(1, 500, 1)}, backend="onnxruntime")
    assert report.verdict == "clean"
    assert report.outputs[0].error > 0.1
    assert any("sensitive to rounding" in note for note in report.notes)


@pytest.mark.parametrize(("leak", "is_right"), [(0, True), (1e-4, False)])
def test_a_small_fault_in_a_real_bin_is_still_caught(leak, is_right):
    inputs = [normal(1, 500, 1), np.array(5), np.float32(np.hanning(21)[:20])]
    (spectrum,) = runtime("STFT", inputs)
    spectrum[:, :, 0, 1] += leak
    assert judged(bound("STFT", inputs), inputs, [spectrum]).is_right == is_right
