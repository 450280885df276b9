import numpy as np
import pytest

import leantensor as lt
from leantensor.cli.demo_model import build_encoder
from tests.auditor.planting import (
    blamed,
    change,
    editing,
    fuses,
)
from tests.graph.building import model, node, tensor


def group(layer):
    return ("fusion", f"layer{layer}/mlp/up", f"layer{layer}/mlp/relu")


def test_each_group_is_found_and_is_minimal():
    report = lt.audit(build_encoder(faulty=False), backend=editing(fuses("MatMul", "Relu", "Elu")))
    assert blamed(report) == [group(layer) for layer in range(4)]
    assert report.notes == []


def test_a_group_is_found_beside_a_faulty_node():
    def both(proto):
        change("Softmax", "LogSoftmax")(proto)
        fuses("MatMul", "Relu", "Elu", only="layer2")(proto)

    report = lt.audit(build_encoder(faulty=False), backend=editing(both))
    assert blamed(report) == [group(2), *(("op", f"layer{n}/attention/softmax") for n in range(4))]


def test_a_group_whose_nodes_are_far_apart_in_order():
    filler = [node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(150)]
    first, last = node("Sin", ["t0"], ["a"], name="first"), node("Relu", ["a"], ["y"], name="last")
    spread = model([first, *filler, last], [tensor("t0", [9])], ["y", "t150"])
    report = lt.audit(spread, backend=editing(fuses("Sin", "Relu", "Abs")))
    assert blamed(report) == [("fusion", "first", "last")]


def test_a_group_that_cannot_run_is_a_finding():
    report = lt.audit(
        build_encoder(faulty=False), backend=editing(fuses("MatMul", "Relu", "No", "layer3"))
    )
    assert blamed(report) == [group(3)]


def test_a_fault_that_needs_dynamic_shapes_is_named():
    def only_with_dynamic_shapes(proto):
        if any(
            x.dim_param for value in proto.graph.input for x in value.type.tensor_type.shape.dim
        ):
            change("Relu", "Elu")(proto)

    report = lt.audit(build_encoder(faulty=False), backend=editing(only_with_dynamic_shapes))
    assert blamed(report) == [("op", f"layer{layer}/mlp/relu") for layer in range(4)]


def test_the_worst_of_several_inputs_is_reported(tmp_path):
    relu = model([node("Relu", ["x"], ["y"], name="relu")], [tensor("x", [2])], ["y"])
    backend = editing(change("Relu", "Abs"))
    for name, values in (("a", [1, 2]), ("b", [1, -9]), ("c", [1, -1])):
        np.savez(tmp_path / f"{name}.npz", x=np.float32(values))
    assert lt.audit(relu, tmp_path / "a.npz", backend=backend).verdict == "clean"
    report = lt.audit(relu, [{"x": [3, 4]}, tmp_path], backend=backend)
    assert (len(report.input_sets), report.culprits[0].error, report.nodes[0].error) == (4, 9, 9)
    assert "b.npz" in report.culprits[0].message
    np.savez(tmp_path / "d.npz", z=np.ones(2))
    with pytest.raises(ValueError, match=r"d\.npz: "):
        lt.audit(relu, tmp_path)


def test_accumulated_error_spreads_where_local_error_does_not():
    nodes = lt.audit(build_encoder(faulty=False), backend=editing(change("Relu", "Elu"))).nodes
    first = next(position for position, each in enumerate(nodes) if each.status == "faulty")
    assert max(each.accumulated_error for each in nodes[:first]) < 1e-5
    assert min(each.accumulated_error for each in nodes[first:]) > 1e-3
    assert (nodes[first + 1].error < 1e-5, nodes[first + 1].sources) == (True, [nodes[first].name])
