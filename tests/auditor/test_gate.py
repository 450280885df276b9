"""`expected`, `max_error`, `strict` and `time_limit`."""

import ctypes
import json
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from polygraphy.comparator import IterationResult, RunResults
from safetensors.numpy import save_file

import leantensor as lt
from tests.auditor.planting import blamed, change, editing, fuses, normal, replacing
from tests.backends.sabotaging import HANG
from tests.graph.building import model, node, tensor

X = normal(64)
FEEDS, RIGHT = {"x": X}, {"y": -np.sin(X), "z": np.abs(X)}


def chain(outputs=("y", "z"), first="Sin"):
    nodes = [
        node(first, ["x"], ["a"], name="first"),
        node("Neg", ["a"], ["y"], name="second"),
        node("Abs", ["x"], ["z"], name="third"),
    ]
    return model(nodes, [tensor("x", [64])], list(outputs))


def audit(inputs=FEEDS, backend="numpy", **options):
    return lt.audit(chain(), inputs, backend=backend, **options)


def coarse_and_original():
    """A step of 1 on values near 1: nothing is at fault, and the result is far off."""
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"], name="quantise"),
        node("DequantizeLinear", ["q", "scale", "zero"], ["d"], name="dequantise"),
        node("Neg", ["d"], ["y"], name="negate"),
    ]
    weights = {"scale": np.array(1, np.float32), "zero": np.array(0, np.int8)}
    original = model([node("Neg", ["x"], ["y"], name="negate")], [tensor("x", [64])], ["y"])
    return model(nodes, [tensor("x", [64])], ["y"], weights), original


def test_max_error_holds_a_clean_conversion_to_its_original():
    copy, original = coarse_and_original()
    error = np.linalg.norm(np.rint(X) - X) / np.linalg.norm(X)
    for limit, passes in ((None, True), (error * 1.001, True), (error * 0.999, False), (0, False)):
        report = lt.audit(copy, FEEDS, original=original, backend="numpy", max_error=limit)
        assert (report.verdict, report.ok, not report.failures) == ("clean", passes, passes)
        assert json.loads(report.to_json())["ok"] is passes
    with pytest.raises(AssertionError, match=r"'y' has an error of 0.3\d? against the original"):
        report.raise_if_failed()


def test_what_was_not_measured_passes_neither_strict_nor_max_error():
    nodes = [node("RandomUniformLike", ["x"], ["y"]), node("Abs", ["x"], ["z"])]
    random = model(nodes, [tensor("x", [64])], ["y", "z"])
    assert lt.audit(random, FEEDS).ok
    assert "incomplete" in lt.audit(random, FEEDS, strict=True).failures[0]
    assert "'y' is not known" in lt.audit(random, FEEDS, max_error=10).failures[0]
    assert audit(strict=True, max_error=1e-6).ok


def test_expected_outputs_have_a_limit_by_type_or_by_max_error():
    assert audit(expected=RIGHT).ok
    assert audit(expected={"z": torch.tensor(RIGHT["z"]).half()}).ok
    assert audit(expected={"z": RIGHT["z"].tolist()}).ok
    off = {**RIGHT, "y": RIGHT["y"].astype(np.float64) / 1.001}
    report = audit(expected=off)
    assert [x.error_to_expected for x in report.outputs] == pytest.approx([1e-3, 0], rel=1e-3)
    assert (report.ok, len(report.failures)) == (False, 1)
    assert audit(expected=off, max_error=2e-3).ok
    assert not audit(expected=off, max_error=5e-4).ok
    for wrong in (RIGHT["y"][None], np.where(X > 1, np.nan, RIGHT["y"])):
        assert not audit(expected={"y": wrong}, max_error=1e9).ok


def test_each_set_of_inputs_has_its_own_expected_outputs():
    inputs, doubled = [FEEDS, {"x": 2 * X}], {"z": 2 * RIGHT["z"]}
    assert audit(inputs, expected=[RIGHT, doubled]).ok
    assert not audit(inputs, expected=[RIGHT, RIGHT]).ok


def test_expected_outputs_come_in_every_format(tmp_path):
    saved = {**RIGHT, "y": RIGHT["y"] / 2}
    np.savez(tmp_path / "both.npz", x=X, **saved)
    save_file(saved, tmp_path / "a.safetensors")
    torch.save(tuple(map(torch.tensor, saved.values())), tmp_path / "tuple.pt")
    (tmp_path / "plain.json").write_text(json.dumps({k: x.tolist() for k, x in saved.items()}))
    RunResults([("runner", [IterationResult(saved)])]).save(str(tmp_path / "polygraphy.json"))
    (onnx_set := tmp_path / "onnx" / "test_data_set_0").mkdir(parents=True)
    (tmp_path / "arrays").mkdir()
    for stem, name in (("input_0", "x"), ("output_0", "y"), ("output_1", "z")):
        value = (FEEDS | saved)[name]
        onnx.save_tensor(onnx.numpy_helper.from_array(value), onnx_set / f"{stem}.pb")
        np.save(tmp_path / "arrays" / name, value)
    for path in tmp_path.iterdir():
        errors = [x.error_to_expected for x in audit(expected=path).outputs]
        assert errors == pytest.approx([1, 0], abs=1e-6), path
    np.save(tmp_path / "any.npy", RIGHT["z"])
    assert lt.audit(chain(["z"]), FEEDS, backend="numpy", expected=tmp_path / "any.npy").ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": -1}, "max_error is -1"),
        ({"max_error": math.nan}, "max_error is nan"),
        ({"max_error": "1%"}, "max_error is '1%'"),
        ({"time_limit": 0}, "time_limit is 0"),
        ({"expected": {"Y": X, "z": X}}, "holds 'Y'"),
        ({"expected": FEEDS}, "none of the model's outputs"),
        ({"expected": [RIGHT, RIGHT]}, "1 of inputs and 2 of outputs"),
        ({"expected": 3}, "expected holds a int"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        audit(**options)


def stalling(backend, stall, at):
    """A backend that calls `stall` on the model with these outputs."""

    def run(path, feeds):
        if at([x.name for x in onnx.load(path).graph.output]):
            stall()
        return backend(path, feeds)

    return run


def is_whole(outputs):
    return outputs == ["y", "z"]


def test_the_limit_holds_inside_a_native_call_and_keeps_the_culprits():
    wrong = replacing("Sin", lambda _, results: [results[0] + 1])
    audit(backend=wrong)  # so that the kernels are compiled
    released = threading.Event()
    backend = stalling(wrong, lambda: (ctypes.CDLL(None).sleep(8), released.set()), is_whole)
    with ThreadPoolExecutor() as pool:  # where no signal can reach
        report = pool.submit(audit, backend=backend, time_limit=2).result()
    assert not released.is_set()
    assert (report.partial, blamed(report)) == (True, [("op", "first")])
    assert (
        report.notes[0]
        == "The audit is partial: its 2 s ran out while running the untouched model."
    )


def test_a_partial_audit_is_never_clean_and_its_work_ends():
    before, released, calls = set(threading.enumerate()), threading.Event(), []
    stuck = stalling(editing(lambda _: calls.append(1)), released.wait, lambda _: True)
    report = audit(backend=stuck, time_limit=0.2, expected={"y": X})
    assert (report.verdict, len(report.unchecked), report.ok) == ("incomplete", 3, False)
    assert report.failures == ["output 'y' could not be compared with the expected one"]
    released.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    assert len(calls) <= 1
    report = audit(time_limit=600)
    assert (report.verdict, report.partial) == ("clean", False)


def test_the_limit_ends_a_worker_that_hangs(sabotage):
    log = sabotage(HANG)
    for limit in (2, 6, 18):  # On a busy machine, it can pass before the worker is up.
        assert audit(backend="onnxruntime", time_limit=limit).partial
        if log.exists():
            break
    deadline = time.monotonic() + 10
    with pytest.raises(ProcessLookupError):  # noqa: PT012
        while time.monotonic() < deadline:
            os.kill(int(log.read_text().split()[0]), 0)
            time.sleep(0.05)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("time_limit", [None, 600])
def test_ctrl_c_is_raised_with_the_findings(time_limit):
    backend = stalling(editing(change("Sin", "Cos")), interrupt, is_whole)
    with pytest.raises(KeyboardInterrupt) as caught:
        audit(backend=backend, time_limit=time_limit)
    assert (caught.value.report.partial, blamed(caught.value.report)) == (True, [("op", "first")])


def test_a_wrong_output_fails_though_the_search_was_cut_short():
    def is_a_group(outputs):
        return outputs in (["y"], ["z"])

    with pytest.raises(KeyboardInterrupt) as caught:
        audit(backend=stalling(editing(fuses("Sin", "Neg", "Abs")), interrupt, is_a_group))
    assert (caught.value.report.verdict, caught.value.report.ok) == ("unexplained", False)
