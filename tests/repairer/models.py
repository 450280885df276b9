"""Small models, and ways to run them that share no code with ours."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

CASES = Path(__file__).parents[1] / "data" / "audit-cases"


def parse(text, opset=18, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n'
    model = onnx.parser.parse_model(header + text)
    if not model.functions:
        del model.opset_import[1]
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def normal(*shape, seed=0, scale=1.0):
    return np.float32(np.random.default_rng(seed).standard_normal(shape) * scale)


def load(model):
    return model if isinstance(model, onnx.ModelProto) else onnx.load(model)


def by_reference(model, feeds):
    """It computes float16 as float16."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(load(model)).run(None, feeds)


def by_onnxruntime(model, feeds, optimised=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def by_openvino(path, feeds):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return list(compiled(feeds).values())


def error(got, expected):
    pairs = [(np.float64(a), np.float64(b)) for a, b in zip(got, expected, strict=True)]
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
    return np.nan_to_num(max(errors), nan=np.inf, posinf=np.inf)


def case(name):
    """Its model, its inputs and its backend."""
    backend = json.loads((CASES / name / "case.json").read_text())["backend"]
    return CASES / name / "model.onnx", dict(np.load(CASES / name / "inputs.npz")), backend


def operators(model):
    return [x.op_type for x in load(model).graph.node]
