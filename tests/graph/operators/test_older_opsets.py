"""Older opsets and corners that ONNX's own cases leave out, against ONNX Runtime."""

import numpy as np
import pytest

from tests.graph.operators.nodes import assert_agrees_with_runtime, int64, normal

X = normal(2, 4, 5, 6)
CHANNELS = [normal(4, seed=seed) ** 2 for seed in range(4)]
BYTES = np.arange(240, dtype=np.uint8).reshape(X.shape)
SCALE, ZERO = np.array(0.02, np.float32), np.array(100, np.uint8)
INTEGERS = np.int32([[7, -7, 8, -8], [-1, 0, 1, -2]])
EMPTY = np.zeros(0, np.float32)
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]

CASES = [
    *[(name, opset, [X], {}) for name in ("Softmax", "LogSoftmax", "Hardmax") for opset in (7, 13)],
    ("Softmax", 11, [X], {"axis": -2}),
    ("Hardmax", 13, [np.round(X)], {"axis": 1}),
    *[(f"Reduce{name}", 11, [X], {"axes": [-1, 1], "keepdims": 0}) for name in REDUCTIONS],
    *[(f"Reduce{name}", 11, [INTEGERS], {"axes": [0]}) for name in ("L1", "L2", "Mean", "Sum")],
    ("ArgMax", 7, [np.round(X)], {"axis": 2}),
    ("TopK", 9, [np.round(X)], {"k": 3, "outputs": 2}),
    ("TopK", 11, [np.round(X), int64(2)], {"axis": 1, "largest": 0, "outputs": 2}),
    ("Clip", 7, [X], {"min": -0.5}),
    ("Clip", 13, [np.float32([np.inf, -np.inf, 1]), SCALE], {}),
    ("Div", 7, [INTEGERS, np.int32([2, 2, -3, -3])], {}),
    ("Mod", 10, [INTEGERS, np.int32([2, 2, -3, -3])], {}),
    ("Pow", 12, [np.int32([2, 1, -1, -1, 3]), np.int32([-1, -2, -3, -2, 4])], {}),
    ("Pow", 7, [X, np.array(3, np.float32)], {}),
    ("PRelu", 7, [X, normal(4, 1, 1)], {}),
    ("Cast", 9, [X * 9], {"to": 6}),
    ("Gemm", 7, [normal(3, 2), normal(4, 3), normal(4)], {"transA": 1, "transB": 1, "beta": 2.0}),
    ("MatMul", 9, [normal(3), normal(3, 4)], {}),
    ("MatMul", 9, [normal(2, 0), normal(0, 4)], {}),
    ("BatchNormalization", 7, [X, *CHANNELS], {}),
    ("BatchNormalization", 7, [X, *[normal(4, 5, 6) ** 2] * 4], {"spatial": 0}),
    ("InstanceNormalization", 7, [X, *CHANNELS[:2]], {}),
    ("LRN", 7, [X], {"size": 3, "alpha": 0.5}),
    ("GlobalLpPool", 7, [X], {"p": 3}),
    ("Upsample", 7, [X], {"scales": [1.0, 1.0, 2.0, 1.5]}),
    ("Upsample", 9, [X, np.float32([1, 1, 2, 1.5])], {"mode": "linear"}),
    ("Resize", 10, [X, np.float32([1, 1, 0.75, 1.5])], {}),
    ("Resize", 10, [X, np.float32([1, 1, 0.75, 1.5])], {"mode": "linear"}),
    (
        "Resize",
        11,
        [X, EMPTY, EMPTY, int64(2, 4, 10, 3)],
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
    ),
    (
        "Resize",
        13,
        [X, None, np.float32([1, 1, 1, 1 / 3])],
        {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    ),
    ("Pad", 7, [X], {"pads": [0, 0, 1, -1, 0, 0, 2, 1], "value": 3.0}),
    ("Slice", 9, [X], {"starts": [1, -3], "ends": [99, -1], "axes": [1, 3]}),
    ("Split", 11, [X], {"axis": 2, "split": [2, 3], "outputs": 2}),
    ("Split", 11, [X], {"axis": -1, "outputs": 3}),
    ("Squeeze", 11, [normal(1, 3, 1)], {"axes": [-1]}),
    ("Unsqueeze", 11, [X], {"axes": [-1, 0]}),
    ("Dropout", 7, [X], {}),
    ("NonZero", 9, [INTEGERS], {}),
    ("ScatterND", 11, [normal(3, 2), int64(1, 0), np.array(5, np.float32)], {}),
    ("GatherND", 11, [X, int64(1, 0)], {}),
    ("Range", 11, [np.array(value) for value in (5, -4, -2)], {}),
    ("QuantizeLinear", 10, [X, SCALE, ZERO], {}),
    ("DequantizeLinear", 10, [BYTES, SCALE, ZERO], {}),
    ("DequantizeLinear", 13, [BYTES, CHANNELS[0], np.uint8([1, 2, 3, 4])], {}),
    ("DynamicQuantizeLinear", 11, [np.zeros(3, np.float32)], {"outputs": 3}),
    ("MatMulInteger", 10, [BYTES, BYTES[0, 0].T.copy(), ZERO, np.uint8([1, 2, 3, 4, 5])], {}),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def test_agrees_with_runtime(case):
    op_type, opset, inputs, attributes = case
    assert_agrees_with_runtime(op_type, inputs, opset, **attributes)
