"""Small models for tests."""

from importlib.metadata import version

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from leantensor.backends.registry import is_installed

node = helper.make_node
# `make check-oldest` has a runtime that reads nothing newer.
OPSET, IR_VERSION = (19, 9) if version("onnxruntime").startswith("1.17.") else (21, 10)


def needs(spec):
    name = spec.partition(":")[0]
    return pytest.param(spec, marks=pytest.mark.skipif(not is_installed(name), reason=f"no {name}"))


RUNTIMES = [needs("onnxruntime"), needs("openvino:precision=f32")]
BACKENDS = ["numpy", "exact", *RUNTIMES]


def tensor(name, shape=None, dtype=np.float32):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def graph(nodes, inputs, outputs, weights=None):
    """An output given as a bare name is float32, of any shape."""
    outputs = [tensor(output) if isinstance(output, str) else output for output in outputs]
    initializers = [
        numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()
    ]
    return helper.make_graph(nodes, "test", inputs, outputs, initializers)


def model(nodes, inputs, outputs, weights=None, *, opset=OPSET, ir_version=IR_VERSION, domains=()):
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(name, 1) for name in domains)]
    return helper.make_model(
        graph(nodes, inputs, outputs, weights), opset_imports=opsets, ir_version=ir_version
    )


def dense_layer(width=4):
    """y = relu(x @ w + b), through the tensors `product` and `sum`."""
    rng = np.random.default_rng(0)
    return model(
        [
            node("MatMul", ["x", "w"], ["product"], name="matmul"),
            node("Add", ["product", "b"], ["sum"], name="add"),
            node("Relu", ["sum"], ["y"], name="relu"),
        ],
        [tensor("x", ["batch", width])],
        [tensor("y", ["batch", width])],
        {
            "w": rng.standard_normal((width, width), np.float32),
            "b": rng.standard_normal(width, np.float32),
        },
    )


def branching():
    """y = x + w if flag else -x, where the branches capture x and w."""
    branches = {
        "then_branch": graph([node("Add", ["x", "w"], ["plus"])], [], [tensor("plus", [2])]),
        "else_branch": graph([node("Neg", ["x"], ["minus"])], [], [tensor("minus", [2])]),
    }
    return model(
        [node("If", ["flag"], ["y"], name="if", **branches)],
        [tensor("flag", [], bool), tensor("x", [2])],
        [tensor("y", [2])],
        {"w": np.float32([10, 20])},
    )


def doubling():
    """y = x * 2 ** trips, in a Loop."""
    body = graph(
        [node("Mul", ["value", "two"], ["doubled"]), node("Identity", ["go"], ["again"])],
        [tensor("i", [], np.int64), tensor("go", [], bool), tensor("value", [1])],
        [tensor("again", [], bool), tensor("doubled", [1])],
        {"two": np.float32(2)},
    )
    loop = node("Loop", ["trips", "", "x"], ["y"], body=body)
    return model([loop], [tensor("trips", [], np.int64), tensor("x", [1])], [tensor("y", [1])])


def save(proto, path):
    path.write_bytes(proto.SerializeToString())
    return path


def save_with_external_data(proto, folder):
    """Write `model.onnx` and `data.bin`, moving the weights out of `proto`."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(
        proto,
        path,
        save_as_external_data=True,
        location="data.bin",
        size_threshold=0,
        convert_attribute=True,
    )
    return path


def save_as_hub_snapshot(proto, cache):
    """As the Hugging Face cache does: both files are links into one folder of blobs."""
    save_with_external_data(proto, cache / "blobs")
    snapshot = cache / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in [("model.onnx", "aa"), ("data.bin", "bb")]:
        (cache / "blobs" / name).rename(cache / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot / "model.onnx"
