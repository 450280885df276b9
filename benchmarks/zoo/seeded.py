"""Models with seeded weights, of kinds or sizes that are not to be had for downloading."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.zoo.cache import cached, model


@model
def unet(path: Path) -> None:
    """Four levels, with group norms and SiLU, on a picture of 224 x 224."""
    import torch
    from torch import nn

    from benchmarks.zoo.exporting import export
    from benchmarks.zoo.sources import cat_image

    def block(before: int, after: int) -> nn.Module:
        sizes = (before, after), (after, after)
        parts = ((nn.Conv2d(*x, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()) for x in sizes)
        return nn.Sequential(*(layer for each in parts for layer in each))

    class Level(nn.Module):
        def __init__(self, before: int, width: int) -> None:
            super().__init__()
            self.down, self.up = block(before, width), block(3 * width, width)
            self.inner = Level(width, 2 * width) if width < 128 else block(width, 2 * width)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            x = self.down(x)
            inner = self.inner(nn.functional.max_pool2d(x, 2))
            return self.up(torch.cat([x, nn.functional.interpolate(inner, scale_factor=2)], 1))

    torch.manual_seed(0)
    network = nn.Sequential(Level(3, 32), nn.Conv2d(32, 2, 1))
    export(network, cat_image, path, ("mask",), call=lambda network, image: network(image))


def chain(count: int) -> onnx.ModelProto:
    """Of small products, each with a weight of its own and an Abs."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for at in range(0, count, 2):
        weight = np.linalg.qr(rng.standard_normal((16, 16)))[0].astype(np.float32)
        weights.append(numpy_helper.from_array(weight, f"w{at}"))
        nodes.append(helper.make_node("MatMul", [f"x{at}", f"w{at}"], [f"x{at + 1}"]))
        nodes.append(helper.make_node("Abs", [f"x{at + 1}"], [f"x{at + 2}"]))
    ends = ([helper.make_tensor_value_info(f"x{at}", 1, [4, 16])] for at in (0, count))
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def decoder(gibibytes: int) -> Path:
    """A layer of width 2,048 for each quarter of a GiB. It takes 16 embedded tokens."""
    return (
        cached(f"decoder-{gibibytes}", lambda x: _write_decoder(x, 4 * gibibytes))() / "model.onnx"
    )


def _write_decoder(folder: Path, layers: int, width: int = 2048) -> None:
    folder.mkdir(exist_ok=True)
    graph, pool = (
        onnx.GraphProto(name="decoder"),
        np.random.default_rng(0).standard_normal(2**25, np.float32),
    )

    def add(op_type: str, *inputs: str, **attributes: object) -> str:
        name = f"{op_type}_{len(graph.node)}"
        graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def weight(*shape: int) -> str:
        name, count = f"w{len(graph.initializer)}", int(np.prod(shape))
        tensor = graph.initializer.add(name=name, data_type=1, dims=shape, data_location=1)
        for key, value in {"location": "data", "offset": data.tell(), "length": 4 * count}.items():
            tensor.external_data.add(key=key, value=str(value))
        start = 1009 * len(graph.initializer)
        (pool[start : start + count] / np.float32(shape[0] ** 0.5 if len(shape) > 1 else 1)).tofile(
            data
        )
        return name

    with open(folder / "data", "wb") as data:
        x = "x"
        for _ in range(layers):
            normal = add("RMSNormalization", x, weight(width))
            parts = (add("MatMul", normal, weight(width, width)) for _ in "qkv")
            heads = add("Attention", *parts, q_num_heads=16, kv_num_heads=16, is_causal=1)
            x = add("Add", x, add("MatMul", heads, weight(width, width)))
            normal = add("RMSNormalization", x, weight(width))
            gate, up = (add("MatMul", normal, weight(width, 4 * width)) for _ in range(2))
            inner = add("Mul", add("Mul", gate, add("Sigmoid", gate)), up)
            x = add("Add", x, add("MatMul", inner, weight(4 * width, width)))
    graph.input.append(helper.make_tensor_value_info("x", 1, [1, 16, width]))
    graph.output.append(helper.make_tensor_value_info(x, 1, [1, 16, width]))
    opsets = [helper.make_opsetid("", 23)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=11), folder / "model.onnx")
