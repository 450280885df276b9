"""Crashes, hangs, control flow and foreign operators: the audit goes on, and blames rightly."""

from pathlib import Path

import numpy as np
import pytest

import leantensor as lt
from leantensor.graph.structure import subgraphs
from tests.auditor.planting import (
    blamed,
    editing,
)
from tests.backends.sabotaging import HANG, chain
from tests.graph.building import RUNTIMES, graph, model, node, tensor


def statuses(report):
    return {each.name: each.status for each in report.nodes}


def test_a_real_crash_is_survived():
    """ONNX Runtime 1.32 segfaults while it optimises this export."""
    path = Path(__file__).parents[1] / "data/embedding-bags/dynamo-2.14-mean-unoptimised.onnx"
    report = lt.audit(path)
    assert report.verdict == "faulty"
    assert any("SIGSEGV" in culprit.message for culprit in report.culprits)


def test_an_abort_is_blamed_on_its_node_in_silence(sabotage, capfd):
    sabotage("os.abort()")
    report = lt.audit(chain())
    assert blamed(report) == [("op", "Sin20")]
    assert "SIGABRT" in report.culprits[0].message
    assert report.unchecked == []
    assert capfd.readouterr() == ("", "")


def test_a_hang_costs_few_deadlines(sabotage, monkeypatch):
    incidents = sabotage(HANG)
    monkeypatch.setenv("LEANTENSOR_HANG_SECONDS", "0.5")
    report = lt.audit(chain())
    assert blamed(report) == [("op", "Sin20")]
    assert "hangs" in report.culprits[0].message
    assert len(incidents.read_text().split()) <= 4


def loop(nodes, trips, weights=None, domains=()):
    """`nodes` lead from `state` to `next`."""
    body = graph(
        [*nodes, node("Identity", ["go"], ["again"], name="again")],
        [tensor("i", [], np.int64), tensor("go", [], bool), tensor("state", [8])],
        [tensor("again", [], bool), tensor("next", [8])],
    )
    weights = {"trips": np.int64(trips), "true": np.True_, **(weights or {})}
    looping = node("Loop", ["trips", "true", "x"], ["y"], name="loop", body=body)
    return model([looping], [tensor("x", [8])], [tensor("y", [8])], weights, domains=domains)


def sine_in_iteration(chosen, trips):
    branches = {
        f"{side}_branch": graph([node(op, ["state"], [side], name=op)], [], [tensor(side, [8])])
        for side, op in (("then", "Sin"), ("else", "Neg"))
    }
    nodes = [
        node("Equal", ["i", "chosen"], ["now"], name="equal"),
        node("If", ["now"], ["next"], name="if", **branches),
    ]
    return loop(nodes, trips, {"chosen": np.int64(chosen)})


def sine_becomes_cosine(proto):
    pending = list(proto.graph.node)
    for each in pending:
        each.op_type = "Cos" if each.op_type == "Sin" else each.op_type
        pending += [inner for body in subgraphs(each) for inner in body.node]


@pytest.mark.parametrize("iteration", [0, 37, 99])
def test_a_nested_node_is_blamed_and_its_containers_are_not(iteration):
    backend = editing(sine_becomes_cosine)
    report = lt.audit(sine_in_iteration(iteration, 100), backend=backend)
    assert blamed(report) == [("op", "loop/body/if/then_branch/Sin")]
    assert {x.name for x in report.unchecked} == {"loop", "loop/body/if"}
    assert statuses(report)["loop/body/equal"] == "ok"


def test_a_crash_inside_a_loop_is_blamed_on_the_inner_node(sabotage):
    sabotage("os.abort()")
    report = lt.audit(loop([node("Sin", ["state"], ["next"], name="sin")], 20))
    assert blamed(report) == [("op", "loop/body/sin")]


def test_a_wrong_container_of_right_nodes_is_the_culprit():
    def backwards(proto):
        for each in (x for x in proto.graph.node if x.op_type == "Scan"):
            each.attribute.extend(node("Scan", [], [], scan_input_directions=[1]).attribute)

    body = graph([node("Sin", ["row"], ["out"], name="sin")], [tensor("row", [3])], ["out"])
    scan = node("Scan", ["x"], ["y"], name="scan", body=body, num_scan_inputs=1)
    report = lt.audit(model([scan], [tensor("x", [5, 3])], ["y"]), backend=editing(backwards))
    assert blamed(report) == [("op", "scan")]
    assert statuses(report)["scan/body/sin"] == "ok"


@pytest.mark.parametrize("backend", RUNTIMES)
@pytest.mark.parametrize("kind", ["chaotic", "biased"])
def test_rounding_in_a_long_loop_is_no_fault(backend, kind):
    rng = np.random.default_rng(0)
    if kind == "chaotic":
        nodes = [node("MatMul", ["state", "w"], ["z"]), node("Sin", ["z"], ["next"])]
        looping = loop(nodes, 200, {"w": rng.standard_normal((8, 8), np.float32)})
    else:  # the same error in every iteration
        nodes = [node("Exp", ["x"], ["a"]), node("Neg", ["x"], ["b"]), node("Exp", ["b"], ["c"])]
        nodes += [node("Mul", ["state", "a"], ["d"]), node("Mul", ["d", "c"], ["next"])]
        looping = loop(nodes, 400)
    assert lt.audit(looping, backend=backend).verdict == "clean"


@pytest.mark.parametrize(
    "odd",
    [
        node("RandomUniformLike", ["state"], ["z"], name="odd"),
        node("Trilu", ["square"], ["z"], name="odd", domain="com.microsoft"),
    ],
)
def test_an_uncheckable_inner_node_leaves_the_others_checked(odd):
    nodes = [node("Reshape", ["state", "sides"], ["square"]), odd]
    nodes += [node("Reshape", ["z", "row"], ["flat"]), node("Sin", ["flat"], ["next"], name="sin")]
    looping = loop(nodes, 3, {"sides": [2, 4], "row": [8]}, domains=["com.microsoft"])
    report = lt.audit(looping)
    assert report.verdict == "incomplete"
    assert {x.name for x in report.unchecked} == {"loop", "loop/body/odd"}
    report = lt.audit(looping, backend=editing(sine_becomes_cosine))
    assert blamed(report) == [("op", "loop/body/sin")]


def with_unknown_operators():
    nodes = [
        node("Inverse", ["x"], ["a"], name="inverse", domain="com.microsoft"),
        node("Trilu", ["a"], ["b"], name="upper", domain="com.microsoft"),
        node("Sin", ["b"], ["y"], name="sin"),
    ]
    return model(nodes, [tensor("x", [4, 4])], ["y"], domains=["com.microsoft"])


@pytest.mark.parametrize("reference", ["exact", "same"])
@pytest.mark.parametrize("backend", ["numpy", *RUNTIMES])
def test_unknown_operators_are_unchecked_and_the_audit_goes_on(backend, reference):
    reference = backend if reference == "same" else reference
    report = lt.audit(with_unknown_operators(), backend=backend, reference=reference)
    assert (report.verdict, report.ok) == ("incomplete", True)
    assert [x.name for x in report.unchecked] == ["inverse", "upper"]
    assert statuses(report)["sin"] == "ok"
    # Its values came from the backend, so their agreeing shows nothing.
    assert [x.status for x in report.outputs] == ["unchecked"]


def test_a_crash_on_an_unknown_operator_is_still_a_finding(sabotage):
    sabotage("os.abort()", "any(x.op_type == 'Trilu' for x in graph.nodes)")
    assert blamed(lt.audit(with_unknown_operators())) == [("op", "upper")]
