"""Each runtime, on the real thing."""

import numpy as np
import pytest

import leantensor as lt
from leantensor.backends.runner import Runner
from leantensor.graph.loader import load_graph
from leantensor.graph.pieces import cut
from leantensor.program.errors import (
    BackendCrashError,
    BackendError,
    MissingBackendError,
    UnsupportedError,
)
from tests.backends.programs import WEB, command, needs_web
from tests.graph.building import dense_layer, model, node, save_with_external_data, tensor

each_runtime = pytest.mark.parametrize(
    "spec", ["opencv", "tract", pytest.param(WEB, marks=needs_web, id="web")]
)
X = np.float32([[1, -2, 3, -4]])


@each_runtime
def test_a_file_with_external_data_runs_whole_and_in_pieces(spec, tmp_path):
    graph = load_graph(save_with_external_data(dense_layer(256), tmp_path))
    x = np.linspace(-1, 1, 512, dtype=np.float32).reshape(2, 256)
    product = x @ graph.weights["w"]
    with Runner(spec) as runner:
        whole = runner.run(graph, {"x": x})["y"]
        piece = runner.run(cut(graph, graph.nodes[:1], {"x": x}), {"x": x})["product"]
        assert runner.version[0].isdigit()
    np.testing.assert_allclose(whole, (product + graph.weights["b"]).clip(0), atol=1e-4)
    np.testing.assert_allclose(piece, product, atol=1e-4)


@each_runtime
def test_types_ranks_and_unused_inputs_survive(spec):
    nodes = [node("Shape", ["x"], ["size"]), node("Neg", ["scalar"], ["minus"])]
    nodes += [node("Not", ["flags"], ["others"]), node("Neg", ["half"], ["halves"])]
    feeds = {"x": X[None], "scalar": np.array(2, np.float32), "unused": X}
    feeds |= {"flags": X[0] > 0, "half": X.astype(np.float16)}
    expected = {"size": np.int64([1, 1, 4]), "minus": np.array(-2, np.float32)}
    expected |= {"others": X[0] < 0, "halves": -feeds["half"]}
    inputs, outputs = (
        [tensor(name, x.shape, x.dtype) for name, x in each.items()] for each in (feeds, expected)
    )
    with Runner(spec) as runner:
        results = runner.run(load_graph(model(nodes, inputs, outputs, opset=17)), feeds)
    for name, value in expected.items():
        np.testing.assert_array_equal(results[name], value, strict=True)


@each_runtime
def test_a_lacking_operator_is_told_from_a_wrong_shape(spec):
    x, y = [tensor("x", [1, 4])], [tensor("y", [1, 4])]
    foreign = model([node("Odd", ["x"], ["y"], domain="far")], x, y, domains=["far"])
    misshapen = model([node("MatMul", ["x", "w"], ["y"])], x, y, {"w": X[:, :3].T})
    with Runner(spec) as runner:
        with pytest.raises(UnsupportedError):
            runner.run(load_graph(foreign), {"x": X})
        with pytest.raises(BackendError) as caught:
            runner.run(load_graph(misshapen), {"x": X})
    assert type(caught.value) is BackendError
    assert "\n" not in str(caught.value)


@each_runtime
def test_a_model_serves_several_sizes_and_is_clean(spec):
    served, right = lt.GraphModel(dense_layer(), spec), lt.GraphModel(dense_layer())
    for x in (X, np.tile(X, (3, 1)), X):
        for outputs in (["y"], ["sum"]):
            lt.assert_close(served.execute({"x": x}, outputs), right.execute({"x": x}, outputs))
    assert lt.audit(dense_layer(), backend=spec).verdict == "clean"


def test_a_command_is_called_a_few_times_and_says_so(tmp_path):
    log = tmp_path / "calls"
    report = lt.audit(
        dense_layer(), backend=command(tmp_path, f"open({str(log)!r}, 'a').write('.')")
    )
    calls = len(log.read_text())
    assert (report.verdict, calls <= 4) == ("clean", True)
    assert f"The command was called {calls} times." in report.notes


@pytest.mark.parametrize(
    ("edit", "text"),
    [
        ("results = []", "wrote no output_0.npy, for the output 'y'"),
        ("print('\\x1b[2Jrubbish'); sys.exit(1)", r"exit status 1: \?\[2Jrubbish"),
        ("open(f'{written}/output_0.npy', 'w').write('junk'); sys.exit()", "not a whole .npy file"),
        ("results = [np.array([print])]", "not a whole .npy file"),
    ],
)
def test_a_broken_command_ends_the_audit_in_one_line(edit, text, tmp_path, capfd):
    with pytest.raises(ChildProcessError, match=f"cannot run even a Relu: .*{text}$"):
        lt.audit(dense_layer(), backend=command(tmp_path, edit))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("edit", "kind"), [("sys.exit(3)", UnsupportedError), ("os.abort()", BackendCrashError)]
)
def test_a_command_says_how_it_failed(edit, kind, tmp_path):
    with Runner(command(tmp_path, edit)) as runner, pytest.raises(kind):
        runner.run(load_graph(dense_layer()), {"x": X})


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        ("command:run=no-such-program; echo", "'no-such-program;' was not found"),
        ("onnxruntime-web:path=/no/such/folder", "npm install onnxruntime-web"),
        ("onnxruntime-web:node=no-such-node", "needs Node.js"),
        ("onnxruntime:python=/no/such/python", "neither a Python interpreter nor"),
    ],
)
def test_a_missing_runtime_gives_one_line(spec, text):
    with pytest.raises(MissingBackendError, match=text):
        lt.audit(dense_layer(), backend=spec)


@each_runtime
def test_a_computed_shape_leaves_no_node_unchecked(spec):
    nodes = [node("Shape", ["like"], ["size"]), node("Reshape", ["x", "size"], ["y"])]
    inputs = [tensor("x", ["n", 4]), tensor("like", ["a", "b"])]
    reshaping = model(nodes, inputs, [tensor("y", ["a", "b"])], opset=17)
    assert lt.audit(reshaping, {"x": X, "like": X.reshape(2, 2)}, backend=spec).verdict == "clean"
