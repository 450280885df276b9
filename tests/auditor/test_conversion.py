import copy
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers import float16 as converter

import leantensor as lt
from leantensor.cli.demo_model import build_encoder
from tests.auditor.planting import editing, normal
from tests.graph.building import model, node, tensor

CASES = Path(__file__).parents[1] / "data" / "audit-cases"


def chain(shape, *links, **weights):
    """Each link is `(name, op_type, *other inputs)`, and reads the result of the one before."""
    nodes, last = [], "x"
    for name, op_type, *others in links:
        nodes.append(node(op_type, [last, *others], [f"{name}_out"], name=name))
        last = f"{name}_out"
    weights = {name: np.asarray(value, np.float32) for name, value in weights.items()}
    return onnx.shape_inference.infer_shapes(
        model(nodes, [tensor("x", shape)], [tensor(last, None)], weights)
    )


def perceptron():
    links = [("up", "MatMul", "a"), ("act", "Tanh"), ("down", "MatMul", "b")]
    return chain([16, 32], *links, a=normal(32, 32, seed=1) / 6, b=normal(32, 8, seed=2))


def convolution():
    links = [("conv", "Conv", "w"), ("relu", "Relu"), ("last", "Conv", "v")]
    return chain([1, 3, 12, 12], *links, w=normal(8, 3, 3, 3, seed=1), v=normal(4, 8, 1, 1, seed=2))


def float16(original, keep_io_types=True):
    return converter.convert_float_to_float16(copy.deepcopy(original), keep_io_types=keep_io_types)


# With full-range weights, ONNX Runtime really does saturate on x86 processors without VNNI.
def dynamic(original, folder):
    quantization.quantize_dynamic(copy.deepcopy(original), folder / "int8.onnx", reduce_range=True)
    return onnx.load(folder / "int8.onnx")


def static(original, folder, x, **options):
    class Reader(quantization.CalibrationDataReader):
        left = iter([{"x": x}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(
        copy.deepcopy(original), folder / "qdq.onnx", Reader(), reduce_range=True, **options
    )
    return onnx.load(folder / "qdq.onnx")


def edit_weight(proto, name, change):
    weight = next(x for x in proto.graph.initializer if x.name == name)
    weight.CopyFrom(
        numpy_helper.from_array(np.asarray(change(numpy_helper.to_array(weight))), name)
    )


def blamed(report):
    return [(culprit.kind, *culprit.nodes) for culprit in report.culprits]


def assert_only_losses(report):
    assert (report.verdict, report.culprits) == ("clean", [])
    assert report.conversion.matched == report.conversion.total
    impacts = [x.impact for x in report.conversion.losses if x.impact is not None]
    assert impacts
    assert impacts == sorted(impacts, reverse=True)


@pytest.mark.parametrize(
    ("case", "name", "words"),
    [
        ("fp16_mask_times_inf", "n5", "'c1' is infinite"),
        ("int8_scale_saturates", "n6", "saturates"),
    ],
)
def test_a_break_is_the_one_node_where_it_starts(case, name, words):
    folder = CASES / case
    report = lt.audit(
        folder / "model.onnx", folder / "inputs.npz", original=folder / "original.onnx"
    )
    assert blamed(report) == [("conversion", name)]
    assert words in report.culprits[0].message
    assert report.culprits[0].impact > 0.9
    (evidence,) = report._evidence
    assert name in [x.name for x in evidence.piece.nodes]
    assert (evidence.backend, evidence.got.keys()) == ("exact", evidence.expected.keys())
    assert json.loads(report.to_json())["conversion"]["matched"] == len(report.nodes)


@pytest.mark.parametrize("keep_io_types", [True, False])
@pytest.mark.parametrize(
    ("build", "shape"), [(perceptron, (16, 32)), (convolution, (1, 3, 12, 12))]
)
def test_float16_costs_only_losses(build, shape, keep_io_types):
    converted = float16(build(), keep_io_types)
    assert_only_losses(lt.audit(converted, {"x": normal(*shape)}, original=build()))
    assert_only_losses(lt.audit(converted, original=build()))


def test_an_encoder_has_no_break_in_float16_or_int8(tmp_path):
    original = build_encoder(faulty=False)
    for converted in (float16(original), dynamic(original, tmp_path)):
        assert_only_losses(lt.audit(converted, original=original))


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("layout", ["QDQ", "QOperator"])
def test_a_dropped_relu_is_no_saturation(tmp_path, per_channel, layout):
    x, options = normal(1, 3, 12, 12), {"quant_format": quantization.QuantFormat[layout]}
    converted = static(convolution(), tmp_path, x, per_channel=per_channel, **options)
    assert_only_losses(lt.audit(converted, {"x": x}, original=convolution()))


def test_clipped_outliers_are_a_loss_and_a_saturated_scale_a_break(tmp_path):
    x = normal(16, 32)
    converted = static(perceptron(), tmp_path, x)
    x[0, 0] = 12
    assert_only_losses(lt.audit(converted, {"x": x}, original=perceptron()))
    edit_weight(converted, "up_out_scale", lambda scale: scale / 8)
    report = lt.audit(converted, {"x": x}, original=perceptron())
    assert blamed(report) == [("conversion", "up_out_QuantizeLinear")]


def test_an_overflow_is_named_though_the_backend_hides_it():
    links = [("square", "Mul", "x"), ("shift", "Add", "one"), ("root", "Sqrt")]
    original = chain([64], *links, one=1)
    report = lt.audit(float16(original), {"x": normal(64) * 300}, original=original)
    assert blamed(report) == [("conversion", "square")]
    assert "overflows float16" in report.culprits[0].message
    assert report.culprits[0].impact == 1
    (note,) = report.notes
    assert "hides the overflow at 'square'" in note


def test_an_overflow_that_does_no_harm_is_no_break():
    original = chain([64], ("square", "Mul", "x"), ("squash", "Tanh"))
    assert (
        lt.audit(float16(original), {"x": normal(64) * 300}, original=original).verdict == "clean"
    )


@pytest.mark.parametrize("lowest", [-np.inf, -65504, -1e4])
def test_a_mask_may_be_clamped_or_become_infinite(lowest):
    original = chain([8, 4], ("mask", "Add", "m"), ("softmax", "Softmax"), m=[0, 0, 0, -3.4e38])
    converted = float16(original)
    edit_weight(converted, "m", lambda _: np.float16([0, 0, 0, lowest]))
    report = lt.audit(converted, original=original)
    assert_only_losses(report)
    assert max(x.error for x in report.conversion.losses) < 0.01


def test_a_wrong_weight_is_more_than_the_types_explain(tmp_path):
    half, int8 = float16(perceptron()), dynamic(perceptron(), tmp_path)
    edit_weight(half, "b", lambda b: b * np.float16(1.05))
    edit_weight(int8, "a_quantized", lambda a: a.T)
    assert blamed(lt.audit(half, original=perceptron())) == [("conversion", "down")]
    assert blamed(lt.audit(int8, original=perceptron())) == [("conversion", "up_quant")]


@pytest.mark.parametrize("output", ["conv_out", "norm_out"])
def test_a_folded_normalisation_is_no_change(output):
    w, scale = normal(4, 3, 1, 1), np.float32([1, 2, 3, 4])
    links = [("conv", "Conv", "w"), ("norm", "BatchNormalization", "s", "z", "z", "v")]
    original = chain([1, 3, 8, 8], *links, ("act", "Relu"), w=w, s=scale, z=scale * 0, v=scale)
    w = w * (scale / np.sqrt(scale + 1e-5)).reshape(4, 1, 1, 1)
    folded = chain([1, 3, 8, 8], links[0], ("act", "Relu"), w=w)
    folded.graph.node[0].output[0] = folded.graph.node[1].input[0] = output
    assert lt.audit(folded, original=original).verdict == "clean"
    edit_weight(folded, "w", lambda w: w * np.float32(1.01))
    assert blamed(lt.audit(folded, original=original)) == [("conversion", "conv")]


def test_impact_outranks_local_error():
    def two_branches(faint, loud):
        nodes = [
            node("Mul", ["x", "a"], ["p"], name="faint"),
            node("Mul", ["x", "b"], ["q"], name="loud"),
            node("Add", ["p", "q"], ["y"]),
        ]
        return model(nodes, [tensor("x", [9])], ["y"], {"a": faint, "b": loud})

    right, wrong = np.float32([[1e-3], [1]]), np.float32([[2e-3], [1.1]])
    loud, faint = lt.audit(two_branches(*wrong), original=two_branches(*right)).culprits
    assert (loud.nodes, faint.nodes) == (["loud"], ["faint"])
    assert loud.error < faint.error
    assert (loud.impact, faint.impact) == pytest.approx((0.99, 0.01), abs=0.002)


def test_narrowed_nodes_are_ordered_by_impact():
    def round_products(proto):
        for each in [x for x in proto.graph.node if x.op_type == "Mul"]:
            name, each.output[0] = each.output[0], f"{each.output[0]}/wide"
            proto.graph.node.append(node("Cast", [f"{name}/wide"], [f"{name}/half"], to=10))
            proto.graph.node.append(node("Cast", [f"{name}/half"], [name], to=1))

    nodes = [
        node("Mul", ["x", "a"], ["p"], name="faint"),
        node("Mul", ["x", "b"], ["q"], name="loud"),
        node("Add", ["p", "q"], ["y"]),
    ]
    weights = {"a": np.float32([1e-5]), "b": np.float32([1.1])}
    graph = model(nodes, [tensor("x", [99])], ["y"], weights)
    report = lt.audit(graph, backend=editing(round_products))
    assert blamed(report) == [("precision", "loud", "faint")]
    assert [x.impact > 0.9 for x in report.nodes[:2]] == [False, True]


def test_raise_if_failed_names_the_culprits():
    original = chain([4], ("a", "Neg"))
    lt.audit(original, original=original).raise_if_failed()
    with pytest.raises(AssertionError, match=r"'faulty'\nFAULTY.*\n.*\n 1. a \(Abs\)  conversion"):
        lt.audit(chain([4], ("a", "Abs")), original=original).raise_if_failed()


def test_a_runtime_may_quantise_the_other_factor_of_a_quantised_weight():
    nodes = [node("DequantizeLinear", ["q", "scale"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    weights = {"q": (normal(32, 32) * 15).astype(np.int8), "scale": np.array(0.01, np.float32)}
    assert lt.audit(model(nodes, [tensor("x", [16, 32])], ["y"], weights)).verdict == "clean"


def test_a_fused_quantised_softmax_may_be_a_step_off(tmp_path):
    original, x = (
        chain([64, 16], ("scale", "Mul", "k"), ("softmax", "Softmax"), k=2),
        normal(64, 16),
    )
    unsigned = quantization.QuantType.QUInt8
    converted = static(original, tmp_path, x, activation_type=unsigned, weight_type=unsigned)
    assert_only_losses(lt.audit(converted, {"x": x}, original=original))


def test_a_name_with_another_shape_has_another_meaning():
    original = chain([2, 3], ("exp", "Exp"), ("total", "ReduceSum"))
    turned = chain([2, 3], ("turn", "Transpose"), ("exp", "Exp"), ("total", "ReduceSum"))
    assert lt.audit(turned, original=original).verdict == "clean"
