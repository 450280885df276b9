"""A small transformer encoder, built in code, with or without one fault."""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

_LAYERS, _WIDTH, _VOCABULARY = 4, 32, 100
_FAULTY_LAYER = 1


def build_encoder(*, faulty: bool) -> ModelProto:
    """The fault is one that converters make: a Softmax over the queries instead of the keys."""
    rng = np.random.default_rng(0)
    nodes: list[NodeProto] = []
    weights: list[TensorProto] = []

    def node(name: str, op_type: str, *inputs: str, **attributes: int | list[int]) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{name}:0"], name, **attributes))  # type: ignore[arg-type]
        return f"{name}:0"

    def weight(name: str, *shape: int) -> str:
        values = rng.standard_normal(shape) / np.sqrt(shape[-1])
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"{name}.weight"))
        return f"{name}.weight"

    def linear(name: str, x: str) -> str:
        return node(name, "MatMul", x, weight(name, _WIDTH, _WIDTH))

    def add_and_normalise(name: str, x: str, update: str) -> str:
        total = node(f"{name}/residual", "Add", x, update)
        return node(f"{name}/norm", "LayerNormalization", total, "ones", "zeros")

    weights.append(numpy_helper.from_array(np.ones(_WIDTH, np.float32), "ones"))
    # Without a bias, ONNX Runtime 1.17 crashes as it fuses the Add and the norm.
    weights.append(numpy_helper.from_array(np.zeros(_WIDTH, np.float32), "zeros"))
    x = node("embed", "Gather", weight("embed", _VOCABULARY, _WIDTH), "input_ids")
    for layer in range(_LAYERS):
        attention, mlp = f"layer{layer}/attention", f"layer{layer}/mlp"
        query, key, value = (linear(f"{attention}/{part}", x) for part in ("query", "key", "value"))
        key = node(f"{attention}/transpose", "Transpose", key, perm=[0, 2, 1])
        scores = node(f"{attention}/scores", "MatMul", query, key)
        axis = 1 if faulty and layer == _FAULTY_LAYER else 2
        shares = node(f"{attention}/softmax", "Softmax", scores, axis=axis)
        x = add_and_normalise(attention, x, node(f"{attention}/mix", "MatMul", shares, value))
        hidden = node(f"{mlp}/relu", "Relu", linear(f"{mlp}/up", x))
        x = add_and_normalise(mlp, x, linear(f"{mlp}/down", hidden))
    nodes[-1].output[0] = "hidden_state"

    ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "tokens"])
    output = helper.make_tensor_value_info(
        "hidden_state", TensorProto.FLOAT, ["batch", "tokens", _WIDTH]
    )
    graph = helper.make_graph(nodes, "encoder", [ids], [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
