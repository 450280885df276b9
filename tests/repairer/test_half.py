import numpy as np
import onnx
import pytest
from onnx import TensorProto

import leantensor as lt
from tests.repairer.models import (
    CASES,
    by_onnxruntime,
    by_reference,
    case,
    error,
    normal,
    operators,
    parse,
)

RMS_NORM = """
    [square] s = Mul(h, h)
    [flat] f = Identity(s)
    [mean] m = ReduceMean(f, last)
    [root] r = Sqrt(m)
    [divide] y = Div(h, r)
"""
LAST = {"last": np.array([-1])}


@pytest.fixture
def convert(tmp_path):
    def run(model, feeds, to="float16", **options):
        path = tmp_path / "out.onnx"
        report = lt.repair(model, feeds, output=path, to=to, backend="numpy", **options)
        report.raise_if_failed()
        onnx.checker.check_model(path, full_check=True)
        converted = onnx.load(path)
        for side in ("input", "output"):
            assert getattr(converted.graph, side) == getattr(model.graph, side)
        return report, converted

    return run


def norm_model():
    text = f"g (float[n, 16] x) => (float[n, 16] y) {{ [up] h = MatMul(x, w) {RMS_NORM} }}"
    return parse(text, w=normal(16, 16), **LAST)


def test_a_tame_model_keeps_nothing(convert):
    model, feeds = norm_model(), {"x": normal(4, 16)}
    report, converted = convert(model, feeds)
    assert report.block_list == []
    assert operators(converted).count("Cast") == 2
    assert 1e-5 < error(by_reference(converted, feeds), by_reference(model, feeds)) < 0.01


@pytest.mark.parametrize("scale", [200, 16], ids=["overflows", "is near the end"])
def test_a_span_is_kept_whole_and_with_headroom(convert, scale):
    model = norm_model()
    report, converted = convert(model, {"x": normal(4, 16, scale=scale)})
    assert report.block_list[:3] == ["square", "flat", "mean"]
    assert "up" not in report.block_list
    assert operators(converted).count("Cast") == 4
    larger = {"x": normal(7, 16, seed=1, scale=2 * scale)}
    assert error(by_reference(converted, larger), by_reference(model, larger)) < 0.01


def test_an_epsilon_survives_for_inputs_that_were_not_seen(convert):
    model = parse(
        """g (float[n, 8] x) => (float[n, 8] y) {
            s = Mul(x, x) m = ReduceMean(s, last) e = Add(m, eps)
            r = Sqrt(e) i = Reciprocal(r) y = Mul(x, i) }""",
        eps=np.float32(1e-12),
        **LAST,
    )
    _, converted = convert(model, {"x": normal(4, 8)})
    assert (by_reference(converted, {"x": np.zeros((1, 8), np.float32)})[0] == 0).all()


@pytest.mark.parametrize("to", ["float16", "bfloat16"])
def test_a_mask_is_clamped_even_if_the_inputs_do_not_use_it(convert, to):
    model = parse(
        """g (float[4, 6] x, float[6] keep) => (float[4, 6] y) {
            drop = Sub(one, keep) [mask] m = Mul(drop, lowest) s = Add(x, m) y = Softmax(s) }""",
        one=np.float32(1),
        lowest=np.finfo(np.float32).min,
    )
    feeds = {"x": normal(4, 6), "keep": np.ones(6, np.float32)}
    report, converted = convert(model, feeds, to)
    assert (report.block_list, report.changes[0].nodes) == ([], ["mask"])
    feeds["keep"][3:] = 0
    assert error(by_reference(converted, feeds), by_reference(model, feeds)) < 0.01


def test_a_huge_constant_that_matters_is_not_clamped(convert):
    model = parse(
        "g (float[8] x) => (float[8] y) { a = Mul(x, huge) y = Div(a, large) }",
        huge=np.float32(-1e9),
        large=np.float32(3e7),
    )
    feeds = {"x": normal(8)}
    assert error(by_reference(convert(model, feeds)[1], feeds), by_reference(model, feeds)) < 1e-3


def test_positions_stay_exact_beyond_those_seen(convert):
    model = parse(
        """g (int64[n] at, float[n] x) => (float[n] y) {
            p = Cast<to = 1>(at) a = Mul(p, rate) s = Sin(a) [use] y = Mul(s, x) }""",
        rate=np.float32(0.7),
    )
    report, converted = convert(model, {"at": np.arange(6), "x": normal(6)})
    assert "use" not in report.block_list
    far = {"at": np.arange(5001, 5007), "x": normal(6)}
    assert error(by_reference(converted, far), by_reference(model, far)) < 0.01


def test_the_search_keeps_only_the_sensitive_nodes(convert):
    model = parse(
        """g (float[4, 16] x) => (float[4, 16] y) {
            [up] h = MatMul(x, w) [bend] t = Tanh(h)
            [raise] a = Add(t, offset) [lower] b = Sub(a, offset)
            [down] d = MatMul(b, w) [end] y = Tanh(d) }""",
        w=normal(16, 16, scale=0.25),
        offset=np.float32(1000),
    )
    feeds = [{"x": normal(4, 16, seed=seed)} for seed in range(3)]
    report, converted = convert(model, feeds)
    assert report.block_list == ["raise", "lower"]
    held_out = error(by_reference(converted, feeds[2]), by_reference(model, feeds[2]))
    assert report.held_out == "inputs[2]"
    assert report.after.held_out_error == pytest.approx(held_out, rel=0.3)
    assert [x.error for x in report.trade if x.is_chosen] == [report.after.error]


def test_an_error_on_the_held_out_inputs_fails_the_repair(tmp_path):
    feeds = [{"x": normal(4, 16)}, {"x": normal(4, 16, scale=500)}]
    options = {"to": "float16", "backend": "numpy"}
    report = lt.repair(norm_model(), feeds, output=tmp_path / "out.onnx", **options)
    assert not report.ok
    assert any("kept out of the search" in x for x in report.remaining)


def test_functions_and_bodies_are_converted_in_place(convert):
    model = parse(
        f"""g (float[n, 16] x, int64 count) => (float[n, 16] y) {{
            t = Tanh(x)
            [tame] a = local.Norm(t, w)
            big = Mul(a, gain)
            [wild] b = local.Norm(big, w)
            [again] c = local.Norm(b, w)
            [loop] y = Loop(count, "", c) <body = inner (int64 i, bool go, float[n, 16] v)
                    => (bool on, float[n, 16] u) {{
                on = Identity(go) p = MatMul(v, w) u = Tanh(p) }}>
        }}
        <domain: "local", opset_import: ["" : 18]> Norm (x, w) => (y) {{
            last = Constant<value_ints = [-1]>() [up] h = MatMul(x, w) {RMS_NORM} }}""",
        w=normal(16, 16, scale=0.25),
        gain=np.float32(400),
    )
    feeds = {"x": normal(3, 16), "count": np.array(2)}
    report, converted = convert(model, feeds)
    assert {x.partition("/")[0] for x in report.block_list} == {"wild"}
    assert [x.op_type for x in converted.graph.node if x.domain] == ["Norm", "Norm_2", "Norm"]
    assert {x.data_type for x in converted.graph.initializer} == {TensorProto.FLOAT16}
    assert error(by_onnxruntime(converted, feeds), by_onnxruntime(model, feeds)) < 0.01


def test_resize_keeps_its_float32_scales(convert):
    model = parse(
        'g (float[1, 1, 3, 3] x) => (float[1, 1, 6, 6] y) { y = Resize(x, "", scales) }',
        scales=np.float32([1, 1, 2, 2]),
    )
    _, converted = convert(model, {"x": normal(1, 1, 3, 3)})
    assert operators(converted) == ["Cast", "Resize", "Cast"]


@pytest.mark.parametrize("name", ["fp16_epsilon_raised", "fp16_mask_times_inf"])
def test_another_tools_copy_is_mended(name, tmp_path):
    (model, feeds, _), original = case(name), CASES / name / "original.onnx"
    assert lt.repair(model, feeds, output=tmp_path / "out.onnx", original=original).ok
    expected = by_reference(original, feeds)
    assert error(by_reference(tmp_path / "out.onnx", feeds), expected) < 0.01
    assert error(by_reference(model, feeds), expected) > 0.1


def test_an_overflow_is_mended_without_the_original_and_narrow_ends_stay_narrow(tmp_path):
    model = parse(f"g (float16[2, 8] h) => (float16[2, 8] y) {{ {RMS_NORM} }}", **LAST)
    feeds = {"h": np.float16(normal(2, 8, scale=500))}
    assert lt.repair(model, feeds, output=tmp_path / "out.onnx").ok
    x = np.float64(feeds["h"])
    (got,) = by_reference(tmp_path / "out.onnx", feeds)
    assert got.dtype == np.float16
    assert error([got], [x / np.sqrt((x * x).mean(-1, keepdims=True))]) < 0.01


@pytest.mark.parametrize(
    "nodes",
    [
        "missing = Equal(x, huge) y = Where(missing, one, x)",
        "low = Less(x, huge) y = Where(low, one, x)",
        "big = Greater(x, many) y = Where(big, huge, x)",
    ],
)
def test_a_huge_constant_whose_size_matters_is_no_mask(nodes, tmp_path):
    constants = "float huge = {-99999}, float one = {1}, float many = {1000}"
    model = parse(f"g (float[n] x) => (float[n] y) <{constants}> {{ {nodes} }}")
    report = lt.repair(model, {"x": normal(8)}, output=tmp_path / "m.onnx", to="float16")
    feeds = {"x": np.float32([-99999, -29472, -40000, 2000, 0.5])}
    (got,), (expected,) = (by_reference(x, feeds) for x in (tmp_path / "m.onnx", model))
    assert not any("clamped" in x.remedy for x in report.changes)
    np.testing.assert_allclose(got, expected, 2e-3)


def test_a_copy_that_is_converted_afresh_is_not_called_unchanged(tmp_path):
    text = "g ({0}[8] x) => ({0}[8] y) {{ [add] s = Add(x, tiny) y = Log(s) }}"
    original = parse(text.format("float"), tiny=np.full(8, 2e-5, np.float32))
    copy = parse(text.format("float16"), tiny=np.full(8, 1e-3, np.float16))
    feeds = {"x": np.abs(normal(8, scale=1e-3))}
    report = lt.repair(copy, feeds, output=tmp_path / "m.onnx", original=original)
    assert (report.ok, "add" in report.changes[0].nodes) == (True, True)


@pytest.mark.parametrize(
    ("nodes", "constant", "probes"),
    [
        ("missing = Equal(x, k) y = Where(missing, zero, x)", -9999, [-9999, -10000, 1]),
        ("s = Mul(x, x) m = Mul(s, k) y = Exp(m)", -1e5, [0.005, 0.002, 1]),
    ],
)
def test_a_marker_and_a_gain_keep_their_meaning(nodes, constant, probes, tmp_path):
    constants = f"<float k = {{{constant}}}, float zero = {{0}}>"
    text = f"g (float[n] x) => (float[n] y) {constants} {{ {nodes} }}"
    model, seen = parse(text), {"x": np.float32([0, 1, -1, 0.5, 2])}
    assert lt.repair(model, seen, output=tmp_path / "m.onnx", to="float16").ok
    got, expected = (
        by_reference(x, {"x": np.float32(probes)}) for x in (tmp_path / "m.onnx", model)
    )
    np.testing.assert_allclose(got, expected, 0.01)
