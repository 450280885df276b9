"""A Llama-style decoder in ONNX Runtime's own operators, laid out as its model builder does."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper

_POSITIONS = 2048
_MICROSOFT = "com.microsoft"


class _Decoder:
    def __init__(self, repository: str) -> None:
        from safetensors.torch import load_file

        self.config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
        stored = load_file(hf_hub_download(repository, "model.safetensors"))
        self.weights = {k.removeprefix("model."): x.float().numpy() for k, x in stored.items()}
        self.head_size = self.config["hidden_size"] // self.config["num_attention_heads"]
        self.graph = onnx.GraphProto(name="decoder")

    def constant(self, name: str, value: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def weight(self, layer: str) -> str:
        return self.constant(f"{layer}.weight", self.weights[f"{layer}.weight"])

    def add(self, name: str, op_type: str, *inputs: str, more: tuple = (), **options: Any) -> str:
        """The first output has the node's name."""
        self.graph.node.append(helper.make_node(op_type, inputs, [name, *more], name, **options))
        return name

    def linear(self, layer: str, x: str, weights: np.ndarray | None = None) -> str:
        weights = self.weights[f"{layer}.weight"] if weights is None else weights
        return self.add(layer, "MatMul", x, self.constant(f"{layer}.weight", weights.T))

    def normalise(self, layer: str, x: str, skip: str | None) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        gamma, epsilon = self.weight(layer), self.config["rms_norm_eps"]
        if skip is None:
            return self.add(layer, "SimplifiedLayerNormalization", x, gamma, epsilon=epsilon), x
        options = {"epsilon": epsilon, "domain": _MICROSOFT, "more": ("", "", f"{layer}.sum")}
        self.add(layer, "SkipSimplifiedLayerNormalization", x, skip, gamma, **options)
        return layer, f"{layer}.sum"

    def attend(self, index: int, x: str) -> str:
        layer, heads = f"layers.{index}.self_attn", self.config["num_key_value_heads"]
        past, present = (
            [f"{when}.{index}.{what}" for what in ("key", "value")] for when in ("past", "present")
        )
        for names, length, values in (
            (past, "past", self.graph.input),
            (present, "total", self.graph.output),
        ):
            shape = ["batch", heads, length, self.head_size]
            values.extend(helper.make_tensor_value_info(x, TensorProto.FLOAT, shape) for x in names)
        self.add(
            layer,
            "GroupQueryAttention",
            *[self.linear(f"{layer}.{part}_proj", x) for part in "qkv"],
            *past,
            *("last_positions", "total_length", "cos", "sin"),
            more=tuple(present),
            domain=_MICROSOFT,
            num_heads=self.config["num_attention_heads"],
            kv_num_heads=heads,
            do_rotary=1,
        )
        return self.linear(f"{layer}.o_proj", layer)

    def feed_forward(self, layer: str, x: str) -> str:
        gate, up = (self.linear(f"{layer}.{part}_proj", x) for part in ("gate", "up"))
        gate = self.add(f"{layer}.act", "Mul", gate, self.add(f"{layer}.sigmoid", "Sigmoid", gate))
        return self.linear(f"{layer}.down_proj", self.add(f"{layer}.gated", "Mul", gate, up))

    def add_positions(self) -> None:
        rates = self.config["rope_theta"] ** -(np.arange(0, self.head_size, 2) / self.head_size)
        for function in (np.cos, np.sin):
            self.constant(
                function.__name__, np.float32(function(np.outer(range(_POSITIONS), rates)))
            )
        one = self.constant("one", np.array([1]))
        lengths = self.add("lengths", "ReduceSum", "attention_mask", one, keepdims=0)
        self.add(
            "last_positions", "Cast", self.add("last", "Sub", lengths, one), to=TensorProto.INT32
        )
        shape = self.add("mask_shape", "Shape", "attention_mask")
        total = self.add("total", "Gather", shape, self.constant("axis", np.array(1)))
        self.add("total_length", "Cast", total, to=TensorProto.INT32)


def decoder(repository: str) -> onnx.ModelProto:
    built = _Decoder(repository)
    built.graph.input.extend(
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", length])
        for name, length in (("input_ids", "tokens"), ("attention_mask", "total"))
    )
    shape = ["batch", "tokens", built.config["vocab_size"]]
    built.graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, shape))
    built.add_positions()
    x, skip = built.add("embed_tokens", "Gather", built.weight("embed_tokens"), "input_ids"), None
    for index in range(built.config["num_hidden_layers"]):
        layer = f"layers.{index}"
        x, skip = built.normalise(f"{layer}.input_layernorm", x, skip)
        x, skip = built.normalise(f"{layer}.post_attention_layernorm", built.attend(index, x), skip)
        x = built.feed_forward(f"{layer}.mlp", x)
    built.linear(
        "logits", built.normalise("norm", x, skip)[0], built.weights["embed_tokens.weight"]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
    return helper.make_model(built.graph, opset_imports=opsets, ir_version=10)


def decoding_step(model: Path, prompt: np.ndarray) -> dict[str, np.ndarray]:
    """The inputs for the prompt's last token, with the cache of those before it."""
    session = onnxruntime.InferenceSession(model)
    empty = {
        x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32)
        for x in session.get_inputs()[2:]
    }
    mask = np.ones_like(prompt)
    _, *cache = session.run(
        None, {"input_ids": prompt[:, :-1], "attention_mask": mask[:, :-1], **empty}
    )
    past = dict(zip(empty, cache, strict=True))
    return {"input_ids": prompt[:, -1:], "attention_mask": mask, **past}
