"""Qualcomm's plug-in, whose backend for the NPU has an emulator for x86-64."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import leantensor as lt
from leantensor.backends.runner import Runner
from leantensor.graph.loader import load_graph

QNN = "onnxruntime:plugin=onnxruntime_qnn,provider=QNN,provider.backend_type=htp"
X = {"x": np.float32([[1, 2], [-3, 0.5]])}


def model_with(operator):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        g (float[2, 2] x) => (float[2, 2] y)
        <float[2, 2] w = {{1, 2, 3, 4}}, float[2] b = {{1, 2}}> {{
            [product] p = MatMul(x, w)
            [bias] q = Add(p, b)
            [other] r = {operator}(q)
            [sum] y = Add(r, x)
        }}""")


def test_each_node_is_placed_though_some_are_fused():
    with Runner(QNN) as runner:
        runner.run(load_graph(model_with("Hardmax")), X)
    assert runner.providers == {"product": "QNN", "bias": "QNN", "other": "CPU", "sum": "QNN"}


@pytest.mark.parametrize(("operator", "unchecked"), [("Relu", []), ("Hardmax", ["other"])])
def test_strict_passes_only_if_the_plug_in_ran_every_node(operator, unchecked):
    report = lt.audit(model_with(operator), X, backend=QNN, strict=True)
    assert [x.name for x in report.unchecked] == unchecked
    assert report.ok == (not unchecked)
    assert [x.name for x in report.nodes if x.provider != "QNN"] == unchecked


def test_a_reproducer_loads_the_plug_in_without_leantensor(tmp_path):
    case = Path(__file__).parents[2] / "data" / "audit-cases" / "ort_maxpool_same_dilated"
    lt.audit(case / "model.onnx", case / "inputs.npz", backend=QNN).write_reproducers(tmp_path)
    script = min(tmp_path.rglob("reproduce.py"))
    assert subprocess.run([sys.executable, script], timeout=120).returncode == 1  # 2 if it cannot
