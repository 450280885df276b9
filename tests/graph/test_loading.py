import os

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper

from leantensor.graph.generated_inputs import generate_inputs
from leantensor.graph.loader import load_graph
from leantensor.inference.model import GraphModel
from leantensor.program.errors import LimitError, ModelError
from leantensor.program.values import TensorSpec
from tests.graph import building
from tests.graph.building import dense_layer, graph, model, node, save, tensor

X = [tensor("x", [2])]


def assert_refused(source, message):
    with pytest.raises(ModelError, match=message) as caught:
        load_graph(source)
    assert "\n" not in str(caught.value)


def test_a_file_is_described(tmp_path):
    path = save(dense_layer(), tmp_path / "m.onnx")
    loaded = load_graph(str(path))
    assert loaded.inputs == (TensorSpec("x", np.dtype(np.float32), ("batch", 4)),)
    assert (loaded.output_names, dict(loaded.opsets), loaded.path) == (
        ("y",),
        {"": building.OPSET},
        path,
    )
    assert not loaded.weights["w"].flags.writeable


def test_a_proto_is_neither_changed_nor_shared():
    proto = dense_layer()
    before = proto.SerializeToString()
    loaded = load_graph(proto)
    assert proto.SerializeToString() == before
    proto.graph.node[0].op_type = "Other"
    assert loaded.nodes[0].payload.op_type == "MatMul"


def test_nodes_get_unique_names():
    names = ["", "twin", "twin", "Neg_0"]
    nodes = [node("Neg", ["x"], [f"t{i}"], name=name) for i, name in enumerate(names)]
    loaded = load_graph(model(nodes, X, ["t0"]))
    assert [each.name for each in loaded.nodes] == ["Neg_0_", "Neg_1", "Neg_2", "Neg_0"]


def test_a_long_reversed_chain_is_sorted():
    nodes = [node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in reversed(range(3000))]
    loaded = load_graph(model(nodes, [tensor("t0")], ["t3000"]))
    assert [each.inputs[0] for each in loaded.nodes] == [f"t{i}" for i in range(3000)]


def test_reads_include_what_subgraphs_capture():
    (branch,) = load_graph(building.branching()).nodes
    assert branch.operands == branch.reads == ("flag", "x", "w")


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(indices):
    proto = model([node("Neg", ["w"], ["y"])], [], ["y"])
    values = numpy_helper.from_array(np.float32([7, 8]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    proto.graph.sparse_initializer.append(sparse)
    assert load_graph(proto).weights["w"].tolist() == [[0, 7, 0], [0, 0, 8]]
    proto.graph.sparse_initializer[0].dims[1] = 2
    assert_refused(proto, "outside its shape")


def with_function(body):
    proto = model([node("Twice", ["x"], ["y"], domain="local")], X, ["y"], domains=["local"])
    opsets = list(proto.opset_import)
    proto.functions.append(helper.make_function("local", "Twice", ["a"], ["b"], [body], opsets))
    return proto


def test_local_functions_are_inlined():
    loaded = load_graph(with_function(node("Add", ["a", "a"], ["b"])))
    assert [each.op_type for each in loaded.nodes] == ["Add"]


def test_a_recursive_function_is_refused():
    assert_refused(with_function(node("Twice", ["a"], ["b"], domain="local")), "cannot be inlined")


def test_unusable_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        load_graph(tmp_path / "absent.onnx")
    assert_refused(tmp_path, "is a folder")
    path = tmp_path / "m.onnx"
    for content, message in [(b"", "is empty"), (b"hello, world\n", "not an ONNX model")]:
        path.write_bytes(content)
        assert_refused(path, message)
    assert_refused(path / "below_a_file", "cannot be read")
    with pytest.raises(TypeError, match=r"path or an onnx\.ModelProto"):
        load_graph(3)


def test_every_truncation_is_refused(tmp_path):
    whole = dense_layer().SerializeToString()
    path = tmp_path / "m.onnx"
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        assert_refused(path, "truncated")


@pytest.mark.parametrize(
    ("wires", "message"),
    [
        ([("a", "y"), ("b", "a"), ("a", "b")], "cycle through 'Neg_1', 'Neg_2'$"),
        ([("y", "y")], "cycle through 'Neg_0'"),
        ([("ghost", "y")], "reads 'ghost', which nothing produces"),
        ([("x", "z")], "nothing produces the output 'y'"),
        ([("x", "y"), ("x", "y")], "'y' is produced twice"),
        ([("x", "y"), ("y", "x")], "'x' is produced twice"),
    ],
)
def test_bad_wiring(wires, message):
    assert_refused(model([node("Neg", [a], [b]) for a, b in wires], X, ["y"]), message)


def test_a_cycle_inside_a_subgraph():
    body = graph([node("Neg", ["a"], ["a"])], [], ["a"])
    branch = node("If", ["x"], ["y"], then_branch=body, else_branch=body)
    assert_refused(model([branch], X, ["y"]), "inside node 'If_0': the graph has a cycle")


@pytest.mark.parametrize(
    ("size", "message"), [(5, "has 64 bytes.*takes 80"), (2**40, "has 64 bytes"), (-4, "negative")]
)
def test_a_weight_that_does_not_match_its_shape(size, message):
    proto = dense_layer()
    proto.graph.initializer[0].dims[0] = size
    assert_refused(proto, f"weight 'w': {message}")


def test_external_weights_are_mapped(tmp_path):
    path = building.save_with_external_data(dense_layer(), tmp_path)
    weight = load_graph(path).weights["w"]
    np.testing.assert_array_equal(weight, load_graph(dense_layer()).weights["w"])
    with (tmp_path / "data.bin").open("r+b") as data:
        data.write(np.float32(42).tobytes())
    assert weight[0, 0] == 42


def test_external_data_of_constants_and_packed_types(tmp_path):
    constant = node("Constant", [], ["y"], value=numpy_helper.from_array(np.float32([1, 2])))
    proto = model([constant], [], ["y"], {"w": np.array([1, -2, 3], ml_dtypes.int4)})
    path = building.save_with_external_data(proto, tmp_path)
    results = GraphModel(path).execute({}, ["y", "w"])
    assert (results["y"].tolist(), results["w"].tolist()) == ([1, 2], [1, -2, 3])


def test_external_data_that_is_short_or_absent(tmp_path):
    proto = dense_layer()
    path = building.save_with_external_data(proto, tmp_path)
    assert_refused(proto, "pass the model's path")
    (tmp_path / "data.bin").write_bytes(b"\0" * 70)
    assert_refused(path, "'data.bin' is too short")
    (tmp_path / "data.bin").unlink()
    assert_refused(path, "'data.bin' is missing")


@pytest.mark.parametrize("location", ["../data.bin", "{outside}", "link.bin", "up/data.bin"])
def test_external_data_outside_the_folder(tmp_path, location):
    proto = dense_layer()
    building.save_with_external_data(proto, tmp_path)
    folder = tmp_path / "inner"
    folder.mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "data.bin")
    (folder / "up").symlink_to(tmp_path)
    proto.graph.initializer[0].external_data[0].value = location.format(
        outside=tmp_path / "data.bin"
    )
    assert_refused(save(proto, folder / "m.onnx"), "outside the model's folder")


@pytest.mark.parametrize("backend", building.RUNTIMES)
@pytest.mark.parametrize("name", [b"caf\xe9/m.onnx", b"a/m.ort", b"a/m.xml", b"a/m.pb", b"a/m"])
def test_any_file_name_runs(backend, name, tmp_path):
    path = building.save_with_external_data(dense_layer(), tmp_path / "first")
    target = tmp_path / os.fsdecode(name)
    path.parent.rename(target.parent).joinpath(path.name).rename(target)
    x = {"x": np.ones((1, 4), np.float32)}
    expected = GraphModel(dense_layer()).execute(x)["y"]
    np.testing.assert_allclose(GraphModel(target, backend).execute(x)["y"], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(50_000, 50_000), (2**62, 2**62), (0, 2**40)])
def test_a_huge_generated_input_is_refused(shape):
    loaded = load_graph(model([node("Neg", ["x"], ["y"])], [tensor("x", ["a", "b"])], ["y"]))
    with pytest.raises(LimitError, match=r"'x' of shape .* past their limit"):
        generate_inputs(loaded, {"x": shape})
