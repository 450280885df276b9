import numpy as np
import pytest
from onnx import TensorProto

import leantensor as lt
from tests.graph.building import BACKENDS, dense_layer, graph, model, needs, node, save, tensor


@pytest.mark.parametrize("backend", BACKENDS)
def test_inputs_may_name_intermediates(backend):
    layer = lt.GraphModel(dense_layer(), backend)
    with lt.keep_tensors() as dumps:
        y = layer.execute({"sum": [[-1.0, 2, -3, 4]]})["y"]
    assert (y.dtype, y.tolist()) == (np.float32, [[0, 2, 0, 4]])
    assert {name: dumps[0].kind(name) for name in dumps[0]} == {"sum": "input", "y": "output"}
    with pytest.raises(ValueError, match="missing input 'x'"):
        layer.execute({"sum": y}, ["product"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fed_tensor_outlives_its_producer_and_unneeded_inputs_are_optional(backend):
    nodes = [
        node("Split", ["x"], ["left", "right"], num_outputs=2),
        node("Add", ["left", "right"], ["y"]),
        node("Neg", ["other"], ["z"]),
    ]
    proto = model(nodes, [tensor("x", [2]), tensor("other", [1])], ["y", "z"])
    split = lt.GraphModel(proto, backend)
    assert split.execute({"x": [1, 2], "left": [10]}, ["y"])["y"] == 12
    assert split.execute({"x": [1, 2]}, ["y"])["y"] == 3


@pytest.mark.parametrize("backend", ["numpy", needs("onnxruntime")])
def test_scan_at_opset_8(backend):
    body = graph(
        [node("Add", ["total", "item"], ["next"]), node("Identity", ["next"], ["seen"])],
        [tensor("total", [1]), tensor("item", [1])],
        [tensor("next", [1]), tensor("seen", [1])],
    )
    scan = node(
        "Scan", ["n", "start", "x"], ["y", "all"], body=body, num_scan_inputs=1, directions=[1]
    )
    inputs = [tensor("n", [2], np.int64), tensor("start", [2, 1]), tensor("x", [2, 3, 1])]
    feeds = {"n": [3, 2], "start": [[0], [0]], "x": np.arange(6).reshape(2, 3, 1)}
    results = lt.GraphModel(model([scan], inputs, ["y", "all"], opset=8), backend).execute(feeds)
    assert results["all"][..., 0].tolist() == [[2, 3, 3], [4, 7, 0]]


def test_external_data_past_two_gibibytes(tmp_path):
    size = 2**29 + 4
    with (tmp_path / "data.bin").open("wb") as stream:
        stream.seek(4 * (size - 1))  # leaves a hole, which takes no room on disk
        stream.write(np.float32(7).tobytes())
    proto = model([node("Gather", ["table", "i"], ["y"])], [tensor("i", [1], np.int64)], ["y"])
    table = proto.graph.initializer.add(name="table", data_type=TensorProto.FLOAT, dims=[size])
    table.data_location = TensorProto.EXTERNAL
    table.external_data.add(key="location", value="data.bin")
    with lt.keep_tensors() as dumps:
        assert lt.GraphModel(save(proto, tmp_path / "m.onnx")).execute({"i": [-1]})["y"] == 7
    assert dumps[0]["table"].nbytes > 2**31


def test_a_chain_deeper_than_the_recursion_limit():
    nodes = [node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(3000)]
    chain = lt.GraphModel(model(nodes[::-1], [tensor("t0", [1])], ["t3000"]))
    assert chain.execute({"t0": [1]})["t3000"] == chain.execute({"t1": [-1]})["t3000"] == 1
