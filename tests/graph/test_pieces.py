import numpy as np
import onnx
import pytest

from leantensor.backends.resolution import resolve_backend
from leantensor.graph import wire
from leantensor.graph.loader import load_graph
from leantensor.graph.pieces import cut, rename_node, to_proto
from leantensor.program.errors import ModelError
from tests.graph.building import BACKENDS, branching, dense_layer, model, needs, node, tensor


@pytest.mark.parametrize("backend", BACKENDS)
def test_disconnected_nodes_keep_their_weights(backend):
    graph = load_graph(dense_layer(200))
    values = {"x": np.eye(200, dtype=np.float32), "sum": np.float32([-1, 1])}
    piece = cut(graph, [graph.nodes[0], graph.nodes[2]], values, ["product", "y"])
    assert [(spec.name, spec.shape) for spec in piece.inputs] == [("x", (200, 200)), ("sum", (2,))]
    assert list(piece.weights) == ["w"]
    assert np.shares_memory(piece.weights["w"], graph.weights["w"])

    results = resolve_backend(backend).prepare(piece, purpose="once").run(values)
    np.testing.assert_array_equal(results["product"], graph.weights["w"])
    assert results["y"].tolist() == [0, 1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_renaming_reaches_into_subgraphs(backend):
    graph = load_graph(branching())
    copy = rename_node(graph.nodes[0], reads={"x": "x2", "w": "w2"}, writes={"y": "y2"})
    values = {"flag": np.array(True), "x2": np.float32([1, 2])}
    piece = cut(graph, [copy], values, constants={"w2": np.float32([5, 5])})
    assert resolve_backend(backend).prepare(piece).run(values)["y2"].tolist() == [6, 7]
    assert graph.nodes[0].reads == ("flag", "x", "w")


@pytest.mark.parametrize("backend", ["numpy", needs("onnxruntime")])
def test_sequences_cross_a_cut(backend):
    nodes = [node("SequenceConstruct", ["x"], ["s"]), node("SequenceInsert", ["s", "x"], ["t"])]
    graph = load_graph(model(nodes, [tensor("x", [1])], ["x"]))
    values = {"s": [np.float32([1])], "x": np.float32([2])}
    results = resolve_backend(backend).prepare(cut(graph, graph.nodes[1:], values)).run(values)
    assert [item.tolist() for item in results["t"]] == [[1], [2]]


def test_to_proto_keeps_the_model_or_the_part_asked_for():
    original = dense_layer()
    graph = load_graph(original)
    onnx.checker.check_model(whole := to_proto(graph), full_check=True)
    assert whole.graph.initializer == original.graph.initializer
    part = to_proto(graph, ["product"]).graph
    assert [each.name for each in (*part.node, *part.initializer)] == ["matmul", "w"]


def test_a_graph_past_the_protobuf_limit_is_refused(monkeypatch):
    monkeypatch.setattr(wire, "LARGEST_MESSAGE", 100)
    with pytest.raises(ModelError, match="ends at 2 GiB"):
        to_proto(load_graph(dense_layer()))


@pytest.mark.parametrize("backend", [needs("onnxruntime")])
def test_onnxruntime_takes_large_weights_from_memory(backend, monkeypatch):
    monkeypatch.setattr(wire, "LARGEST_MESSAGE", 10_000)
    session = resolve_backend(backend).prepare(load_graph(dense_layer(200)))
    assert session.run({"x": np.ones((1, 200), np.float32)})["y"].any()
