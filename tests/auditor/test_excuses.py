"""An excuse covers only what it explains, and what was not checked is never called right."""

import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import leantensor as lt
from leantensor.auditor.minimise import minimise
from leantensor.cli.demo_model import build_encoder
from tests.auditor.planting import (
    blamed,
    change,
    computing,
    editing,
    fuses,
    normal,
    replacing,
    wrapping,
)
from tests.graph.building import RUNTIMES, dense_layer, graph, model, node, tensor

CASES = Path(__file__).parents[1] / "data" / "audit-cases"


def single(op_type, x, outputs=("y",), weights=None, **attributes):
    nodes = [node(op_type, ["x", *(weights or ())], outputs, name="n", **attributes)]
    declared = [onnx.ValueInfoProto(name=name) for name in outputs]
    return model(nodes, [tensor("x", x.shape, x.dtype)], declared, weights), {"x": x}


def test_a_nan_excuses_only_what_it_reaches():
    x = normal(100, 10)
    x[7, 3] = np.nan
    case = single("ArgMax", x, axis=1)
    zeros = replacing("ArgMax", lambda _, right: [np.zeros_like(right[0])])
    assert blamed(lt.audit(*case, backend=zeros)) == [("op", "n")]
    skipping = replacing("ArgMax", lambda xs, _: [np.nanargmax(xs[0], 1, keepdims=True)])
    report = lt.audit(*case, backend=skipping)
    assert (report.verdict, report.outputs[0].status) == ("incomplete", "unchecked")


def test_a_nan_does_not_excuse_another_that_it_does_not_reach():
    x = np.float32([np.nan, 1, 2])
    spreading = replacing("Relu", lambda _, right: [right[0] + np.float32([0, np.nan, 0])])
    assert blamed(lt.audit(*single("Relu", x), backend=spreading)) == [("op", "n")]


def with_spare_input(proto):
    """No node reads it, so a backend can tell the whole model from any piece of it."""
    proto.graph.input.append(tensor("spare", [1]))
    return proto


@pytest.mark.parametrize("beside", ["Neg", "RandomNormalLike"])
def test_an_unrelated_random_node_leaves_a_wrong_output_unexplained(beside):
    def backend(path, feeds):
        results = lt.GraphModel(path).execute(feeds)
        return results | {"y": results["y"] * 2} if "spare" in feeds else results

    nodes = [node("Exp", ["x"], ["y"]), node(beside, ["x"], ["z"])]
    whole = with_spare_input(model(nodes, [tensor("x", [9])], ["y", "z"]))
    report = lt.audit(whole, backend=backend)
    assert (report.verdict, report.ok) == ("unexplained", False)
    assert report.outputs[0].status == "differs"


def to_tensorfloat32(x, cut=False):
    bits = x.view(np.uint32) + np.uint32(0 if cut else 0x1000)
    return (bits & np.uint32(0xFFFFE000)).view(np.float32)


@pytest.mark.parametrize("cut", [False, True])
def test_other_faults_are_found_beside_a_precision_finding(cut, tmp_path):
    narrow = wrapping(lambda x: to_tensorfloat32(x, cut), np.asarray, only=["MatMul"])

    def backend(path, feeds):
        proto = onnx.load(path)
        fuses("MatMul", "Relu", "Elu", only="layer2")(proto)
        for each in proto.graph.node:
            if each.op_type == "LayerNormalization" and each.name.startswith("layer1/mlp"):
                del each.attribute[:]
                each.attribute.append(onnx.helper.make_attribute("epsilon", 1e-3))
        onnx.save(proto, tmp_path / "edited.onnx")
        return narrow(tmp_path / "edited.onnx", feeds)

    report = lt.audit(build_encoder(faulty=False), backend=backend)
    fusion, op, precision = blamed(report)
    assert fusion == ("fusion", "layer2/mlp/up", "layer2/mlp/relu")
    assert (op[0], op[1].startswith("layer1/mlp"), len(op)) == ("op", True, 2)
    assert (precision[0], len(precision)) == ("precision", 1 + 28)
    (message,) = (x.message for x in report.culprits if x.kind == "precision")
    assert "computed in tensorfloat32" in message
    assert "use_tf32=0" in message


def test_softmax_earns_room_from_the_reduced_axis_alone():
    off = replacing("Softmax", lambda _, right: [right[0] * np.float32(1 + 1.5e-5)])
    assert blamed(lt.audit(*single("Softmax", normal(100_000, 4)), backend=off)) == [("op", "n")]


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_an_unsorted_top_k_may_reorder_pairs_but_not_split_them(order):
    case = single("TopK", normal(5, 9), "vi", {"k": [3]}, sorted=0)
    reordered = replacing("TopK", lambda _, right: [x[:, order] for x in right])
    assert lt.audit(*case, backend=reordered).verdict == "clean"
    split = replacing("TopK", lambda _, right: [right[0][:, order], right[1][:, [1, 2, 0]]])
    assert blamed(lt.audit(*case, backend=split)) == [("op", "n")]


@pytest.mark.parametrize(
    ("op_type", "dtype"), [("Exp", np.float64), ("Relu", np.float64), ("Shape", np.int32)]
)
def test_a_result_of_another_type_is_wrong(op_type, dtype):
    retyped = replacing(op_type, lambda _, right: [right[0].astype(dtype)])
    assert blamed(lt.audit(*single(op_type, normal(9)), backend=retyped)) == [("op", "n")]


@pytest.mark.parametrize("x", [np.zeros((0, 4), np.float32), np.full((2, 4), np.nan, np.float32)])
def test_inputs_that_hold_no_numbers_check_nothing(x):
    layer = dense_layer()
    layer.graph.node.insert(0, node("Neg", ["b"], ["unused"]))
    report = lt.audit(layer, {"x": x})
    assert (report.verdict, report.ok) == ("incomplete", False)
    assert {"matmul", "add"} <= {x.name for x in report.unchecked}


@pytest.mark.parametrize("reference", ["onnxruntime", "onnxruntime:optimize=off"])
def test_a_runtime_is_never_its_own_judge(reference):
    folder = CASES / "ort_maxpool_same_dilated"
    report = lt.audit(folder / "model.onnx", folder / "inputs.npz", reference=reference)
    assert (blamed(report), report.reference) == ([("op", "n3")], "exact")
    verdict = "incomplete" if reference == "onnxruntime" else "clean"
    assert lt.audit(dense_layer(), reference=reference).verdict == verdict


def plainly(terms, axis=0):
    return np.take(np.add.accumulate(terms, axis, dtype=terms.dtype), -1, axis)


EQUAL_ROWS = np.tile(normal(1, 24), (6000, 1))
PLAIN_SUMS = {
    "ReduceSum": (EQUAL_ROWS, {"axes": [0]}, {"keepdims": 0}, lambda x, *_: plainly(x)),
    "ReduceMean": (
        EQUAL_ROWS,
        {"axes": [0]},
        {"keepdims": 0},
        lambda x, *_: plainly(x) / np.float32(len(x)),
    ),
    "CumSum": (EQUAL_ROWS, {"axis": 0}, {}, lambda x, *_: np.add.accumulate(x)),
    "GlobalAveragePool": (
        EQUAL_ROWS.T[None],
        {},
        {},
        lambda x: plainly(x, 2)[..., None] / np.float32(6000),
    ),
    "AveragePool": (
        EQUAL_ROWS.T[None],
        {},
        {"kernel_shape": [6000]},
        lambda x: plainly(x, 2)[..., None] / np.float32(6000),
    ),
    "ScatterND": (
        np.zeros((1, 24), np.float32),
        {"at": np.zeros((6000, 1), np.int64), "updates": EQUAL_ROWS},
        {"reduction": "add"},
        lambda x, at, updates: plainly(updates)[None],
    ),
    "MatMul": (
        np.full((1, 6000), 0.3, np.float32),
        {"w": EQUAL_ROWS},
        {},
        lambda x, w: plainly(x.T * w)[None],
    ),
    "Softmax": (
        np.float32([[0] + [-17.5] * 60_000]),
        {},
        {},
        lambda x: np.exp(x) / plainly(np.exp(x), 1),
    ),
}


@pytest.mark.parametrize("op_type", PLAIN_SUMS)
def test_a_plain_sum_is_right_and_a_fault_beside_it_is_not(op_type):
    x, weights, attributes, loop = PLAIN_SUMS[op_type]
    case = single(op_type, x, weights=weights, **attributes)
    report = lt.audit(*case, backend=replacing(op_type, lambda xs, _: [loop(*xs)]))
    assert (report.verdict, report.nodes[0].error > 1e-5) == ("clean", True)
    off = replacing(op_type, lambda xs, _: [loop(*xs) * np.float32(1.01)])
    assert blamed(lt.audit(*case, backend=off)) == [("op", "n")]


@pytest.mark.parametrize("lanes", [2, 8])
def test_equal_terms_may_drift_in_any_order(lanes):
    case = single("ReduceSum", EQUAL_ROWS, weights={"axes": [0]}, keepdims=0)
    in_lanes = replacing("ReduceSum", lambda xs, _: [plainly(xs[0].reshape(-1, lanes, 24)).sum(0)])
    assert lt.audit(*case, backend=in_lanes).verdict == "clean"


def test_the_equal_terms_of_one_sum_do_not_excuse_another():
    x = EQUAL_ROWS.copy()
    x[:, 0] = np.abs(normal(6000))
    one_off = np.float32([1.0001] + [1] * 23)
    backend = replacing("ReduceSum", lambda xs, _: [plainly(xs[0]) * one_off])
    case = single("ReduceSum", x, weights={"axes": [0]}, keepdims=0)
    assert blamed(lt.audit(*case, backend=backend)) == [("op", "n")]


def test_a_float16_sum_that_stalls_is_right_but_said_and_excuses_no_other_result():
    case = single("ReduceSum", np.ones((4096, 3), np.float16), weights={"axes": [0]}, keepdims=0)
    report = lt.audit(*case, backend=replacing("ReduceSum", lambda xs, _: [plainly(xs[0])]))
    assert report.verdict == "clean"
    assert "off by 0.5" in report.notes[0]
    other = replacing("ReduceSum", lambda *_: [np.float16([3000] * 3)])
    assert blamed(lt.audit(*case, backend=other)) == [("op", "n")]


@pytest.mark.parametrize("harm", [0, 1])
def test_an_undefined_cast_excuses_only_what_follows_from_it(harm):
    nodes = [
        node("Cast", ["x"], ["i"], name="cast", to=TensorProto.INT64),
        node("Add", ["i", "eight"], ["y"], name="add"),
    ]
    casting = model(nodes, [tensor("x", [3])], [tensor("y", [3], np.int64)], {"eight": 8})

    def in_int32(each, operands, run):
        with np.errstate(all="ignore"):
            (result,) = run(operands) if each.op_type == "Add" else [operands[0].astype(np.int32)]
        return [result.astype(np.int32) + np.int64([0, 0, harm * (each.op_type == "Add")])]

    report = lt.audit(casting, {"x": np.float32([-np.inf, 1, 2])}, backend=computing(in_int32))
    assert (report.verdict, blamed(report)) == (("clean", []), ("faulty", [("op", "add")]))[harm]


def test_a_tie_in_one_row_does_not_excuse_a_fusion_in_another():
    nodes = [
        node("Exp", ["x"], ["e"], name="exp"),
        node("ArgMax", ["e"], ["y"], name="pick", axis=1),
    ]
    x = normal(50, 4)
    x[:25] = 1 + np.float32([0, 1e-7, 0, 2e-7])
    picking = model(nodes, [tensor("x", [50, 4])], [tensor("y", None, np.int64)])
    report = lt.audit(picking, {"x": x}, backend=editing(fuses("Exp", "ArgMax", "ArgMin")))
    assert blamed(report) == [("fusion", "exp", "pick")]


def test_a_large_error_that_rounding_explains_is_said_with_its_place():
    folder = CASES / "clean_near_tie_argmax"
    report = lt.audit(
        folder / "model.onnx", folder / "inputs.npz", backend="openvino:precision=f32"
    )
    (note,) = report.notes
    assert (report.verdict, report.outputs[0].status) == ("clean", "rounding")
    assert f"off by {report.outputs[0].error:.2g}" in note
    assert "grows most at 'n2'" in note


@pytest.mark.parametrize("shape", [(4, 64), (2, 16, 768), (3, 4096)])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_wrong_epsilon_is_caught_on_unit_variance(shape, is_trained):
    gain, bias = (normal(shape[-1], seed=seed) * is_trained for seed in (1, 2))
    weights = {"gain": 1 + gain / 4, "bias": bias / 4}
    case = single("LayerNormalization", normal(*shape), weights=weights, epsilon=1e-6)

    def default_epsilon(proto):
        del proto.graph.node[0].attribute[:]

    assert blamed(lt.audit(*case, backend=editing(default_epsilon))) == [("op", "n")]
    assert [lt.audit(*case, backend=x.values[0]).verdict for x in RUNTIMES] == ["clean"] * 2


def test_a_node_that_varies_is_named():
    runs = itertools.count()

    def racing(_, right):
        return [right[0] + np.float32(next(runs) % 10 == 7)]

    report = lt.audit(dense_layer(), backend=replacing("Add", racing))
    assert blamed(report) == [("op", "add")]
    assert "varies from run to run" in report.culprits[0].message


def test_a_fault_that_needs_a_declared_output_is_named():
    def only_if_declared(proto):
        if all(x.type.tensor_type.HasField("shape") for x in proto.graph.output):
            change("Relu", "Abs")(proto)

    relu = model([node("Relu", ["x"], ["y"], name="n")], [tensor("x", [9])], [tensor("y", [9])])
    assert blamed(lt.audit(relu, backend=editing(only_if_declared))) == [("op", "n")]


@pytest.mark.parametrize("declared", [tensor("sum", [7, 5]), tensor("sum", None, np.int32)])
def test_a_declaration_that_stops_the_model_is_the_models_fault(declared):
    layer = dense_layer()
    layer.graph.value_info.append(declared)

    def strict(path, feeds):
        onnx.shape_inference.infer_shapes(onnx.load(path), check_type=True, strict_mode=True)
        return lt.GraphModel(path).execute(feeds)

    assert blamed(lt.audit(layer, backend=strict)) == [("model", "add")]
    assert lt.audit(layer, backend="numpy").verdict == "clean"


@pytest.mark.parametrize(
    ("error", "verdict", "culprits"),
    [(NotImplementedError, "incomplete", []), (RuntimeError, "faulty", [("op", "relu")])],
)
def test_only_a_lacking_operator_excuses_a_model_that_does_not_run(error, verdict, culprits):
    def refuse(*_):
        raise error("no Relu today")

    report = lt.audit(dense_layer(), backend=replacing("Relu", refuse))
    assert (report.verdict, blamed(report), report.ok) == (verdict, culprits, not culprits)


def test_a_model_that_fails_for_no_reason_of_any_piece_is_unexplained():
    def backend(path, feeds):
        if "spare" in feeds:
            raise RuntimeError("no")
        return lt.GraphModel(path).execute(feeds)

    report = lt.audit(with_spare_input(dense_layer()), backend=backend)
    assert (report.verdict, report.ok) == ("unexplained", False)


def test_an_index_out_of_range_is_the_models_fault():
    case = single("Gather", normal(3), weights={"at": [5]})
    assert blamed(lt.audit(*case)) == [("model", "n")]


def test_a_mask_that_became_infinite_is_the_models_fault_without_an_original():
    folder = CASES / "fp16_mask_times_inf"
    assert blamed(lt.audit(folder / "model.onnx", folder / "inputs.npz")) == [("model", "n5")]


@pytest.mark.parametrize("condition", [["Identity", ["go"]], ["GreaterOrEqual", ["i", "zero"]]])
def test_an_endless_loop_is_refused(condition, monkeypatch):
    if condition[0] != "Identity":  # only counting shows that this one does not end
        monkeypatch.setenv("LEANTENSOR_MOST_ITERATIONS", "500")
    body = graph(
        [node("Neg", ["value"], ["next"]), node(*condition, ["again"])],
        [tensor("i", [], np.int64), tensor("go", [], bool), tensor("value", [1])],
        [tensor("again", [], bool), tensor("next", [1])],
    )
    loop = node("Loop", ["trips", "", "x"], ["y"], name="loop", body=body)
    endless = model([loop], [tensor("x", [1])], ["y"], {"trips": 2**62, "zero": 0})
    with pytest.raises(ValueError, match=r"'loop' takes more than .* LEANTENSOR_MOST_ITERATIONS"):
        lt.audit(endless)


@given(
    st.integers(1, 60).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1))
    )
)
def test_minimise_finds_exactly_the_items_that_fail_together(case):
    count, guilty = case
    assert list(minimise(range(count), lambda items: guilty <= set(items))) == sorted(guilty)


def test_ties_do_not_excuse_a_step_in_one_direction():
    names = ["QuantizeLinear", "DequantizeLinear", "MatMul", "QuantizeLinear", "DequantizeLinear"]
    nodes = [
        node(x, [f"t{n}", *(["w"] if x == "MatMul" else ["s", "z"])], [f"t{n + 1}"], name=f"n{n}")
        for n, x in enumerate(names)
    ]
    weights = {"w": normal(64, 64) / 8, "s": np.float32(0.05), "z": np.int8(0)}
    quantised = with_spare_input(model(nodes, [tensor("t0", [8, 64])], ["t5"], weights))

    def shifted(path, feeds):
        step = np.float32(0.05 * ("spare" in feeds))
        return {
            name: x + step if step else x for name, x in lt.GraphModel(path).execute(feeds).items()
        }

    assert lt.audit(quantised, backend=shifted).verdict == "unexplained"
    assert lt.audit(quantised, backend="numpy").verdict == "clean"


def test_an_exact_tie_must_go_to_even():
    x, weights = np.float32([0.5, 2.5, 3.2]), {"scale": np.float32(1)}
    away = replacing("QuantizeLinear", lambda xs, _: [np.floor(xs[0] + 0.5).astype(np.uint8)])
    case = single("QuantizeLinear", x, weights=weights)
    assert (blamed(lt.audit(*case, backend=away)), lt.audit(*case).verdict) == (
        [("op", "n")],
        "clean",
    )


def test_a_lacking_operator_does_not_excuse_a_false_declaration():
    nodes = [node("Mystery", ["x"], ["u"], domain="acme"), node("Relu", ["x"], ["y"], name="relu")]
    outputs = [tensor("y", [4], np.int64), "u"]
    report = lt.audit(model(nodes, [tensor("x", [4])], outputs, domains=["acme"]))
    assert blamed(report) == [("model", "relu")]


@pytest.mark.parametrize("op_type", ["ReduceSum", "Shape"])
def test_an_output_of_an_empty_batch_checks_nothing(op_type):
    report = lt.audit(*single(op_type, np.zeros((0, 4), np.float32)))
    assert (report.verdict, report.ok) == ("incomplete", False)


def test_chaos_is_sensitivity_and_hides_no_fusion():
    """Each round triples the error, so the last tensor has nothing left of the first."""
    nodes = []
    for n in range(40):
        nodes.append(node("Mul", [f"t{n}", "k"], [f"m{n}"], name=f"mul{n}"))
        nodes.append(node("Sin", [f"m{n}"], [f"t{n + 1}"], name=f"sin{n}"))
    nodes.append(node("Tan", ["t40"], ["y"]))
    chaotic = model(nodes, [tensor("t0", [5000])], ["y"], {"k": np.float32(6.1)})
    report = lt.audit(chaotic)
    assert (report.verdict, "sensitive to rounding" in report.notes[0]) == ("clean", True)
    report = lt.audit(chaotic, backend=editing(fuses("Mul", "Sin", "Cos", only="t17")))
    assert blamed(report) == [("fusion", "mul16", "sin16")]


@pytest.mark.parametrize(("weight", "culprits"), [(7, []), (0, [("fusion", "product", "weights")])])
def test_an_outlier_is_a_fault_only_where_quantising_it_is_ruinous(weight, culprits):
    x, levels = normal(4, 64), (normal(64, 16) * 3).clip(-7, 7).astype(ml_dtypes.int4)
    x[:, 3], levels[3] = 2000, weight
    nodes = [
        node("DequantizeLinear", ["q", "s"], ["w"], name="weights", axis=0, block_size=32),
        node("MatMul", ["x", "w"], ["y"], name="product"),
    ]
    weights = {"q": levels, "s": np.full((2, 16), 0.1, np.float32)}
    report = lt.audit(
        model(nodes, [tensor("x", [4, 64])], [tensor("y", [4, 16])], weights), {"x": x}
    )
    assert (blamed(report), report.ok) == (culprits, not culprits)


def test_a_scale_that_stands_in_for_a_relu_may_clip_outliers_but_not_be_shifted():
    from tests.repairer import models

    text = "m (float[4096] x) => (float[4096] y) {{ {} }}"
    pair = "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, back)"
    original, x = models.parse(text.format("y = Relu(x)")), models.normal(4096)
    x[:2] = 6
    for back, verdict in ((-128, "clean"), (-120, "faulty")):
        scales = {"s": np.float32(4 / 255), "z": np.int8(-128), "back": np.int8(back)}
        copy = models.parse(text.format(pair), **scales)
        assert lt.audit(copy, {"x": x}, original=original, backend="numpy").verdict == verdict


@pytest.mark.parametrize("seed", range(3))
def test_one_huge_activation_may_meet_any_level_of_four_bits(seed):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from tests.repairer import models

    text = "m (float[n, 256] x) => (float[n, 256] y) { [product] y = MatMul(x, w) }"
    w, x = models.normal(256, 256, seed=seed), models.normal(24, 256, seed=9)
    w[:32, ::8] *= 60
    x[0, 5] = 1e4
    quantiser = MatMulNBitsQuantizer(models.parse(text, 21, w=w), block_size=32, is_symmetric=True)
    quantiser.process()
    options = {"backend": "numpy", "inputs": {"x": x}}
    assert lt.audit(quantiser.model.model, original=models.parse(text, 21, w=w), **options).ok
    w[5] = -w[5]
    assert not lt.audit(quantiser.model.model, original=models.parse(text, 21, w=w), **options).ok
