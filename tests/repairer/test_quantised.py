import logging
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import leantensor as lt
from leantensor.repairer.quantised.levels import by_block
from leantensor.repairer.quantised.regions import Option, Stretch
from leantensor.repairer.quantised.search import _AdjustmentSearch
from leantensor.repairer.trials import Clock
from tests.repairer.models import CASES, by_onnxruntime, case, error, normal, operators, parse

UNEVEN = np.float32(np.geomspace(1, 0.02, 64))


def text_model():
    """Its channels, its table's rows and its tokens all differ in size."""
    return parse(
        """g (int64[n] ids) => (float[n, 64] y) {
            [embed] rows = Gather(table, ids) e = Neg(rows)
            [first] a = MatMul(e, w1) [even] b = Div(a, uneven)
            [norm] c = LayerNormalization(b, ones) [second] y = MatMul(c, w2) }""",
        table=normal(64, 64) * UNEVEN[:, None],
        w1=normal(64, 64, seed=1) * UNEVEN,
        w2=normal(64, 64, seed=2),
        uneven=UNEVEN,
        ones=np.ones(64, np.float32),
    )


@pytest.fixture
def mend(tmp_path):
    def run(original, quantise, feeds, max_error):
        paths = [tmp_path / f"{x}.onnx" for x in ("original", "copy", "out")]
        onnx.save(original, paths[0])
        logging.disable()
        try:
            quantise(paths[0], paths[1])
        finally:
            logging.disable(logging.NOTSET)
        report = lt.repair(paths[1], feeds, output=paths[2], original=paths[0], max_error=max_error)
        report.raise_if_failed()
        onnx.checker.check_model(paths[2], full_check=True)
        expected, before, after = (by_onnxruntime(x, feeds) for x in paths)
        assert error(after, expected) <= max_error < error(before, expected)
        assert report.after.size == paths[2].stat().st_size
        return report, operators(paths[2])

    return run


def dynamic(source, target):
    quantization.quantize_dynamic(source, target, reduce_range=True)


@pytest.mark.parametrize(("max_error", "integer_products"), [(0.2, 2), (0.04, 2), (1e-3, 0)])
def test_dynamic_int8_takes_the_cheap_remedies_first(mend, max_error, integer_products):
    report, ops = mend(text_model(), dynamic, {"ids": np.arange(0, 64, 3)}, max_error)
    assert ops.count("MatMulInteger") == integer_products
    if integer_products:
        assert report.block_list == []
        assert report.after.size < 1.4 * report.before.size
    else:
        assert sorted(report.block_list) == ["embed", "first", "second"]


def test_qdq_gets_scales_for_each_channel_with_biases_to_match(mend):
    model = parse(
        """g (float[2, 3, 6, 6] x) => (float[2, 8, 2, 2] y) {
            [one] a = Conv(x, w1, b1) r = Relu(a) [two] y = Conv(r, w2, b2) }""",
        w1=normal(8, 3, 3, 3),
        b1=normal(8),
        w2=normal(8, 8, 3, 3, seed=1) * np.float32([1] * 7 + [0])[:, None, None],
        b2=normal(8, scale=20),
    )
    first = next(x for x in model.graph.initializer if x.name == "w1")
    weight = onnx.numpy_helper.to_array(first).copy()
    weight[7] = -np.abs(weight[7]) * 30  # The Relu drops this channel, which sets the scale.
    first.CopyFrom(onnx.numpy_helper.from_array(weight, "w1"))
    feeds = {"x": np.abs(normal(2, 3, 6, 6))}

    def static(source, target):
        class Reader(quantization.CalibrationDataReader):
            sets = iter([feeds])

            def get_next(self):
                return next(self.sets, None)

        kind = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, target, Reader(), activation_type=kind, reduce_range=True
        )

    report, ops = mend(model, static, feeds, 0.04)
    assert "a scale for each channel" in [x.remedy for x in report.changes]
    assert ops.count("QuantizeLinear") == 3


def four_bit(source, target, block=32):
    copy = onnx.load(source)
    copy.opset_import.add(domain="com.microsoft", version=1)
    weights = [onnx.numpy_helper.to_array(x) for x in copy.graph.initializer]
    del copy.graph.initializer[:]
    for node, weight in zip(copy.graph.node, weights, strict=False):
        names = [f"{node.name}_{x}" for x in "qsz"]
        arrays = by_block(weight, 4, block)
        copy.graph.initializer.extend(map(onnx.numpy_helper.from_array, arrays, names))
        sizes = {"K": 80, "N": 32, "bits": 4, "block_size": block, "domain": "com.microsoft"}
        inputs = ["x", *names]
        node.CopyFrom(onnx.helper.make_node("MatMulNBits", inputs, node.output, node.name, **sizes))
    onnx.save(copy, target)


def test_four_bits_become_eight_only_where_that_pays(mend):
    model = parse(
        """g (float[5, 80] x) => (float[5, 32] y) {
            [loud] a = MatMul(x, w1) [quiet] b = MatMul(x, w2) y = Add(a, b) }""",
        w1=normal(80, 32),
        w2=normal(80, 32, seed=1, scale=0.1),
    )

    report, ops = mend(model, four_bit, {"x": normal(5, 80)}, 0.03)
    assert [(x.remedy, x.nodes) for x in report.changes] == [("weights of 8 bits", ["loud"])]
    assert ops.count("MatMulNBits") == 2


def test_blocks_are_rounded_for_the_columns_that_matter(mend):
    model = parse(
        "g (float[40, 80] x) => (float[40, 32] y) { [product] y = MatMul(x, w) }", w=normal(80, 32)
    )
    x = normal(40, 80, seed=1) * np.float32(np.where(np.arange(80) % 32 == 5, 100, 1))

    report, _ = mend(model, four_bit, {"x": x}, 0.04)
    assert [x.remedy for x in report.changes] == ["recalibrated block scales"]
    assert report.after.error < report.before.error / 2


@pytest.mark.parametrize(
    ("name", "remedy", "most"),
    [
        ("int8_scale_saturates", "a recalibrated scale", 0.02),
        ("nbits_scales_negated", "recalibrated block scales", 0.1),
        ("export_other_activation", "restored from the original", 1e-6),
        ("optimizer_reshape_zero", "restored from the original", 1e-6),
        ("script_negative_pad_conv", "restored from the original", 1e-6),
    ],
)
def test_a_break_is_mended(name, remedy, most, tmp_path):
    (model, feeds, _), original = case(name), CASES / name / "original.onnx"
    report = lt.repair(model, feeds, output=tmp_path / "out.onnx", original=original)
    assert (report.ok, [x.remedy for x in report.changes]) == (True, [remedy])
    expected = by_onnxruntime(original, feeds, optimised=False)
    assert error(by_onnxruntime(tmp_path / "out.onnx", feeds), expected) < most


@pytest.mark.parametrize(("aim", "widened"), [(0.75, {1, 2}), (0.5, {0})])
def test_a_leap_in_size_is_taken_only_if_smaller_steps_are_not_enough(aim, widened):
    """The large layer removes the most for each byte, and two small ones remove a little."""
    sizes, errors = (100_000, 20_000, 20_000, 20_000), (0.9, 0.38, 0.37, 0.01)
    regions = [
        Stretch(str(n), str(n), [], [], False, [Option("", 0, e, x), Option("wide", 2, 0, 2 * x)])
        for n, (x, e) in enumerate(zip(sizes, errors, strict=True))
    ]
    trials = SimpleNamespace(clock=Clock(None), progress=lambda *_: None)
    points = SimpleNamespace(trials=trials, trades={})
    search = _AdjustmentSearch(None, regions, points, "given", "size")

    def error(choice, _):
        points.trades[search.key(choice)] = SimpleNamespace(size=sum(sizes[n] for n in choice))
        return sum(e**2 for n, e in enumerate(errors) if n not in choice) / 1.1

    search.error = error
    assert search.meet({}, aim).keys() == widened
