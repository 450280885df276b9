"""Repairs to limits on the task, and for speed."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import leantensor as lt
from leantensor.repairer.quantised import search
from leantensor.repairer.trials import Trials
from tests.auditor.test_tasks import COPY, ORIGINAL, SETS
from tests.repairer.models import by_onnxruntime, error, normal, operators, parse

IMAGES = [{"x": normal(8, 4, 8, 8, seed=at)} for at in range(3)]


def figures(path):
    feeds = {"x": np.concatenate([x["x"] for x in SETS])}
    got, right = (by_onnxruntime(x, feeds, False) for x in (path, ORIGINAL))
    cosines = (got[1] * right[1]).sum(1) / np.prod(np.linalg.norm([got[1], right[1]], axis=2), 0)
    return np.mean(got[0].argmax(1) == right[0].argmax(1)), cosines.min(), error(got[:1], right[:1])


@pytest.mark.parametrize(
    ("limit", "holds"),
    [
        ({"min_agreement": 0.95}, lambda x: x[0] >= 0.95),
        ({"min_cosine": 0.999}, lambda x: x[1] >= 0.999),
        ({"max_error": 0.01, "gate_on": "logits"}, lambda x: x[2] <= 0.01),
        (
            {"metric": lambda a, b: np.allclose(a["logits"], b["logits"], atol=0.3)},
            lambda x: x[2] < 0.02,
        ),
    ],
)
def test_each_limit_is_a_budget(limit, holds, tmp_path):
    assert not holds(figures(COPY))
    report = lt.repair(
        COPY, SETS, output=tmp_path / "m.onnx", original=ORIGINAL, backend="numpy", **limit
    )
    assert report.ok
    assert holds(figures(tmp_path / "m.onnx"))
    assert (report.held_out, len(report.audit.deep_sets)) == ("inputs[10] to inputs[11]", 2)


def test_a_budget_that_is_met_changes_nothing(tmp_path):
    options = {"original": ORIGINAL, "backend": "numpy", "min_agreement": 0.3}
    report = lt.repair(COPY, SETS[:2], output=tmp_path / "m.onnx", **options)
    assert (report.ok, report.changes) == (True, [])


@pytest.fixture(scope="module")
def convolutions(tmp_path_factory):
    """The middle one has a huge weight for a channel that is always zero, so 8 bits ruin it."""
    folder = tmp_path_factory.mktemp("convolutions")
    first, second = normal(8, 4, 3, 3), normal(8, 8, 3, 3, seed=1, scale=0.1)
    first[0], second[:, 0] = 0, 30
    text = """m (float[n, 4, 8, 8] x) => (float[n, 8, 2, 2] y) {
        [first] a = Conv(x, u)  b = Relu(a)  [second] c = Conv(b, v)  d = Relu(c)
        [third] y = Conv(d, w) }"""
    onnx.save(parse(text, u=first, v=second, w=normal(8, 8, 3, 3, seed=2)), folder / "m.onnx")

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(IMAGES)

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(folder / "m.onnx", folder / "q.onnx", Reader(), reduce_range=True)
    return folder / "q.onnx", folder / "m.onnx"


def fused_operators(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".fused"))
    onnxruntime.InferenceSession(path, options)
    return operators(onnx.load(options.optimized_model_filepath, "protobuf"))


def test_for_speed_the_other_products_stay_in_integers(convolutions, tmp_path, monkeypatch):
    def seconds(_, graph):
        """Times that do not depend on the machine: a float product costs most."""
        floats = sum(x.dtype == np.float32 and x.ndim == 4 for x in graph.weights.values())
        signed = any(x.dtype == np.int8 and not x.ndim and x for x in graph.weights.values())
        return 1.0 + floats + 0.5 * signed

    monkeypatch.setattr(Trials, "seconds", seconds)
    copy, original = convolutions
    options = {"output": tmp_path / "m.onnx", "original": original, "max_error": 0.08}
    report = lt.repair(copy, IMAGES, prefer="speed", **options)
    assert report.ok
    assert report.block_list[0] == "second"
    assert fused_operators(tmp_path / "m.onnx").count("QLinearConv") == 2
    assert error(*(by_onnxruntime(x, IMAGES[2]) for x in (tmp_path / "m.onnx", original))) < 0.08
    assert (report.before.seconds, report.after.seconds, report.unconverted.seconds) == (1.5, 2, 4)
    assert all(x.seconds for x in report.trade)
    assert not any("slower" in x for x in report.notes)


def test_a_result_that_is_slower_than_the_original_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(Trials, "seconds", lambda _, graph: len(graph.nodes) / 100)
    options = {"original": ORIGINAL, "backend": "numpy", "min_agreement": 0.3}
    report = lt.repair(COPY, SETS[0], output=tmp_path / "m.onnx", **options)
    assert "slower than the original on numpy: 60 ms for 40 ms" in str(report).splitlines()[0]


def test_new_block_scales_come_before_any_survey(tmp_path, monkeypatch):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    text = "m (float[n, 64] x) => (float[n, 64] y) { [a] h = MatMul(x, u)  [b] y = MatMul(h, v) }"
    weights = {"u": normal(64, 64) + 1, "v": normal(64, 64, seed=1) - 1}
    quantiser = MatMulNBitsQuantizer(parse(text, 21, **weights), block_size=32, is_symmetric=True)
    quantiser.process()
    copy, original, feeds = quantiser.model.model, parse(text, 21, **weights), {"x": normal(9, 64)}
    monkeypatch.setattr(search, "_find_regions", None)
    monkeypatch.setattr("leantensor.repairer.trials.Clock.has_used", lambda _, share: share < 0.5)
    lt.repair(copy, feeds, output=tmp_path / "m.onnx", original=original, max_error=1e-4)
    right = by_onnxruntime(original, feeds)
    errors = [error(by_onnxruntime(x, feeds), right) for x in (tmp_path / "m.onnx", copy)]
    assert errors[0] < 0.95 * errors[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefer": "fast"}, "allowed are 'size' and 'speed'"),
        ({"prefer": "speed"}, "needs an original"),
    ],
)
def test_a_bad_preference_is_named(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        lt.repair(COPY, SETS[0], output=tmp_path / "m.onnx", **options)
