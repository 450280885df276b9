"""Copies of MiniLM made by ONNX Runtime's converters, and an audit of each.

Run `python benchmarks/converted_models.py [float16] [overflow] [int8]`.
"""

import sys
import time

import numpy as np
import onnx
from models import minilm, quantised_minilm, token_inputs
from onnx import numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

import leantensor as lt
from leantensor.cli.audit_view import show_report

_LAYER = "/encoder/layer.3/attention/self"


def float16(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    converted: onnx.ModelProto = convert_float_to_float16(copy, keep_io_types=True)
    return converted


def with_large_scores(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same function, with one layer's attention scores too large for float16 until scaled."""
    nodes = {node.name: node for node in model.graph.node}
    weights = {weight.name: weight for weight in model.graph.initializer}
    constants = {x.output[0]: x.attribute[0].t for x in nodes.values() if x.op_type == "Constant"}
    factors = {f"{side}/{op}": 64 for side in ("query", "key") for op in ("MatMul", "Add")}
    for name, factor in (factors | {"Div": 64 * 64}).items():
        (tensor,) = (
            x for x in map((weights | constants).get, nodes[f"{_LAYER}/{name}"].input) if x
        )
        scaled = np.asarray(numpy_helper.to_array(tensor) * np.float32(factor))
        tensor.CopyFrom(numpy_helper.from_array(scaled, tensor.name))
    return model


def main(names: list[str]) -> None:
    for name in names:
        original = onnx.load(minilm())
        if name == "overflow":
            original = with_large_scores(original)
        copy = onnx.load(quantised_minilm()) if name == "int8" else float16(original)
        start = time.perf_counter()
        report = lt.audit(copy, token_inputs(2, 19), original=original)
        print(f"\n{name}: {time.perf_counter() - start:.1f} s")
        show_report(report)


if __name__ == "__main__":
    main(sys.argv[1:] or ["float16", "overflow", "int8"])
