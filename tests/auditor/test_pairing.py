"""Holding a copy to its original when names, shapes or outputs have changed."""

import copy

import numpy as np
import onnx
import pytest

import leantensor as lt
from leantensor.cli.demo_model import build_encoder
from tests.auditor.planting import blamed, normal
from tests.auditor.test_conversion import chain, dynamic, edit_weight, float16, perceptron
from tests.graph.building import model, node, tensor


def renamed(proto, rename=lambda position: f"v{position}"):
    """Every tensor and node gets a new name; nodes keep theirs after `was_`."""
    proto, names = copy.deepcopy(proto), {"": ""}

    def new(name):
        return names.setdefault(name, rename(len(names)))

    for each in proto.graph.node:
        each.input[:], each.output[:] = map(new, list(each.input)), map(new, list(each.output))
        each.name = f"was_{each.name}"
    graph = proto.graph
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = new(value.name)
    return proto


def with_operator(proto, name, op_type):
    proto = copy.deepcopy(proto)
    next(x for x in proto.graph.node if x.name == name).op_type = op_type
    return proto


def audit(converted, original, inputs=None):
    return lt.audit(converted, inputs, original=original, backend="numpy")


def two_outputs(*names):
    nodes = [node("Sin", ["x"], ["a"], name="sin"), node("Cos", ["x"], ["b"], name="cos")]
    return model([x for x in nodes if x.output[0] in names], [tensor("x", [9])], list(names))


@pytest.mark.parametrize("rename", [copy.deepcopy, renamed])
@pytest.mark.parametrize(("kept", "lost"), [("a", "cos"), ("b", "sin")])
def test_a_dropped_output_is_a_culprit(rename, kept, lost):
    report = audit(rename(two_outputs(kept)), two_outputs("a", "b"))
    assert blamed(report) == [("conversion", lost)]
    assert lost in report.to_html()


def test_an_added_output_is_not_vouched_for():
    assert audit(two_outputs("a", "b"), two_outputs("a")).verdict == "incomplete"


def test_a_renamed_output_is_still_compared():
    original = chain([4], ("a", "Neg"), ("b", "Abs"), ("c", "Exp"))
    assert audit(renamed(original), original).verdict == "clean"
    changed = renamed(with_operator(original, "c", "Sin"))
    assert blamed(audit(changed, original)) == [("conversion", "was_c")]


def test_a_missing_input_is_trouble():
    both = model([node("Add", ["x", "z"], ["y"])], [tensor("x", [2]), tensor("z", [2])], ["y"])
    with pytest.raises(ValueError, match="the original takes the input 'z'"):
        audit(chain([2], ("a", "Neg")), both)


@pytest.mark.parametrize("shift", [None, 1, 3])
def test_inner_tensors_are_paired_by_value(shift):
    """With a shift, both models use the same names for different tensors."""
    original = build_encoder(faulty=False)
    changed = with_operator(build_encoder(faulty=True), "layer3/mlp/relu", "Elu")
    rename = (lambda at: f"v{at + shift}") if shift else (lambda at: f"w{at}")
    theirs = renamed(original)
    for each in theirs.graph.node:
        each.name = each.name.removeprefix("was_")
    right = audit(renamed(original, rename), theirs)
    assert (right.verdict, right.conversion.matched) == ("clean", len(original.graph.node))
    assert blamed(audit(renamed(changed, rename), theirs)) == [
        ("conversion", "was_layer1/attention/softmax"),
        ("conversion", "was_layer3/mlp/relu"),
    ]


def test_converted_tensors_are_paired_by_value(tmp_path):
    original = build_encoder(faulty=False)
    for converted in (float16(original), dynamic(original, tmp_path)):
        assert audit(renamed(converted), original).verdict == "clean"
        changed = renamed(with_operator(converted, "layer2/mlp/relu", "Sigmoid"))
        assert blamed(audit(changed, original)) == [("conversion", "was_layer2/mlp/relu")]


def test_a_product_is_not_taken_for_its_sum_with_a_small_bias():
    weights = {"w": normal(32, 32), "b": normal(32, seed=1) / 300}
    original = chain([16, 32], ("layer", "Gemm", "w", "b"), ("act", "Relu"), **weights)
    split = chain([16, 32], ("mm", "MatMul", "w"), ("add", "Add", "b"), ("act", "Relu"), **weights)
    assert audit(renamed(float16(split)), original).verdict == "clean"


@pytest.mark.parametrize("rename", [copy.deepcopy, renamed])
def test_a_wrong_formula_is_named_whole(rename):
    original = chain([64], ("a", "Neg"), ("act", "Softsign"), ("b", "Exp"), ("c", "Sin"))
    nodes = [
        node("Neg", ["x"], ["a_out"], name="a"),
        node("Abs", ["a_out"], ["size"], name="abs"),
        node("Add", ["size", "two"], ["below"], name="add"),
        node("Div", ["a_out", "below"], ["act_out"], name="div"),
        node("Exp", ["act_out"], ["b_out"], name="b"),
        node("Sin", ["b_out"], ["c_out"], name="c"),
    ]
    spelt = model(nodes, [tensor("x", [64])], ["c_out"], {"two": np.float32(2)})
    (culprit,) = audit(rename(spelt), original).culprits
    assert {name.removeprefix("was_") for name in culprit.nodes} == {"abs", "add", "div"}
    edit_weight(spelt, "two", lambda two: two / 2)
    assert audit(rename(spelt), original).verdict == "clean"


@pytest.mark.parametrize("rename", [copy.deepcopy, renamed])
@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_a_changed_shape_is_blamed_and_not_the_node_that_it_breaks(rename, backend):
    def build(keepdims):
        nodes = [
            node("ReduceMean", ["x", "axes"], ["mean"], name="mean", keepdims=keepdims),
            node("Exp", ["mean"], ["e"], name="exp"),
            node("Sub", ["x", "e"], ["y"], name="sub"),
        ]
        return model(nodes, [tensor("x", [3, 5])], ["y"], {"axes": [1]})

    report = lt.audit(rename(build(0)), original=build(1), backend=backend)
    assert [(kind, x.removeprefix("was_")) for kind, x in blamed(report)] == [
        ("conversion", "mean")
    ]


def norms(count):
    """Each layer squares values of about 300, and scales them back."""
    nodes, last = [], "x"
    for n in range(count):
        nodes += [
            node("Mul", [last, last], [f"s{n}"], name=f"square{n}"),
            node("Add", [f"s{n}", "one"], [f"a{n}"], name=f"add{n}"),
            node("Sqrt", [f"a{n}"], [f"r{n}"], name=f"root{n}"),
        ]
        last = f"r{n}"
    built = model(nodes, [tensor("x", [64])], [tensor(last, [64])], {"one": np.float32(1)})
    return onnx.shape_inference.infer_shapes(built)


@pytest.mark.parametrize("kind", ["conversion", "model"])
@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_every_span_that_overflows_is_reported(kind, backend):
    original = norms(3) if kind == "conversion" else None
    report = lt.audit(
        float16(norms(3)), {"x": normal(64) * 300}, original=original, backend=backend
    )
    assert blamed(report) == [(kind, f"square{n}") for n in range(3)]
    assert [x.impact for x in report.culprits] == [1] * 3
    assert sorted(x.span for x in report.culprits)[0] == ["square0", "add0", "root0"]


def test_a_wrong_weight_is_found_behind_an_overflow():
    links = [("square", "Mul", "x"), ("root", "Sqrt"), ("scale", "Mul", "k")]
    original = chain([64], *links, k=0.5)
    converted = float16(original)
    edit_weight(converted, "k", lambda k: k * np.float16(1.25))
    report = audit(converted, original, {"x": normal(64) * 300})
    assert blamed(report) == [("conversion", "scale"), ("conversion", "square")]


@pytest.mark.parametrize("ruin", [np.nan, 0.0])
def test_each_of_several_ruinous_breaks_has_its_whole_impact(ruin):
    def build(factor):
        links = [("first", "Mul", "a"), ("act", "Sin"), ("second", "Mul", "b")]
        return chain([64], *links, a=factor, b=factor)

    report = audit(build(ruin), build(2))
    assert blamed(report) == [("conversion", "first"), ("conversion", "second")]
    assert [x.impact for x in report.culprits] == pytest.approx([1, 1])


def test_a_large_loss_is_said_with_its_place(tmp_path):
    x = normal(16, 32)
    x[:, 0] = 200
    original = perceptron()
    edit_weight(original, "a", lambda a: a * (np.arange(32) > 0).astype(np.float32)[:, None])
    report = audit(dynamic(original, tmp_path), original, {"x": x})
    assert (report.verdict, report.outputs[0].error_to_original > 0.1) == ("clean", True)
    assert "'up_quant'" in report.notes[0]


def test_random_nodes_leave_the_rest_compared():
    def build(op_type):
        nodes = [
            node("RandomNormalLike", ["x"], ["noise"], name="noise"),
            node(op_type, ["noise"], ["y"], name="last"),
        ]
        return model(nodes, [tensor("x", [9])], ["y"])

    assert audit(build("Sin"), build("Sin")).verdict == "incomplete"
    assert blamed(audit(build("Cos"), build("Sin"))) == [("conversion", "last")]


def test_a_quantised_gemm_with_a_small_bias_is_no_break(tmp_path):
    original = chain([4, 64], ("g", "Gemm", "w", "b"), w=normal(64, 64) / 10, b=normal(64) / 500)
    assert audit(dynamic(original, tmp_path), original).verdict == "clean"


def test_levels_that_keep_a_name_are_no_break(tmp_path):
    nodes = [
        node("Gather", ["table", "ids"], ["rows"], name="gather"),
        node("Transpose", ["rows"], ["turned"], name="turn"),
        node("MatMul", ["turned", "w"], ["y"], name="product"),
    ]
    weights = {"table": normal(50, 32) * 3000, "w": normal(16, 8)}
    original = model(nodes, [tensor("ids", [16], np.int64)], [tensor("y", [32, 8])], weights)
    assert audit(dynamic(original, tmp_path), original).verdict == "clean"
