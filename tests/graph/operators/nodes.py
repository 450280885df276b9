"""Runs one node on our operators, or on ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from leantensor.graph.operators import bind

MICROSOFT = "com.microsoft"


def normal(*shape, dtype=np.float32, seed=0):
    array = np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)
    array.flags.writeable = False
    return array


def int64(*values):
    return np.array(values, np.int64)


def make_node(op_type, inputs, outputs=1, **attributes):
    """An attribute named like one of these helpers' arguments is given with a final "_"."""
    attributes = {name.removesuffix("_"): value for name, value in attributes.items()}
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    return helper.make_node(op_type, names, [f"y{i}" for i in range(outputs)], **attributes)


def bound(op_type, inputs, opset=22, **attributes):
    return bind(make_node(op_type, inputs, **attributes), {"": opset, MICROSOFT: 1})


def ours(op_type, inputs, opset=22, **attributes):
    operator = bound(op_type, inputs, opset, **attributes)
    assert operator.source == "leantensor"
    return operator.run(inputs)


def runtime(op_type, inputs, opset=22, constants=(), **attributes):
    """`constants` are the positions of the inputs to store in the model."""
    node = make_node(op_type, inputs, **attributes)
    feeds = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    # NumPy's types of under a byte cannot be fed.
    packed = [name for name, x in feeds.items() if x.dtype.kind == "V"]
    stored = [*packed, *(node.input[position] for position in constants)]
    weights = [onnx.numpy_helper.from_array(feeds.pop(name), name) for name in stored]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    results = [onnx.ValueInfoProto(name=name) for name in node.output]
    model = helper.make_model(
        helper.make_graph([node], op_type, declared, results, weights),
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_agrees_with_runtime(op_type, inputs, opset=22, **attributes):
    operator = bound(op_type, inputs, opset, **attributes)
    assert operator.source == "leantensor"
    wanted = runtime(op_type, inputs, opset, **attributes)
    for results in (operator.run(inputs), operator.run_exact(inputs)):
        for actual, expected in zip(results, wanted, strict=True):
            assert isinstance(actual, np.ndarray)
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
