import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from leantensor.backends.resolution import resolve_backend
from leantensor.graph.loader import load_graph
from leantensor.inference.model import GraphModel
from leantensor.program.errors import BackendError, MissingBackendError
from tests.graph import building
from tests.graph.building import BACKENDS, RUNTIMES, dense_layer, model, needs, node, tensor

X = np.float32([[1, -2, 3, -4]])
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def expected_sum():
    weights = load_graph(dense_layer()).weights
    return X @ weights["w"] + weights["b"]


@each_backend
@pytest.mark.parametrize("source", ["proto", "file", "external", "hub"])
def test_outputs_and_intermediates(backend, source, tmp_path):
    store = {
        "proto": lambda proto, _: proto,
        "file": lambda proto, folder: building.save(proto, folder / "m.onnx"),
        "external": building.save_with_external_data,
        "hub": building.save_as_hub_snapshot,
    }[source]
    runner = GraphModel(store(dense_layer(), tmp_path), backend)
    np.testing.assert_allclose(runner.execute({"x": X})["y"], expected_sum().clip(0), atol=1e-5)
    results = runner.execute({"x": X}, ["sum", "b", "x", "sum"])
    assert list(results) == ["sum", "b", "x"]
    np.testing.assert_allclose(results["sum"], expected_sum(), atol=1e-5)


@pytest.mark.parametrize("backend", RUNTIMES)
def test_a_runtime_gets_the_file_itself(backend, tmp_path):
    path = building.save(dense_layer(), tmp_path / "m.onnx")
    graph = load_graph(path)
    changed = dense_layer()
    changed.graph.node[2].op_type = "Neg"
    building.save(changed, path)
    result = resolve_backend(backend).prepare(graph, ["y"]).run({"x": X})["y"]
    np.testing.assert_allclose(result, -expected_sum(), atol=1e-5)


@each_backend
def test_results_share_no_memory(backend):
    nodes = [
        node("Identity", ["x"], ["same"]),
        node("Identity", ["w"], ["weight"]),
        node("Neg", ["x"], ["a"]),
        node("Identity", ["a"], ["b"]),
        node("Constant", [], ["constant"], value_floats=[5.0, 6.0]),
    ]
    expected = {"same": [1, 2], "x": [1, 2], "weight": [3, 4], "w": [3, 4]}
    expected |= {"a": [-1, -2], "b": [-1, -2], "constant": [5, 6]}
    inputs = [tensor("unused", [3]), tensor("x", [2])]
    runner = GraphModel(model(nodes, inputs, list(expected), {"w": np.float32([3, 4])}), backend)
    x = np.float32([1, 2])
    for _ in range(2):
        for name, result in runner.execute({"x": x, "unused": [0, 0, 0]}).items():
            assert result.tolist() == expected[name]
            result[...] = 99
    assert x.tolist() == [1, 2]


@each_backend
def test_concurrent_runs(backend):
    runner = GraphModel(model([node("Neg", ["x"], ["y"])], [tensor("x", [1])], ["y"]), backend)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: runner.execute({"x": [i]})["y"], range(40)))
    assert np.concatenate(results).tolist() == [-i for i in range(40)]


@each_backend
@pytest.mark.parametrize("ir_version", [3, building.IR_VERSION])
def test_a_default_can_be_overridden(backend, ir_version, tmp_path):
    inputs = [tensor("x", [1]), tensor("w", [1])]
    add = node("Add", ["x", "w"], ["y"])
    proto = model([add], inputs, ["y"], {"w": np.float32([1])}, opset=8, ir_version=ir_version)
    for source in (proto, building.save(proto, tmp_path / "m.onnx")):
        runner = GraphModel(source, backend)
        assert runner.execute({"x": [1], "w": [5]})["y"] == 6
        assert runner.execute({"x": [1]})["y"] == 2


@each_backend
@pytest.mark.parametrize(
    "value",
    [
        np.array([1, 2], "q"),
        np.broadcast_to(np.float32(3), ()),
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.zeros((0, 3), np.float32),
        np.array([True, False]),
        np.float16([1.5]),
    ],
    ids=["longlong", "read-only 0-d", "strided", "empty", "bool", "float16"],
)
def test_awkward_arrays(backend, value):
    x, y = (tensor(name, value.shape, value.dtype) for name in "xy")
    graph = load_graph(model([node("Identity", ["x"], ["y"])], [x], [y]))
    result = resolve_backend(backend).prepare(graph, purpose="once").run({"x": value})["y"]
    np.testing.assert_array_equal(result, value, strict=True)


@each_backend
def test_strings(backend):
    x, y = tensor("x", [2], object), tensor("y", [1], object)
    proto = model([node("Gather", ["x", "i"], ["y"])], [x], [y], {"i": np.int64([1])})
    assert GraphModel(proto, backend).execute({"x": ["a", "größer"]})["y"].tolist() == ["größer"]


@pytest.mark.parametrize("backend", [needs("openvino")])
def test_strings_that_would_crash_openvino_are_refused(backend):
    x, y = (tensor(name, [1], object) for name in "xy")
    with pytest.raises(BackendError, match="passes straight to an output"):
        GraphModel(model([node("Identity", ["x"], ["y"])], [x], [y]), backend).execute({"x": ["a"]})


@each_backend
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_types_that_numpy_lacks(backend, dtype):
    nodes = [node("Cast", ["x"], ["wide"], to=TensorProto.FLOAT)]
    x = np.array([1, -2, 3], dtype)
    runner = GraphModel(model(nodes, [tensor("x", [3], dtype)], ["wide"]), backend)
    assert runner.execute({"x": x})["wide"].tolist() == [1, -2, 3]
    both = runner.execute({"x": x}, ["wide", "x"])
    assert (both["x"].dtype, both["x"].tolist()) == (x.dtype, [1, -2, 3])


@each_backend
def test_failures_are_one_quiet_line(backend, capfd):
    unknown = model([node("Nope", ["x"], ["y"], domain="a")], [tensor("x")], ["y"], domains=["a"])
    reshape = node("Reshape", ["x", "shape"], ["y"])
    misfit = model([reshape], [tensor("x", ["n"])], ["y"], {"shape": np.int64([2, 2])})
    for proto, message in [(unknown, "Nope"), (misfit, "(?i)reshape")]:
        with pytest.raises(BackendError, match=message) as caught:
            GraphModel(proto, backend).execute({"x": [1, 2, 3]})
        assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_bad_outputs():
    runner = GraphModel(dense_layer())
    with pytest.raises(ValueError, match="did you mean 'product'"):
        runner.execute({"x": X}, ["prodct"])
    with pytest.raises(TypeError, match="list of names"):
        runner.execute({"x": X}, "y")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("onnxrutime", "did you mean 'onnxruntime'"),
        ("numpy:threads=2", "no option 'threads'; it takes none"),
        ("openvino:precision=f64", "must be one of 'f32', 'bf16', 'f16'"),
        ("openvino:precision", "needs a value"),
        ("onnxruntime:threads=0", "must be 1 to"),
        ("onnxruntime:threads=1,threads=2", "given twice"),
    ],
)
def test_bad_specs(spec, message):
    with pytest.raises(ValueError, match=message):
        resolve_backend(spec)


@pytest.mark.parametrize(
    "spec", [needs("onnxruntime:optimize=off,threads=1"), needs("openvino:device=CPU,threads=1")]
)
def test_options(spec):
    backend = resolve_backend(spec)
    assert (backend.spec, backend.version[0].isdigit()) == (spec, True)
    assert backend.prepare(load_graph(dense_layer())).run({"x": X})["y"].shape == (1, 4)


@pytest.mark.parametrize(
    "spec", [needs("onnxruntime:provider=Nope"), needs("openvino:device=Nope")]
)
def test_absent_hardware_is_an_error(spec):
    with pytest.raises(BackendError, match=r"'Nope\w*' here; it has .*CPU"):
        resolve_backend(spec)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_a_missing_package_says_what_to_install(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(MissingBackendError, match=rf"pip install 'leantensor\[{name}\]'"):
        resolve_backend(name)
