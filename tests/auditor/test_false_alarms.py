"""Right answers that differ from the reference's, and the wrong ones beside them."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import leantensor as lt
from tests.auditor.planting import (
    editing,
    replacing,
    wrapping,
)
from tests.graph.building import BACKENDS, RUNTIMES, model, node, tensor

RNG = np.random.default_rng(0)


def audit_one(op_type, x, backend, weights=None, inputs=None, **attributes):
    nodes = [node(op_type, inputs or ["x"], ["y"], **attributes)]
    single = model(nodes, [tensor("x", x.shape, x.dtype)], [tensor("y", None, x.dtype)], weights)
    return lt.audit(single, {"x": x}, backend=backend)


def to_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize("before", [to_bfloat16, np.asarray])
def test_bfloat16_is_one_finding_despite_cancellation_and_overflow(before):
    lowest = numpy_helper.from_array(np.finfo(np.float32).min)
    nodes = [
        node("Constant", [], ["lowest"], value=lowest),
        node("Mul", ["keep", "lowest"], ["mask"]),
        node("Add", ["x", "shift"], ["sum"]),
    ]
    weights = {"keep": np.float32([0, 1]), "shift": RNG.standard_normal(5000, np.float32)}
    masked = model(nodes, [tensor("x", [5000])], ["mask", "sum"], weights)
    (culprit,) = lt.audit(masked, backend=wrapping(before, to_bfloat16)).culprits
    assert (culprit.kind, len(culprit.nodes)) == ("precision", 3)
    assert "computed in bfloat16;" in culprit.message


def test_a_faulty_node_may_leave_an_output_unnamed():
    weights = {name: RNG.standard_normal((1, 4, 4), np.float32) for name in "wr"}
    nodes = [node("RNN", ["x", "w", "r"], ["", "y"], hidden_size=4)]
    recurrent = model(nodes, [tensor("x", [3, 2, 4])], ["y"], weights)
    report = lt.audit(recurrent, backend=wrapping(np.asarray, lambda x: x * 1.001))
    assert [culprit.kind for culprit in report.culprits] == ["op"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_resize_rounds_its_size_in_the_type_of_the_scale(backend):
    x = RNG.standard_normal((1, 1, 30, 90), np.float32)
    report = audit_one("Resize", x, backend, {"s": np.float32([1, 1, 0.7, 0.7])}, ["x", "", "s"])
    assert report.verdict == "clean"
    assert report.nodes[0].shapes.endswith("[1, 1, 21, 63]")


@pytest.mark.parametrize("backend", RUNTIMES)
def test_what_a_right_node_does_is_right_at_the_output_too(backend):
    x = RNG.standard_normal((1, 2, 14, 900), np.float32)
    sizes = {"s": np.int64([1, 2, 42, 1100])}
    assert (
        audit_one("Resize", x, backend, sizes, ["x", "", "", "s"], mode="cubic").verdict == "clean"
    )
    nodes = [node("Cast", ["x"], ["y"], to=TensorProto.UINT8)]
    cast = model(nodes, [tensor("x", [2])], [tensor("y", [2], np.uint8)])
    assert lt.audit(cast, {"x": np.float32([-9, 300])}, backend=backend).verdict == "clean"


@pytest.mark.parametrize("backend", RUNTIMES)
def test_the_sum_of_a_blank_image_may_drift(backend):
    blank = np.full((1, 1, 256, 256), 0.1, np.float32)
    assert audit_one("GlobalAveragePool", blank, backend).verdict == "clean"


def test_the_sum_of_a_varied_image_may_not():
    backend = wrapping(np.asarray, lambda x: x * 1.0002)
    varied = RNG.random((1, 1, 256, 256), np.float32)
    assert audit_one("GlobalAveragePool", varied, backend).verdict == "faulty"


@pytest.mark.parametrize("backend", RUNTIMES)
def test_a_slice_to_the_end_is_clean(backend):
    nodes = [
        node("Constant", [], ["end"], value=numpy_helper.from_array(np.int64([2**63 - 1]))),
        node("Slice", ["x", "start", "end"], ["y"]),
    ]
    sliced = model(nodes, [tensor("x", [5])], ["y"], {"start": np.int64([1])})
    assert lt.audit(sliced, backend=backend).verdict == "clean"


def test_a_float32_constant_in_the_definition_is_no_fault():
    sixth = float(np.float32(1 / 6))
    as_defined = replacing("HardSwish", lambda xs, _: [xs[0] * np.clip(xs[0] * sixth + 0.5, 0, 1)])
    assert audit_one("HardSwish", RNG.standard_normal(99), as_defined).verdict == "clean"


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_precision_that_the_device_lacks_is_noted(precision):
    x, w = RNG.standard_normal((2, 64, 64), np.float32)
    report = audit_one("MatMul", x, f"openvino:precision={precision}", {"w": w}, ["x", "w"])
    assert bool(report.notes) == (precision == "bf16" and not report.culprits)


@pytest.mark.parametrize("backend", RUNTIMES)
@pytest.mark.parametrize(
    ("shape", "inputs", "target"),
    [
        ((42, 70), ["x", "", "", "s"], np.int64([1, 1, 6, 20])),
        ((2, 54), ["x", "", "s"], np.float32([1, 1, 1, 58 / 54])),
    ],
)
def test_nearest_may_settle_a_tie_either_way(backend, shape, inputs, target):
    x = RNG.standard_normal((1, 1, *shape), np.float32)
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert audit_one("Resize", x, backend, {"s": target}, inputs, **modes).verdict == "clean"


@pytest.mark.parametrize(("scale", "wrong"), [(0.5, "round_prefer_ceil"), (0.7, "floor")])
def test_nearest_may_not_use_another_mode(scale, wrong):
    def edit(proto):
        proto.graph.node[0].attribute.extend(node("Resize", [], [], nearest_mode=wrong).attribute)

    x, scales = RNG.standard_normal(30, np.float32), {"s": np.float32([scale])}
    report = audit_one("Resize", x, editing(edit), scales, ["x", "", "s"])
    assert [culprit.kind for culprit in report.culprits] == ["op"]


@pytest.mark.parametrize("rounded", [["w"], ["w", "b"]])
def test_weights_alone_in_bfloat16_are_a_precision_finding(rounded):
    weights = {"w": RNG.standard_normal((9, 9), np.float32), "b": RNG.random(9, np.float32)}
    shapes = [weights[name].shape for name in rounded]
    backend = wrapping(lambda x: to_bfloat16(x) if x.shape in shapes else x, np.asarray)
    report = audit_one("Gemm", RNG.random((4, 9), np.float32), backend, weights, ["x", "w", "b"])
    assert [culprit.kind for culprit in report.culprits] == ["precision"]


def test_a_scalar_that_rounds_alike_in_two_formats_does_not_name_the_other():
    weights = {"a": np.float32(2**0.5), "b": np.float32(0.3), "c": np.float32(0.7)}
    nodes = [node("Mul", ["x", name], [name.upper()]) for name in weights]
    backend = wrapping(lambda x: x if x.ndim else to_bfloat16(x), np.asarray)
    scaled = model(nodes, [tensor("x", [99])], list("ABC"), weights)
    (culprit,) = lt.audit(scaled, backend=backend).culprits
    assert "in bfloat16;" in culprit.message


def test_an_empty_constant_on_openvino():
    empty = numpy_helper.from_array(np.zeros(0, np.int64))
    nodes = [node("Constant", [], ["shape"], value=empty), node("Reshape", ["x", "shape"], ["y"])]
    report = lt.audit(model(nodes, [tensor("x", [1])], ["y"]), backend="openvino:precision=f32")
    assert report.verdict == "clean"
