import tracemalloc

import numpy as np
import pytest

from leantensor.graph.executor import bind_node
from leantensor.graph.loader import load_graph
from leantensor.inference.model import GraphModel
from leantensor.program.error_models import Arithmetic
from leantensor.program.errors import BackendError
from tests.graph.building import BACKENDS, branching, graph, model, needs, node, tensor

WITH_LOOPS = ["numpy", "exact", needs("onnxruntime")]


def test_tensors_are_freed_after_their_last_use():
    nodes = [node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(20)]
    runner = GraphModel(model(nodes, [tensor("t0")], ["t20"]))
    x = np.ones(1 << 18, np.float32)
    runner.execute({"t0": x})
    tracemalloc.start()
    runner.execute({"t0": x})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * x.nbytes


def test_only_needed_nodes_are_bound():
    nodes = [node("Neg", ["x"], ["a"]), node("Nope", ["a"], ["y"])]
    runner = GraphModel(model(nodes, [tensor("x")], ["y"]))
    assert runner.execute({"x": 1.0}, ["a"])["a"] == -1


def test_an_error_names_the_node_and_its_inputs():
    add = node("Add", ["a", "b"], ["y"], name="total")
    runner = GraphModel(model([add], [tensor("a"), tensor("b")], ["y"]))
    with pytest.raises(BackendError, match=r"'total' \(Add\) failed on float32 \[2\], float32 \[3"):
        runner.execute({"a": [1, 2], "b": [1, 2, 3]})


@pytest.mark.parametrize("backend", BACKENDS)
def test_if(backend):
    runner = GraphModel(branching(), backend)
    assert runner.execute({"flag": True, "x": [1, 2]})["y"].tolist() == [11, 22]
    assert runner.execute({"flag": False, "x": [1, 2]})["y"].tolist() == [-1, -2]


def test_a_control_flow_node_is_an_operator():
    loaded = load_graph(branching())
    operator = bind_node(loaded, loaded.nodes[0])
    operands = [np.array(True), np.float32([1, 2]), loaded.weights["w"]]
    assert (operator.arithmetic, operator.random) == (Arithmetic.ROUNDS, False)
    assert operator.run_exact(operands)[0].dtype == np.float32
    (wide,), dtypes = operator.run_wide(
        [operands[0], np.float64([2, 3]), operands[2]], like=operands
    )
    assert (wide.dtype, wide.tolist(), dtypes) == (np.float64, [12, 23], [np.float32])


@pytest.mark.parametrize("backend", WITH_LOOPS)
@pytest.mark.parametrize(("trips", "history"), [(0, []), (2, [2, 4]), (9, [2, 4, 8, 16])])
def test_loop_ends_by_count_or_condition(backend, trips, history):
    body = graph(
        [
            node("Add", ["value", "value"], ["doubled"]),
            node("Less", ["doubled", "limit"], ["again"]),
            node("Identity", ["doubled"], ["seen"]),
        ],
        [tensor("i", [], np.int64), tensor("going", [], bool), tensor("value", [])],
        [tensor("again", [], bool), tensor("doubled", []), tensor("seen", [])],
    )
    proto = model(
        [node("Loop", ["trips", "start", "x"], ["last", "history"], body=body)],
        [tensor("trips", [], np.int64), tensor("x", [])],
        ["last", "history"],
        {"limit": np.float32(10), "start": True},
    )
    results = GraphModel(proto, backend).execute({"trips": trips, "x": 1})
    assert results["history"].tolist() == history
    assert results["last"] == [1, *history][-1]


@pytest.mark.parametrize("backend", WITH_LOOPS)
def test_scan_with_axes_and_directions(backend):
    body = graph(
        [node("Add", ["total", "item"], ["new"]), node("Identity", ["new"], ["seen"])],
        [tensor("total", [2]), tensor("item", [2])],
        [tensor("new", [2]), tensor("seen", [2])],
    )
    walk = {"scan_input_axes": [1], "scan_input_directions": [1]}
    walk |= {"scan_output_axes": [-1], "scan_output_directions": [1]}
    scan = node("Scan", ["zero", "x"], ["sum", "sums"], body=body, num_scan_inputs=1, **walk)
    proto = model([scan], [tensor("x", [2, 3])], ["sums"], {"zero": np.zeros(2, np.float32)})
    sums = GraphModel(proto, backend).execute({"x": [[1, 2, 3], [4, 5, 6]]})["sums"]
    assert sums.tolist() == [[6, 5, 3], [15, 11, 6]]


def test_sequence_map():
    body = graph(
        [node("Add", ["item", "extra"], ["new"])], [tensor("item"), tensor("extra")], ["new"]
    )
    nodes = [
        node("SequenceConstruct", ["a", "b"], ["items"]),
        node("SequenceMap", ["items", "b"], ["mapped"], body=body),
        node("ConcatFromSequence", ["mapped"], ["y"], axis=0),
    ]
    runner = GraphModel(model(nodes, [tensor("a"), tensor("b")], ["y"]))
    assert runner.execute({"a": [1], "b": [10]})["y"].tolist() == [11, 20]
