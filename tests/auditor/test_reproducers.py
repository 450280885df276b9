"""Reproducers, with their scripts really run."""

import functools
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import leantensor as lt
from leantensor.auditor.report.data import Culprit
from leantensor.auditor.report.reproducers import write_reproducers
from leantensor.formats.onnx import reproducers
from leantensor.formats.onnx.subject import OnnxEvidence
from leantensor.graph.loader import load_graph
from leantensor.graph.pieces import cut
from tests.backends.programs import WEB, command, needs_web
from tests.graph.building import dense_layer, model, node, tensor

CASES = Path(__file__).parents[1] / "data" / "audit-cases"
ORT, OPENVINO = "onnxruntime:optimize=off,threads=1", "openvino:precision=f32,threads=1"


def run_script(folder):
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert not re.search("(import|from) leantensor", (folder / "reproduce.py").read_text())
    done = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, done.stdout


@functools.cache
def clean_report():
    return lt.audit(dense_layer(), backend="numpy")


def report_on(operator, x, expected, got, backend="exact", name="n", kind="op"):
    graph = load_graph(
        model(
            [node(operator[0], ["../x:0"], ["y/\n"], **operator[1])], [tensor("../x:0")], ["y/\n"]
        )
    )
    feeds = {"../x:0": x}
    results = None if got is None else {"y/\n": got}
    evidence = OnnxEvidence(
        {"y/\n": expected}, results, cut(graph, graph.nodes, feeds), feeds, backend
    )
    culprit = Culprit(nodes=[name], kind=kind, op_types=["Op"], shapes="", error=1, message=name)
    return replace(clean_report(), culprits=[culprit], _evidence=[evidence])


@pytest.mark.parametrize(
    "name",
    [
        "ort_maxpool_same_dilated",
        "ort_int_div_mul",
        "ort_layernorm_keepdims0",
        "ov_int64_add",
        "ov_softmax_keepdims0",
        "fp16_mask_times_inf",
        "int8_scale_saturates",
    ],
)
def test_real_faults_show(name, tmp_path):
    case, original = CASES / name, CASES / name / "original.onnx"
    backend = json.loads((case / "case.json").read_text())["backend"]
    report = lt.audit(
        case / "model.onnx",
        case / "inputs.npz",
        backend=backend,
        original=original if original.exists() else None,
    )
    folder = write_reproducers(report, tmp_path).folders[0]
    status, out = run_script(folder)
    assert (status, "expected" in out) == (1, True)
    if name == "ort_int_div_mul":  # Without the fusion, the same files pass.
        evidence = replace(report._evidence[0], backend=ORT)
        fixed = write_reproducers(replace(report, _evidence=[evidence]), tmp_path)
        assert run_script(fixed.folders[0])[0] == 0


HALVES = np.array([0.5, -2, 3], np.float32)
BFLOAT16, FLOAT8 = HALVES.astype(ml_dtypes.bfloat16), HALVES.astype(ml_dtypes.float8_e4m3fn)
WORDS = np.array(["a", "ü"], object)


@pytest.mark.parametrize(
    ("backend", "operator", "x", "y"),
    [
        (ORT, ("Cast", {"to": onnx.TensorProto.FLOAT8E4M3FN}), BFLOAT16, FLOAT8),
        (ORT, ("Identity", {}), WORDS, WORDS),
        (ORT, ("Identity", {}), [HALVES, HALVES[:1]], [HALVES, HALVES[:1]]),
        (OPENVINO, ("Cast", {"to": onnx.TensorProto.BFLOAT16}), FLOAT8, BFLOAT16),
        (OPENVINO, ("Neg", {}), np.array(2, np.float32), np.array(-2, np.float32)),
    ],
)
def test_a_right_runtime_passes_with_any_type(backend, operator, x, y, tmp_path):
    (folder,) = write_reproducers(report_on(operator, x, y, y, backend), tmp_path).folders
    status, out = run_script(folder)
    assert (status, out.splitlines()[-1]) == (0, r"'y/\n': as expected")


def test_a_fault_of_the_builtin_backend_is_held_to_onnx_reference(tmp_path):
    report = report_on(("Neg", {}), HALVES, -HALVES, -HALVES * 1.0001, "numpy")
    assert run_script(write_reproducers(report, tmp_path).folders[0])[0] == 1


def test_after_a_crash_there_is_no_actual_output(tmp_path):
    report = report_on(("Neg", {}), HALVES, -HALVES, None)
    (folder,) = write_reproducers(report, tmp_path).folders
    assert not list(folder.glob("actual*"))
    assert run_script(folder)[0] == 0


@pytest.mark.parametrize("name", ["../../up", "/", "\0\n'''", "x" * 999, "名前"])
def test_names_are_safe_and_nothing_is_overwritten(name, tmp_path):
    report = report_on(("Neg", {}), HALVES, -HALVES, HALVES, name=name)
    (first,) = write_reproducers(report, tmp_path).folders
    (first / "README.txt").write_text("mine")
    (second,) = write_reproducers(report, tmp_path).folders
    assert sorted(tmp_path.iterdir()) == [first, second]
    assert (first / "README.txt").read_text() == "mine"


def test_an_interrupt_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(reproducers, "_script", interrupt)
    report = report_on(("Neg", {}), HALVES, -HALVES, HALVES)
    with pytest.raises(KeyboardInterrupt):
        write_reproducers(report, tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert write_reproducers(replace(report, _evidence=[None]), tmp_path).skipped


def write_one(folder, *arguments, **options):
    (written,) = write_reproducers(report_on(*arguments, **options), folder).folders
    return written


@pytest.mark.parametrize("spec", ["opencv", "tract", pytest.param(WEB, marks=needs_web), "command"])
def test_each_runtime_is_run_by_its_own_lines(spec, tmp_path):
    spec = command(tmp_path) if spec == "command" else spec
    assert run_script(write_one(tmp_path, ("Neg", {}), HALVES, -HALVES, HALVES, spec))[0] == 0
    assert run_script(write_one(tmp_path, ("Abs", {}), HALVES, -HALVES, HALVES, spec))[0] == 1


def test_the_fusion_bug_of_opencv_shows(tmp_path):
    case = CASES / "ort_layernorm_keepdims0"
    report = lt.audit(case / "model.onnx", case / "inputs.npz", backend="opencv")
    (culprit,) = report.culprits
    assert (culprit.kind, {"n3", "n4", "n5"} <= set(culprit.nodes)) == ("fusion", True)
    assert run_script(write_reproducers(report, tmp_path).folders[0])[0] == 1


@pytest.mark.parametrize("got", [HALVES, None], ids=["wrong", "crashed"])
@pytest.mark.parametrize("damaged", ["model.onnx", "input_0.pb", "expected_0.pb"])
def test_trouble_of_its_own_is_not_the_fault(damaged, got, tmp_path):
    folder = write_one(tmp_path, ("Abs", {}), HALVES, -HALVES, got, ORT)
    (folder / damaged).write_bytes(b"\xff" * 9)
    done = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    ("operator", "got", "backend", "status"),
    [
        ("Not", None, ORT, 1),  # It refused then, and refuses now.
        ("Not", HALVES, ORT, 2),
        ("Neg", None, "onnxruntime:provider=CUDA", 2),
        ("Neg", None, "some_function", 2),
    ],
)
def test_an_exception_counts_only_if_it_was_the_fault(operator, got, backend, status, tmp_path):
    folder = write_one(tmp_path, (operator, {}), HALVES, -HALVES, got, backend)
    done = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True)
    assert done.returncode == status


def test_a_script_for_another_environment_does_without_onnx(tmp_path):
    x = np.arange(300, dtype=np.int16).reshape(150, 2) - 1
    folder = write_one(tmp_path, ("Abs", {}), x, x, abs(x), f"onnxruntime:python={sys.executable}")
    assert "import onnx\n" not in (folder / "reproduce.py").read_text()
    status, out = run_script(folder)
    assert (status, "1 of 300 elements differ; at [0, 0] got 1, expected -1" in out) == (1, True)
