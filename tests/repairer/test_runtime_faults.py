import threading
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import leantensor as lt
from leantensor.repairer.runtime import remedies, search
from tests.auditor.planting import blamed, computing, editing, fuses
from tests.repairer.models import (
    by_onnxruntime,
    by_openvino,
    by_reference,
    case,
    error,
    normal,
    operators,
    parse,
)


@pytest.mark.parametrize(
    "name",
    [
        "ort_int4_matmul_outlier",
        "ort_int_div_mul",
        "ort_layernorm_keepdims0",
        "ort_maxpool_same_dilated",
        "ort_reshape_as_shape",
        "ov_resize_antialias",
    ],
)
def test_a_case_is_right_on_its_runtime_with_default_settings(name, tmp_path):
    model, feeds, backend = case(name)
    report = lt.repair(model, feeds, output=tmp_path / "out.onnx", backend=backend)
    assert report.ok
    run, expected = by_openvino if name[:2] == "ov" else by_onnxruntime, by_reference(model, feeds)
    assert error(run(tmp_path / "out.onnx", feeds), expected) < 1e-5 < report.before.error
    assert len(operators(tmp_path / "out.onnx")) < len(operators(model)) + 20
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    if name == "ort_layernorm_keepdims0":
        (advice,) = report.advice  # Its piece is right at "basic", and the whole model is not.
        assert advice.endswith("onnxruntime:optimize=off.")
        assert error(by_onnxruntime(model, feeds, optimised=False), expected) < 1e-5


def test_a_fault_without_a_remedy_says_why(tmp_path):
    model, feeds, backend = case("ov_int64_add")
    report = lt.repair(model, feeds, output=tmp_path / "out.onnx", backend=backend)
    assert not report.ok
    assert report.remaining[0] == "n2 is not mended: no equivalent form of this Add is known"
    with pytest.raises(AssertionError, match="n2"):
        report.raise_if_failed()


def test_a_remedy_that_changes_the_result_is_refused(tmp_path, monkeypatch):
    def drop_the_dilation(site):
        del site.node.attributes["dilations"]

    monkeypatch.setattr(search, "REMEDIES", [remedies.Remedy("wrong", None, drop_the_dilation)])
    model, feeds, _ = case("ort_maxpool_same_dilated")
    report = lt.repair(model, feeds, output=tmp_path / "out.onnx")
    assert (report.ok, report.changes) == (False, [])


def test_only_the_faulty_call_of_a_function_changes(tmp_path):
    model = parse("""
        g (float[1, 2, h, w] x) => (float[1, 2, h, w] y) {
            [first] a = local.Twice(x)
            [pool] b = local.Pool(a)
            [second] y = local.Twice(b)
        }
        <domain: "local", opset_import: ["" : 18]> Twice (x) => (y) { y = Add(x, x) }
        <domain: "local", opset_import: ["" : 18]> Pool (x) => (y) {
            [max] y = MaxPool<auto_pad = "SAME_UPPER", dilations = [2, 2], kernel_shape = [3, 3]>(x)
        }""")
    report = lt.repair(model, {"x": normal(1, 2, 7, 7)}, output=tmp_path / "out.onnx")
    assert (report.ok, report.changes[0].nodes) == (True, ["pool/max"])
    mended, feeds = onnx.load(tmp_path / "out.onnx"), {"x": normal(1, 2, 9, 6)}
    assert sorted(x.name for x in mended.functions) == ["Pool", "Twice"]
    assert error(by_onnxruntime(mended, feeds), by_reference(model, feeds)) == 0


def test_a_fault_in_a_branch_is_mended_for_every_size(tmp_path):
    model = parse("""
        g (float[1, 2, h, w] x, bool c) => (float[1, 2, a, b] y) {
            y = If(c) <else_branch = no () => (float[1, 2, a, b] q) { q = Neg(x) },
                then_branch = yes () => (float[1, 2, a, b] p) {
                    p = MaxPool<auto_pad = "SAME_UPPER", dilations = [2, 2], strides = [2, 2],
                        kernel_shape = [3, 3]>(x) }>
        }""")
    feeds = {"x": normal(1, 2, 7, 8), "c": np.array(True)}
    report = lt.repair(model, feeds, output=tmp_path / "out.onnx")
    assert (report.ok, report.changes[0].nodes) == (True, ["If_0/then_branch/MaxPool_0"])
    feeds["x"] = normal(1, 2, 10, 5)
    assert error(by_onnxruntime(tmp_path / "out.onnx", feeds), by_reference(model, feeds)) == 0


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("pool", ["AveragePool", "MaxPool"])
def test_a_mended_pool_is_right_at_every_size(pool, stale, tmp_path):
    declared = "<float[1, 2, 8, 8] a>" * stale
    model = parse(f"""g (float[1, 2, h, w] x) => (float[1, 2, m, n] y) {declared} {{ a = Neg(x)
        y = {pool}<auto_pad = "SAME_LOWER", kernel_shape = [2, 2], strides = [2, 2]>(a) }}""")

    def kernel(node, operands, run):
        has_auto_pad = any(x.name == "auto_pad" for x in node.payload.attribute)
        return [x + has_auto_pad if has_auto_pad else x for x in run(operands)]

    output = tmp_path / "out.onnx"
    assert lt.repair(model, {"x": normal(1, 2, 8, 8)}, output=output, backend=computing(kernel)).ok
    del model.graph.value_info[:]
    feeds = {"x": normal(1, 2, 9, 9)}
    assert error(by_onnxruntime(output, feeds, False), by_onnxruntime(model, feeds)) < 1e-6


def test_a_fusion_inside_a_loop_is_mended(tmp_path):
    model = parse("""g (float[4] x) => (float[4] y) <int64 n = {3}, bool go = {1}> {
        [loop] y = Loop(n, go, x) <body = b (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
            d = Identity(c) [sin] a = Sin(s) [relu] r = Relu(a) [sub] t = Sub(r, s) }> }""")

    def edit(proto):
        bodies = (x.g for node in proto.graph.node for x in node.attribute if x.HasField("g"))
        for graph in (proto.graph, *bodies):
            fuses("Sin", "Relu", "Abs")(SimpleNamespace(graph=graph))

    options = {"inputs": {"x": np.float32([1, -1, 2, -2])}, "backend": editing(edit)}
    assert blamed(lt.audit(model, **options)) == [("fusion", "loop/body/sin", "loop/body/relu")]
    assert lt.repair(model, output=tmp_path / "out.onnx", **options).ok


def test_the_time_limit_holds_on_a_backend_that_hangs(tmp_path):
    released = threading.Event()
    model = parse("g (float[4] x) => (float[4] y) { y = Sin(x) }")
    try:
        report = lt.repair(
            model, output=tmp_path / "out.onnx", backend=lambda *_: released.wait(), time_limit=0.5
        )
    finally:
        released.set()
    assert (report.ok, report.audit.partial) == (False, True)


def test_a_private_output_stays_private_and_a_link_stays_a_link(tmp_path):
    target, link = tmp_path / "real.onnx", tmp_path / "link.onnx"
    target.touch(0o600)
    link.symlink_to(target)
    model = parse("g (float[4] x) => (float[4] y) { y = Sin(x) }")
    assert lt.repair(model, output=link, backend="numpy").ok
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o600)
    assert operators(target) == ["Sin"]
