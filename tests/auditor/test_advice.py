"""Advice is chosen by the checks' own words, so each kind is tried on a real fault."""

import itertools
from pathlib import Path

import numpy as np
import pytest

import leantensor as lt
from tests.auditor.planting import normal, replacing
from tests.graph.building import model, node, tensor

CASES = Path(__file__).parents[1] / "data" / "audit-cases"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("fp16_overflow_without_original", "Keep it in float32"),
        ("fp16_mask_times_inf", "largest finite value"),
        ("int8_scale_saturates", "Calibrate again"),
        ("nbits_scales_negated", "scales"),
        ("model_baked_reshape", "that axis dynamic"),
        ("export_other_activation", "Compare its operator"),
        ("ort_maxpool_same_dilated", "report it to the runtime"),
    ],
)
def test_advice_fits_the_case(case, words):
    original = next((CASES / case).glob("original.onnx"), None)
    report = lt.audit(CASES / case / "model.onnx", CASES / case / "inputs.npz", original=original)
    assert words in report.culprits[0].advice


def test_an_overflowing_pow_is_not_told_to_check_its_weights():
    def square(dtype):
        nodes = [node("Pow", ["x", "two"], ["a"], name="pow"), node("Sqrt", ["a"], ["y"])]
        return model(nodes, [tensor("x", [8], dtype)], ["y"], {"two": np.array(2, dtype)})

    feeds = {"x": np.arange(8, dtype=np.float32) * 100}
    report = lt.audit(square(np.float16), feeds, original=square(np.float32), backend="numpy")
    assert "Keep it in float32" in report.culprits[0].advice


def test_a_changed_weight_is_named_whatever_its_name_says():
    def scaled(factor):
        weights = {"overflows": normal(4, 4) * np.float32(factor)}
        return model(
            [node("MatMul", ["x", "overflows"], ["y"])], [tensor("x", [4])], ["y"], weights
        )

    (culprit,) = lt.audit(scaled(2), original=scaled(1), backend="numpy").culprits
    assert "its weight 'overflows' is not the original's" in culprit.message
    assert "same checkpoint" in culprit.advice


def test_a_race_is_told_to_use_one_thread():
    runs = itertools.count()
    backend = replacing("Sin", lambda _, x: [x[0] + np.float32(next(runs) % 3 == 2)])
    sine = model([node("Sin", ["x"], ["y"])], [tensor("x", [4])], ["y"])
    assert "threads=1" in lt.audit(sine, backend=backend).culprits[0].advice
