import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.auditor.walk import Walk
from leantensor.backends.runner import Runner
from leantensor.formats.onnx.reference import Reference
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.loader import load_graph
from leantensor.repairer import storage
from leantensor.repairer.editor import Editor
from leantensor.repairer.runtime import remedies, search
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
        assert "onnxruntime:optimize=basic" in report.advice[0]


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


def reformed(edit, model, feeds):
    """The model with one remedy applied to its last node."""
    graph, exact = load_graph(model), Runner("exact")
    *_, step = Walk(OnnxSubject(graph, feeds, Reference(exact, exact), exact))
    editor = Editor(storage.open_model(model, graph))
    shape = graph.value_types.get(step.node.inputs[0])
    edit(remedies.Site(editor, editor.nodes[step.node.name], step, shape and shape.shape))
    result = storage.ir.to_proto(editor.finish())
    onnx.checker.check_model(result, full_check=True)
    assert result.graph.node[-1:] != model.graph.node[-1:]
    return result


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    size=st.integers(5, 12),
    width=st.integers(1, 3),
    stride=st.integers(1, 3),
    mode=st.sampled_from(["SAME_UPPER", "SAME_LOWER"]),
    edit=st.sampled_from([remedies.explicit_pads, remedies.pad_node]),
)
def test_pads_stand_for_auto_pad(size, width, stride, mode, edit):
    model = parse(
        f"""g (float[1, 2, {size}] x) => (float[1, 3, n] y) {{
            y = Conv<auto_pad = "{mode}", strides = [{stride}]>(x, w) }}""",
        w=normal(3, 2, width),
    )
    feeds = {"x": normal(1, 2, size)}
    expected = by_onnxruntime(model, feeds)
    assert error(by_onnxruntime(reformed(edit, model, feeds), feeds), expected) < 1e-6


@pytest.mark.parametrize(
    ("edit", "node", "rank", "weights"),
    [
        (remedies.first_maximum, "y = Hardmax<axis = 1>(x)", 3, {}),
        (remedies.softplus_by_atanh, "y = Softplus(x)", 3, {}),
        (remedies.function_body, "y = Selu<alpha = 1.5>(x)", 3, {}),
        (remedies.function_body, "y = LayerNormalization(x, w)", 3, {"w": normal(5)}),
        (remedies.wider_type, "y = Mul(x, w)", 3, {"w": normal(5)}),
        (
            remedies.scatter_by_rows,
            'y = ScatterND<reduction = "add">(x, i, u)',
            3,
            {"i": np.array([[[0, 1], [-1, 3]], [[0, 1], [2, -4]]]), "u": normal(2, 2, 5)},
        ),
        (
            remedies.masked_lengths,
            "y = GRU<hidden_size = 2>(x, w, r, , n)",
            4,
            {"w": normal(1, 6, 5), "r": normal(1, 6, 2), "n": np.int32([3, 1, 2, 3])},
        ),
        (
            remedies.masked_lengths,
            "steps, y = LSTM<hidden_size = 2>(x, w, r, , n)",
            3,
            {"w": normal(1, 8, 5), "r": normal(1, 8, 2), "n": np.int32([3, 1, 2, 3])},
        ),
    ],
)
def test_a_form_is_equivalent(edit, node, rank, weights):
    node, sizes = node.replace(", ,", ', "",'), ", ".join("abcd"[:rank])
    model = parse(f"g (float[3, 4, 5] x) => (float[{sizes}] y) {{ {node} }}", **weights)
    feeds = {"x": np.round(normal(3, 4, 5))}
    expected = by_onnxruntime(model, feeds)
    assert error(by_onnxruntime(reformed(edit, model, feeds), feeds), expected) < 1e-6


def test_unsigned_weights_give_the_exact_product():
    weight = np.full((8, 3), 127, np.int8) * np.int8([1, -1, 1])
    model = parse("g (uint8[2, 8] x) => (int32[2, 3] y) { y = MatMulInteger(x, w) }", w=weight)
    feeds = {"x": np.full((2, 8), 255, np.uint8)}
    (got,) = by_onnxruntime(reformed(remedies.unsigned_weights, model, feeds), feeds)
    assert (got == np.int32(feeds["x"]) @ np.int32(weight)).all()
