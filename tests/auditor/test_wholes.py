"""What is judged as a whole, an output, a region or a group, is allowed only what it explains."""

import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.auditor.numerics.pools import Pools
from tests.auditor.planting import blamed, computing, replacing
from tests.repairer.models import by_onnxruntime, normal, parse

DETECTOR = """g ({0}[200, 32] x) => ({0}[{1}] y) {{
    b0 = MatMul(x, wb) b1 = Sigmoid(b0) boxes = Mul(b1, side) {2}
    [product] s = MatMul(x, ws) [scores] p = Sigmoid(s) {3}
    [join] joined = Concat<axis = 1>(b, q) {4} }}"""
LAYOUTS = {
    "200, 40": "y = Identity(joined)",
    "40, 200": "y = Transpose(joined)",
    "8000": "y = Reshape(joined, flat)",
}


def levels(source, target, scale):
    rounded = f"{target}8 = QuantizeLinear({source}, {scale})"
    return f"{rounded} {target} = DequantizeLinear({target}8, {scale})"


def detector(kind, layout="200, 40", fine="fine"):
    """Most of its output is boxes up to 640, and the rest scores up to 1."""
    dtype, name = (np.float16, "float16") if kind == "float16" else (np.float32, "float")
    ends = "b = Identity(boxes)", "q = Identity(p)"
    if kind == "int8":
        ends = levels("boxes", "b", "coarse"), levels("p", "q", fine)
    weights = {"wb": normal(32, 32) / 6, "ws": normal(32, 8, seed=1) / 3, "side": np.array(640)}
    weights = {n: dtype(x) for n, x in weights.items()} | {"flat": np.array([-1])}
    scales = {"coarse": np.float32(2.51), "fine": np.float32(1 / 255)} if kind == "int8" else {}
    model = parse(DETECTOR.format(name, layout, *ends, LAYOUTS[layout]), 19, **weights, **scales)
    return model, {"x": dtype(normal(200, 32, seed=2))}


def fusing(first, second, change):
    """Where it runs both and the tensor between them is no output, `second` is changed."""

    def backend(path, feeds):
        graph = onnx.load(path).graph
        hidden = {x.output[0] for x in graph.node if x.name == first}
        hidden -= {x.name for x in graph.output}

        def kernel(node, operands, run):
            is_fused = node.name == second and not hidden.isdisjoint(node.inputs)
            return [change(operands, run)] if is_fused else run(operands)

        return computing(kernel)(path, feeds)

    return backend


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kind", "size"), [("float32", 1e-4), ("float16", 0.1), ("int8", 0.1)])
def test_boxes_do_not_excuse_one_score(kind, size, layout):
    def change(operands, run):
        (scores,) = run(operands)
        scores.flat[np.abs(scores - 0.5).argmin()] += size
        return scores

    model, feeds = detector(kind, layout)
    assert lt.audit(model, feeds).verdict == "clean"
    report = lt.audit(model, feeds, backend=fusing("product", "scores", change))
    assert (blamed(report), report.outputs[0].status) == (
        [("fusion", "product", "scores")],
        "differs",
    )


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    rows=st.integers(1, 40),
    small=st.integers(1, 40),
    large=st.integers(1, 40),
    seed=st.integers(0, 99),
)
def test_each_part_is_pooled_with_its_own_noise(rows, small, large, seed):
    rng, scales = np.random.default_rng(seed), np.repeat([1.0, 1e4], [small, large])
    values = rng.uniform(0.5, 2, (rows, len(scales))) * scales
    moves = rng.uniform(0.5, 1, values.shape) * scales
    np.testing.assert_allclose(Pools(values).level(moves) / scales, 0.75, atol=0.4)


def test_scores_that_share_the_boxes_scale_are_a_culprit_which_repair_mends(tmp_path):
    (original, feeds), output = detector("float32"), tmp_path / "mended.onnx"
    assert lt.audit(detector("int8")[0], feeds, original=original).verdict == "clean"
    model = parse(
        DETECTOR.format(
            "float",
            "200, 40",
            "b = Identity(boxes)",
            "q = Identity(p)",
            levels("joined", "y", "step"),
        ),
        19,
        **{x.name: onnx.numpy_helper.to_array(x) for x in original.graph.initializer},
        step=np.float32(2.51),
    )
    report = lt.audit(model, feeds, original=original, max_error=0.01)
    assert ([x.cause for x in report.culprits], report.failures) == (["wiped_out"], [])
    assert "along axis 1, 8 entries from 32 to 39" in report.culprits[0].message
    assert lt.repair(model, feeds, original=original, output=output).ok
    (got,), (expected,) = (by_onnxruntime(x, feeds) for x in (output, original))
    assert np.abs(got - expected)[:, 32:].max() < 0.01


def test_dead_channels_and_small_probabilities_are_no_part():
    gains = np.float32(np.where(np.arange(64) % 21 == 5, 1e-7, 1))
    for last, step in (("Mul(x, gains)", 0.2), ("Softmax(x)", 1 / 255)):
        text = f"g (float[16, 64] x) => (float[16, 64] y) {{{{ p = {last} {{}} }}}}"
        original, model = (
            parse(text.format(end), 19, gains=gains, step=np.float32(step))
            for end in ("y = Identity(p)", levels("p", "y", "step"))
        )
        feeds = {"x": np.abs(normal(16, 64)) + np.float32(np.arange(64) == 0) * 12}
        assert lt.audit(model, feeds, original=original).verdict == "clean"


@pytest.mark.parametrize("hidden", [0, -1e4, -1e38])
def test_a_mask_excuses_nothing(hidden):
    def attention(query):
        return parse(
            f"""g (float[8, 16] x) => (float[8, 16] y) {{ [query] q = {query} k = Transpose(x)
                s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, x) }}""",
            w=normal(16, 16) / 16,
            mask=np.float32(np.triu(np.full((8, 8), hidden), 1)),
        )

    options = {"inputs": {"x": normal(8, 16)}, "original": attention("MatMul(x, w)")}
    assert lt.audit(attention("Gemm(x, w)"), **options).verdict == "clean"
    wrong = attention("Gemm<alpha = 1.001>(x, w)")
    assert blamed(lt.audit(wrong, **options)) == [("conversion", "query")]


def truncated(wide):
    rounded = wide.astype(np.float16)
    return np.where(np.abs(rounded) > np.abs(wide), np.nextafter(rounded, np.float16(0)), rounded)


def half_a_step_up(wide):
    rounded, is_odd = wide.astype(np.float16), np.arange(wide.size).reshape(wide.shape) % 2
    return np.where(is_odd, np.nextafter(rounded, np.float16(np.inf)), rounded)


@pytest.mark.parametrize("store", [np.float16, truncated, half_a_step_up])
def test_a_group_in_float16_must_round_without_bias(store):
    model = parse(
        """g (float16[16, 32] x) => (float16[16, 32] y) {
            [product] a = MatMul(x, w) [sum] s = Add(a, b) t = Tanh(s) y = MatMul(t, w) }""",
        w=np.float16(normal(32, 32) / 6),
        b=np.float16(normal(32)),
    )
    backend = fusing("product", "sum", lambda xs, _: store(np.float32(xs[0]) + xs[1]))
    report = lt.audit(model, {"x": np.float16(normal(16, 32, seed=1))}, backend=backend)
    assert blamed(report) == [("fusion", "product", "sum")] * (store is not np.float16)


@pytest.mark.parametrize("shifts", [[0], [-0.5], [1, 0], [1, 0, -1, 0]])
def test_a_group_in_int8_may_tip_only_ties(shifts):
    model = parse(
        """g (float[16, 32] x) => (float[16, 32] y) { [product] a = MatMul(x, w)
            [round] q = QuantizeLinear(a, step, zero) d = DequantizeLinear(q, step, zero)
            m = MatMul(d, w) r = QuantizeLinear(m, step, zero)
            y = DequantizeLinear(r, step, zero) }""",
        19,
        w=normal(32, 32) / 6,
        step=np.float32(0.03),
        zero=np.int8(0),
    )

    def change(xs, run):
        return run([xs[0] + np.resize(np.float32(shifts), xs[0].shape) * xs[1], *xs[1:]])[0]

    report = lt.audit(model, {"x": normal(16, 32)}, backend=fusing("product", "round", change))
    assert blamed(report) == [("fusion", "product", "round")] * any(shifts)


def test_a_clipped_outlier_excuses_only_itself():
    def build(gain, end):
        text = f"g (float[32, 32] x) => (float[32, 32] y) {{ [gain] p = Mul(x, k) {end} }}"
        return parse(text, 19, k=np.float32(gain), step=np.float32(0.01))

    x = np.abs(normal(32, 32)) / 2
    x[0, 0] = 4
    options = {"inputs": {"x": x}, "original": build(1, "y = Identity(p)"), "backend": "numpy"}
    renamed = levels("p", "y", "step").replace("(p,", "(r,")
    for gain in (1, 1.2):
        model = build(gain, renamed)
        model.graph.node[0].output[0] = "r"
        assert blamed(lt.audit(model, **options)) == [("conversion", "gain")] * (gain != 1)


def test_a_nan_on_one_side_only_is_never_rounding():
    """The runtime may keep a NaN that the reference drops, but the original has none."""
    text = "g (float[4] x) => (float[4] y) {{ {} y = Where(ok, r, x) }}"
    original = parse(text.format("a = Abs(x) r = Sqrt(a) ok = Equal(a, x)"))
    model = parse(text.format("r = Sqrt(x) ok = Equal(r, r)"))
    options = {"inputs": {"x": np.float32([1, -1, 4, -4])}, "original": original}

    def kernel(node, operands, run):
        return [np.ones(4, bool)] if node.op_type == "Equal" else run(operands)

    assert lt.audit(model, backend="numpy", **options).ok
    report = lt.audit(model, backend=computing(kernel), **options)
    assert (blamed(report), report.outputs[0].error_to_original) == ([("op", "Equal_1")], np.inf)


def test_small_differences_that_the_model_magnifies():
    text = "g (float[64] x) => (float[64] y) {{ a = Mul(x, k) b = Sub(a, x) y = Mul(b, big) }}"
    model, original = (
        parse(text.format(), k=np.float32(k), big=np.float32(1e6)) for k in (1 + 2**-21, 1)
    )
    assert not lt.audit(model, original=original, backend="numpy").ok


def test_sampled_iterations_are_called_so():
    def audit(count):
        text = """g (float[4] x) => (float[4] y) <int64 n = {%d}, bool go = {1}> {
            [loop] y = Loop(n, go, x) <body = b (int64 i, bool c, float[4] s)
                => (bool d, float[4] t) { d = Identity(c) [sin] t = Sin(s) }> }"""
        report = lt.audit(parse(text % count), backend="numpy")
        return report.notes, next(x.reason for x in report.nodes if x.name == "loop/body/sin")

    assert audit(5) == ([], None)
    (note,), reason = audit(1000)
    assert (reason, "9 of 1,000 iterations" in note) == ("checked in 9 of 1,000 iterations", True)


@pytest.mark.parametrize(
    ("ours", "theirs", "name", "words"),
    [
        ("[cast] i = Cast<to = 6>(a) f = Cast<to = 1>(i)", "f = Identity(a)", "cast", "does not"),
        ("[cast] f = Cast<to = 10>(a)", "f = Identity(a)", "cast", "never cast back"),
        ("", "[cast] i = Cast<to = 6>(a) f = Cast<to = 1>(i)", "tanh", "lacks the original's Cast"),
    ],
)
def test_a_leftover_or_dropped_cast_is_named(ours, theirs, name, words):
    text = """g (float[8, 8] x) => (float[8, 8] y) {{
        a = MatMul(x, w) {} [tanh] t = Tanh({}) y = MatMul(t, w) }}"""
    model, original = (
        parse(text.format(x, "f" if x else "a"), w=normal(8, 8)) for x in (ours, theirs)
    )
    (culprit,) = lt.audit(model, original=original).culprits
    assert (culprit.nodes, words in culprit.message) == ([name], True)


WRAPPER = """
import json, sys, numpy as np
manifest = json.load(open(sys.argv[2] + "/manifest.json"))
ys = [np.maximum(np.load(sys.argv[2] + "/" + x["file"]), 0) for x in manifest["inputs"]]
for y, output in zip({}, manifest["outputs"]):
    np.save(sys.argv[3] + "/" + output["file"], y)
"""


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ("map(np.ravel, ys)", r"gives float32 \[6\] for float32 \[2, 3\]"),
        ("ys[::-1]", "gives the output 'a' in the place of 'm'"),
        ("map(np.float64, ys)", "gives float64"),
    ],
)
def test_a_wrapper_that_mangles_its_outputs_gets_no_node_blamed(outputs, words, tmp_path):
    (tmp_path / "run.py").write_text(WRAPPER.format(outputs))
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = Relu(x) }")
    with pytest.raises(ChildProcessError, match=words):
        lt.audit(model, backend=f"command:run={sys.executable} {tmp_path / 'run.py'}")


def test_one_score_beside_a_thousand_boxes():
    gains = np.float16(np.where(np.arange(1001) == 7, 1, 640))
    text = """g (float16[16, 1001] x) => (float16[16, 1001] y) {
        [s] p = Sigmoid(x) [m] y = Mul(p, k) }"""
    backend = fusing("s", "m", lambda xs, run: run(xs)[0] + np.float16(gains == 1) / 4)
    report = lt.audit(parse(text, k=gains), backend=backend)
    assert (blamed(report), ", 7]" in report.culprits[0].message) == ([("fusion", "s", "m")], True)


def test_one_score_that_is_wiped_out_before_the_output_is_scaled():
    text = """g (float[64, 35] x) => (float[64, 35] y) {{
        s = Sigmoid(x) p = Mul(s, k) {} y = Mul(r, two) }}"""
    weights = {"k": np.float32([640] * 34 + [1]), "two": np.float32(2), "step": np.float32(2.51)}
    model, original = (
        parse(text.format(x), 19, **weights) for x in (levels("p", "r", "step"), "r = Identity(p)")
    )
    assert [x.cause for x in lt.audit(model, original=original).culprits] == ["wiped_out"]


def test_a_quantised_softmax_may_lean():
    model = parse(
        f"""g (float[500, 2] x) => (float[500, 2] y) {{ {levels("x", "a", "step, zero")}
            p = Softmax(a) {levels("p", "y", "fine, none")} }}""",
        19,
        step=np.float32(0.03),
        zero=np.uint8(128),
        fine=np.float32(1 / 255),
        none=np.uint8(0),
    )
    assert lt.audit(model).verdict == "clean"


@pytest.mark.parametrize("gain", [1, 1.02])
def test_a_channel_that_underflows_before_the_last_cast(gain):
    gains = np.float32(np.where(np.arange(64) == 5, 1e-7, 1))
    text = "g (float[32, 64] x) => (float[32, 64] y) {{ {} }}"
    original = parse(text.format("y = Mul(x, k)"), k=gains)
    nodes = "h = Cast<to = 10>(x) [gain] p = Mul(h, k) y = Cast<to = 1>(p)"
    report = lt.audit(parse(text.format(nodes), k=np.float16(gains * gain)), original=original)
    assert blamed(report) == [("conversion", "gain")] * (gain != 1)


@pytest.mark.parametrize(("offset", "verdict"), [(2e-8, "clean"), (4e-7, "faulty")])
def test_an_output_that_is_cast_from_float16_keeps_its_subnormal_step(offset, verdict):
    """A CPU leaves such a channel in float32. Noise in float16 would be rounded away."""
    scales = np.float16(np.where(np.arange(32) == 3, 6e-8, 1))
    text = """g (float16[40, 32] x) => (float[40, 32] y) {
        a = Tanh(x) b = Mul(a, scales) c = Add(b, shifts) y = Cast<to = 1>(c) }"""
    model = parse(text, scales=scales, shifts=scales * np.float16(8))

    def backend(path, feeds):
        loaded = onnx.load(path)
        got = dict(lt.GraphModel(loaded).execute(feeds))
        if (
            "x" in feeds
            and list(got) == ["y"]
            and loaded.graph.output[0].type.tensor_type.shape.dim
        ):
            got["y"] = got["y"] + np.float32(offset) * (scales < 1)
        return got

    assert lt.audit(model, {"x": np.float16(normal(40, 32))}, backend=backend).verdict == verdict


@pytest.mark.parametrize(("rounds", "culprits"), [(3, ["small_values"]), (16, [])])
def test_lost_small_values_are_no_fault_where_any_rounding_does_as_much(rounds, culprits):
    body = " ".join(f"m{n} = Mul(z{n}, nine) z{n + 1} = Sin(m{n})" for n in range(rounds))
    text = f"g (float[999] x) => (float[999] z{rounds}) {{ t = Tanh(x) z0 = Mul(t, k) {body} }}"
    model = parse(text, nine=np.float32(9), k=np.float32(1e3))
    backend = replacing("Tanh", lambda _, right: [right[0] + np.float32(2e-7)])
    report = lt.audit(model, {"x": normal(999) / 1000}, backend=backend)
    assert [x.cause for x in report.culprits] == culprits, str(report)
    assert report.outputs[0].error > 0.01


def test_a_norm_of_equal_values_may_keep_the_drift_of_its_mean_and_no_more():
    text = "g (float[1, 8, 6399] x) => (float[1, 8, 6399] y) { y = InstanceNormalization(x, s, b) }"
    model = parse(text, s=np.ones(8, np.float32), b=np.zeros(8, np.float32))
    feeds = {"x": np.repeat(normal(1, 8, 1), 6399, 2)}
    assert lt.audit(model, feeds).verdict == "clean"
    shifted = replacing("InstanceNormalization", lambda _, right: [right[0] + np.float32(0.1)])
    assert lt.audit(model, feeds, backend=shifted).verdict == "faulty"


@pytest.mark.parametrize(("offset", "verdict"), [(1e-6, "clean"), (5e-5, "faulty")])
def test_a_fused_gelu_in_float16_has_the_floor_of_float32(offset, verdict):
    text = "g (float16[64, 64] x) => (float16[64, 64] y) { s = Add(x, b) y = Gelu(s) }"
    model = parse(text, 20, b=np.float16(-5 + normal(64) / 20))

    def backend(path, feeds):
        got = dict(lt.GraphModel(onnx.load(path)).execute(feeds))
        if "x" in feeds and list(got) == ["y"]:
            got["y"][3, 5] += np.float16(offset)
        return got

    feeds = {"x": np.float16(normal(64, 64) / 1000)}
    assert lt.audit(model, feeds, backend=backend).verdict == verdict


@pytest.mark.parametrize(("fused_gain", "culprits"), [(1, []), (1.0002, [("fusion", "a9", "t9")])])
def test_a_slight_bias_of_a_right_kernel_may_add_up_with_the_depth(fused_gain, culprits):
    """Noise grows only with the root of the depth."""
    body = " ".join(f"[a{n}] b{n} = Abs(z{n}) [t{n}] z{n + 1} = Sin(b{n})" for n in range(80))
    model = parse(f"g (float[500] z0) => (float[500] z80) {{ {body} }}")
    biased = replacing("Sin", lambda _, right: [right[0] * np.float32(1 + 12 * 2**-24)])

    def backend(path, feeds):
        got, names = biased(path, feeds), {x.name for x in onnx.load(path).graph.node}
        gain = fused_gain if {"a9", "t9"} <= names and len(got) == 1 else 1
        return {name: x * np.float32(gain) for name, x in got.items()}

    report = lt.audit(model, {"z0": normal(500) / 100}, backend=backend)
    assert blamed(report) == culprits, str(report)
    assert report.outputs[0].error > 5e-5


@pytest.mark.parametrize(("offset", "verdict"), [(2e-7, "clean"), (2e-5, "faulty")])
def test_half_precision_nodes_that_run_in_float32_have_its_floor(offset, verdict):
    """In float16 the Tanh is exactly -1, and a large factor brings out what float32 leaves."""
    text = """g (float16[40, 32] x, float16[40, 32] k) => (float16[40, 32] y) {
        t = Tanh(x) a = Add(t, one) y = Mul(a, k) }"""
    feeds = {"x": np.float16(normal(40, 32)), "k": np.float16(normal(40, 32, seed=1))}
    feeds["x"][3, 5], feeds["k"][3, 5] = -7.5, 6e4

    def backend(path, given):
        got = dict(lt.GraphModel(onnx.load(path)).execute(given))
        if "x" in given and list(got) == ["y"]:
            got["y"] = np.float16((np.tanh(np.float64(given["x"])) + offset + 1) * given["k"])
        return got

    assert lt.audit(parse(text, one=np.float16(1)), feeds, backend=backend).verdict == verdict
