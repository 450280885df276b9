import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import leantensor as lt
from leantensor.cli.demo_model import build_encoder
from tests.auditor.planting import (
    blamed,
    change,
    editing,
)
from tests.graph.building import BACKENDS, RUNTIMES, model, node, tensor
from tests.support import MIB, traced_peak

DATA = Path(__file__).parents[1] / "data"
CASES = {path.parent: json.loads(path.read_text()) for path in DATA.glob("audit-cases/*/case.json")}


def audit_case(folder):
    original = folder / "original.onnx"
    return lt.audit(
        folder / "model.onnx",
        folder / "inputs.npz",
        backend=CASES[folder]["backend"],
        original=original if original.exists() else None,
    )


@pytest.mark.parametrize("folder", sorted(CASES), ids=lambda folder: folder.name)
def test_known_faults_of_real_runtimes_and_converters(folder):
    case = CASES[folder]
    report = audit_case(folder)
    for _ in range(4 if case.get("flaky") else 0):  # a race needs the cores to itself
        report = report if report.culprits else audit_case(folder)
    assert report.verdict == ("clean" if case["kind"] == "clean" else "faulty")
    if case["kind"] != "fusion":
        assert blamed(report) == [(case["kind"], name) for name in case["culprits"]]
        return
    (group,) = report.culprits
    assert group.kind == "fusion"
    assert set(group.nodes) <= set(case["culprits"])
    assert (group.optimization_level in ("basic", "extended")) == (case["backend"] == "onnxruntime")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_clean_model_is_clean(backend):
    report = lt.audit(build_encoder(faulty=False), backend=backend)
    assert (report.verdict, report.ok, report.unchecked) == ("clean", True, [])


@pytest.mark.parametrize("reference", ["exact", "numpy", "onnxruntime:optimize=off"])
def test_every_faulty_node_is_found_and_none_downstream(reference):
    backend = editing(change("Relu", "Softplus"))
    report = lt.audit(build_encoder(faulty=False), backend=backend, reference=reference)
    assert blamed(report) == [("op", f"layer{layer}/mlp/relu") for layer in range(4)]
    errors = [culprit.error for culprit in report.culprits]
    assert errors == sorted(errors, reverse=True)
    assert report.outputs[0].status == "differs"


def test_a_small_wrong_formula_is_not_taken_for_low_precision():
    def approximate(proto):
        proto.graph.node[0].attribute.extend(node("Gelu", [], [], approximate="tanh").attribute)

    gelu = model([node("Gelu", ["x"], ["y"], name="gelu")], [tensor("x", [500])], ["y"])
    assert blamed(lt.audit(gelu, backend=editing(approximate))) == [("op", "gelu")]


@pytest.mark.parametrize(("narrow", "name"), [("BFLOAT16", "bfloat16"), ("FLOAT16", "float16")])
@pytest.mark.parametrize("side", ["input", "output"])
def test_nodes_computed_in_a_narrower_type_are_one_finding(narrow, name, side):
    def round_matmuls(proto):
        for each in [each for each in proto.graph.node if each.op_type == "MatMul"]:
            names = getattr(each, side)
            for position, outer in enumerate(names):
                names[position] = inner = f"{each.name}{position}"
                source, target = (outer, inner) if side == "input" else (inner, outer)
                proto.graph.node.append(
                    node("Cast", [source], [f"{inner}n"], to=getattr(TensorProto, narrow))
                )
                proto.graph.node.append(node("Cast", [f"{inner}n"], [target], to=TensorProto.FLOAT))

    (culprit,) = lt.audit(build_encoder(faulty=False), backend=editing(round_matmuls)).culprits
    assert (culprit.kind, culprit.op_types) == ("precision", ["MatMul"] * 28)
    assert f"computed in {name};" in culprit.message


def test_a_changed_weight_and_attribute_are_exactly_their_nodes():
    copy = build_encoder(faulty=True)
    weight = next(x for x in copy.graph.initializer if x.name == "layer2/mlp/up.weight")
    values = numpy_helper.to_array(weight).copy()
    values[3, 5] += 1e-4
    weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    report = lt.audit(copy, original=build_encoder(faulty=False))
    assert blamed(report) == [
        ("conversion", "layer1/attention/softmax"),
        ("conversion", "layer2/mlp/up"),
    ]
    assert report.culprits[0].nodes == ["layer1/attention/softmax"]
    assert lt.audit(copy, original=copy).verdict == "clean"


def test_a_random_node_is_unchecked_and_the_rest_is_checked():
    nodes = [
        node("RandomNormalLike", ["x"], ["noise"], name="noise"),
        node("Exp", ["noise"], ["y"]),
    ]
    report = lt.audit(model(nodes, [tensor("x", [9])], ["y"]))
    assert (report.verdict, report.ok) == ("incomplete", True)
    assert [(each.name, each.reason) for each in report.unchecked] == [("noise", "it is random")]
    assert [each.status for each in (*report.nodes, *report.outputs)] == [
        "unchecked",
        "ok",
        "unchecked",
    ]


def test_a_node_that_the_backend_lacks_is_unchecked():
    nodes = [
        node("Neg", ["x"], ["a"]),
        node("Tan", ["a"], ["b"], name="tan"),
        node("Abs", ["b"], ["y"]),
    ]
    doubles = model(nodes, [tensor("x", [9], np.float64)], [tensor("y", [9], np.float64)])
    report = lt.audit(doubles, backend="onnxruntime")
    assert [each.status for each in report.nodes] == ["ok", "unchecked", "ok"]
    assert "Tan" in report.unchecked[0].reason
    assert report.verdict == "incomplete"


def test_checking_nothing_is_not_ok():
    nodes = [node("Mystery", ["x"], ["a"], name="odd", domain="acme"), node("Abs", ["a"], ["y"])]
    report = lt.audit(model(nodes, [tensor("x", [2])], ["y"], domains=["acme"]))
    assert (report.verdict, report.ok) == ("incomplete", False)
    assert "depends on 'odd'" in report.unchecked[1].reason


def test_a_huge_mask_hides_no_fault():
    mask = np.where(np.arange(100) < 90, np.finfo(np.float32).min, 1).astype(np.float32)
    nodes = [node("Add", ["mask", "x"], ["y"], name="add")]
    masked = model(nodes, [tensor("x", [100])], ["y"], {"mask": mask})
    assert blamed(lt.audit(masked, backend=editing(change("Add", "Sub")))) == [("op", "add")]


def run(single, values, backend):
    return lt.GraphModel(single, backend).execute({"x": np.float32(values)})["y"]


@pytest.mark.parametrize("backend", RUNTIMES)
@pytest.mark.parametrize(
    ("op_type", "values"),
    [
        ("Sigmoid", np.linspace(-40, -15, 99)),
        ("Softplus", np.linspace(-40, -15, 99)),
        ("Elu", np.linspace(-1e-5, 0, 99)),
        ("Exp", np.linspace(-120, 80, 99)),
        ("Sin", np.linspace(1e3, 1e4, 99)),
        ("Relu", [np.nan, 1, 1e-42]),
        ("ReduceMean", np.random.default_rng(0).random(10**6)),
    ],
)
def test_awkward_values_raise_no_false_alarm(backend, op_type, values):
    single = model([node(op_type, ["x"], ["y"])], [tensor("x", [len(values)])], ["y"])
    drops_nan = np.isnan(values).any() and not np.isnan(run(single, values, backend)).any()
    verdict = "incomplete" if drops_nan else "clean"
    assert lt.audit(single, {"x": np.float32(values)}, backend=backend).verdict == verdict


def test_memory_follows_the_live_tensors():
    nodes = [node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(200)]
    chain = model(nodes, [tensor("t0", [2**19])], ["t200"])  # 400 MiB in all
    assert traced_peak(lambda: lt.audit(chain, backend="numpy")) < 80 * MIB


def test_without_a_runtime_the_report_says_so(monkeypatch):
    monkeypatch.setattr("leantensor.formats.onnx.runtimes.is_installed", lambda name: False)
    report = lt.audit(build_encoder(faulty=False))
    assert report.backend == "numpy"
    assert "No runtime was tested" in report.notes[0]


def test_json_is_strict_and_keeps_every_field_of_format_1(tmp_path):
    folder = DATA / "audit-cases" / "ort_maxpool_same_dilated"
    text = lt.audit(folder / "model.onnx", folder / "inputs.npz").to_json(tmp_path / "r.json")
    assert (tmp_path / "r.json").read_text() == text
    now = json.loads(text, parse_constant=pytest.fail)
    stored = json.loads((DATA / "formats" / "audit-1.json").read_text())
    assert stored.keys() <= now.keys()
    assert (now["format"], now["verdict"]) == (stored["format"], stored["verdict"])
    for key in ("culprits", "nodes", "outputs"):
        assert stored[key][0].keys() <= now[key][0].keys()
    assert stored["culprits"][0].items() <= now["culprits"][0].items()


def test_a_changed_weight_is_found_even_if_the_inputs_miss_it():
    def lookup(last_row):
        nodes = [node("Gather", ["table", "ids"], ["y"], name="embed")]
        return model(
            nodes, [tensor("ids", [1], np.int64)], ["y"], {"table": np.float32([1, last_row])}
        )

    (culprit,) = lt.audit(lookup(3), {"ids": [0]}, original=lookup(2)).culprits
    assert (culprit.nodes, culprit.kind) == (["embed"], "conversion")
    assert "'table' gives 3 for 2 at [1]" in culprit.message
