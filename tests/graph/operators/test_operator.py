"""The promises of `bind` and `Operator`: types, precision, refusals and memory."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from leantensor.graph.operators import bind, registry
from leantensor.program.error_models import Arithmetic
from leantensor.program.operator import UnsupportedOperatorError
from tests.graph.operators.nodes import bound, int64, normal, ours, runtime

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("op_type", "attributes", "arithmetic"),
    [
        ("Gather", {}, Arithmetic.MOVES),
        ("ScatterND", {}, Arithmetic.MOVES),
        ("ScatterND", {"reduction": "add"}, Arithmetic.ROUNDS),
        ("Resize", {}, Arithmetic.DISCRETE),
        ("Resize", {"mode": "cubic"}, Arithmetic.ROUNDS),
        ("QuantizeLinear", {}, Arithmetic.QUANTIZES),
        ("NonMaxSuppression", {}, Arithmetic.DISCRETE),
        ("ReverseSequence", {}, Arithmetic.MOVES),
        ("Det", {}, Arithmetic.ROUNDS),
    ],
)
def test_arithmetic(op_type, attributes, arithmetic):
    assert bound(op_type, [0], **attributes).arithmetic is arithmetic


@pytest.mark.parametrize("op_type", ["Exp", "Det"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
def test_wide_results_are_not_rounded(op_type, dtype):
    x = normal(3, 3, dtype=dtype)
    wide = x.astype(np.float64)
    expected = np.exp(wide) if op_type == "Exp" else np.linalg.det(wide)
    operator = bound(op_type, [x])
    for results, dtypes in (operator.run_wide([x]), operator.run_wide([wide], like=[x])):
        np.testing.assert_array_equal(results[0], expected, strict=True)
        assert dtypes == [dtype]
    assert operator.run([x])[0].dtype == operator.run_exact([x])[0].dtype == dtype


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Pow", [np.float32([-2]), np.float32([4])], {}),
        ("Resize", [normal(4), None, np.float32([2])], {"mode": "linear"}),
        ("Range", [np.array(value, np.float32) for value in (0, 3, 1)], {}),
    ],
)
def test_settings_are_not_perturbed(op_type, inputs, attributes):
    operator = bound(op_type, inputs, **attributes)
    perturbed = [None if x is None else np.asarray(x.astype(float) * (1 - 1e-7)) for x in inputs]
    (actual,), _ = operator.run_wide(perturbed, like=inputs)
    np.testing.assert_allclose(actual, operator.run(inputs)[0], atol=1e-4)


def test_bfloat16_is_rounded_once():
    # Just above a tie, by less than float32 can hold.
    terms = [np.array([value, -value], BFLOAT16) for value in (1, 2**-8, 2**-40)]
    assert bound("Sum", terms).run_exact(terms)[0].tolist() == [1 + 2**-7, -1 - 2**-7]
    x = np.array([1 + 2**-8 + 2**-40, 1 + 2**-8, 1e300, -1e-300])
    (cast,) = ours("Cast", [x], to=onnx.TensorProto.BFLOAT16)
    assert cast.tolist() == [1 + 2**-7, 1, math.inf, 0]


def test_float16_accumulates_in_float32():
    assert ours("CumSum", [np.ones(4096, np.float16), np.array(0)])[0][-1] == 4096


def test_erf_and_gelu_are_accurate_in_float64():
    x = np.linspace(-9, 9, 101)
    np.testing.assert_allclose(ours("Erf", [x])[0], [math.erf(v) for v in x], rtol=1e-15)
    expected = [v * math.erfc(-v / math.sqrt(2)) / 2 for v in x]
    np.testing.assert_allclose(ours("Gelu", [x])[0], expected, rtol=1e-13)


def test_integers_stay_exact():
    big = int64(2**62 + 3)
    assert bound("Add", [big, big]).run_exact([big, int64(1)])[0].tolist() == [2**62 + 4]
    assert ours("Div", [-big, int64(2)])[0].tolist() == [-(2**61) - 1]
    a = np.full((1, 1001), 255, np.uint8)
    assert ours("MatMulInteger", [a, a.T])[0].item() == 1001 * 255 * 255


UNARY = "Abs Celu Clip Elu Erf Exp Gelu HardSigmoid HardSwish Identity IsInf LeakyRelu Mish Relu"


@pytest.mark.parametrize("shape", [(), (0, 3)])
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize(
    "op_type", [*UNARY.split(), "Sigmoid", "Swish", "ReduceMean", "ReduceMax", "ReduceLogSumExp"]
)
def test_scalars_and_empty_tensors(op_type, dtype, shape):
    (result,) = ours(op_type, [normal(*shape, dtype=dtype)], 28)
    assert isinstance(result, np.ndarray)
    assert result.ndim == len(shape)
    assert result.dtype == (bool if op_type == "IsInf" else dtype)


@pytest.mark.filterwarnings("error")
def test_no_warning_escapes():
    assert np.isnan(ours("Log", [np.float32([-1])])[0])
    x = np.float16([60000])
    assert np.isinf(bound("Add", [x, x]).run_exact([x, x])[0])


def test_dilation_widens_same_padding():
    # ONNX Runtime pads too little here.
    x = np.arange(5, dtype=np.float32).reshape(1, 1, 5)
    (pooled,) = ours("MaxPool", [x], auto_pad="SAME_UPPER", dilations=[2], kernel_shape=[3])
    assert pooled.ravel().tolist() == [2, 3, 4, 3, 4]


def test_resize_keeps_infinities_apart():
    x = np.float32([1, -np.inf, 3])
    inputs = [x, None, None, int64(5)]
    (y,) = ours("Resize", inputs, mode="linear", coordinate_transformation_mode="align_corners")
    assert y.tolist() == [1, -np.inf, -np.inf, -np.inf, 3]


@pytest.mark.parametrize("indices", [int64(1, 5), np.int64([[0, 1], [1, 2]])])
def test_sparse_constant(indices):
    parts = map(numpy_helper.from_array, (np.float32([7, 8]), indices))
    (dense,) = ours("Constant", [], sparse_value=helper.make_sparse_tensor(*parts, [2, 3]))
    assert dense.tolist() == [[0, 7, 0], [0, 0, 8]]
    assert not dense.flags.writeable


@pytest.mark.parametrize(
    ("attribute", "value", "dtype"),
    [("value_int", 0, np.int64), ("value_floats", [0.5], np.float32), ("value_string", "", object)],
)
def test_plain_constant(attribute, value, dtype):
    (result,) = ours("Constant", [], **{attribute: value})
    assert (result.tolist(), result.dtype) == (value, dtype)


def test_string_casts():
    (text,) = ours("Cast", [np.float32([0.1, -np.inf, np.nan])], to=onnx.TensorProto.STRING)
    assert text.tolist() == ["0.1", "-INF", "NaN"]
    (back,) = ours("Cast", [text], to=onnx.TensorProto.FLOAT)
    np.testing.assert_array_equal(back, np.float32([0.1, -np.inf, np.nan]), strict=True)


def test_sequences_are_never_changed():
    (empty,) = ours("SequenceEmpty", [])
    (one,) = ours("SequenceInsert", [empty, int64(1)])
    (two,) = ours("SequenceInsert", [one, int64(2), np.array(-1)])
    assert ours("ConcatFromSequence", [two], axis=0)[0].tolist() == [2, 1]
    assert ours("SequenceAt", [ours("SequenceErase", [two])[0], np.array(-1)])[0] == 2
    assert [ours("SequenceLength", [each])[0] for each in (empty, one, two)] == [0, 1, 2]
    with pytest.raises(IndexError, match="position 2"):
        ours("SequenceAt", [two, np.array(2)])


def test_randomness():
    x, ratio = normal(3), np.array(0.5, np.float32)
    dropout = bound("Dropout", [x, ratio, ratio])
    assert not dropout.random
    assert dropout.is_random([x, ratio, np.array(True)])
    assert not dropout.is_random([x, ratio, np.array(False)])
    noise = bound("RandomNormalLike", [x])
    assert noise.random
    assert noise.run_exact([x])[0].dtype == np.float32
    (draws,) = ours("Multinomial", [np.log(np.float32([[1, 3]]))], sample_size=2000, seed=1.0)
    assert draws.mean() == pytest.approx(0.75, abs=0.05)


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        (
            helper.make_node("Inverse", ["x"], ["y"], domain="com.microsoft"),
            22,
            "microsoft.Inverse",
        ),
        (helper.make_node("Gelu", ["x"], ["y"]), 13, "Gelu is not a standard"),
        (helper.make_node("Relu", ["x"], ["y"], alpha=1.0), 22, "Relu has no attribute 'alpha'"),
        (helper.make_node("Concat", ["x"], ["y"]), 22, "Concat lacks its attribute 'axis'"),
        (helper.make_node("Add", ["x", "x"], ["y"], broadcast=1, axis=0), 6, "Add with"),
        (helper.make_node("MaxRoiPool", ["x", "r"], ["y"], pooled_shape=[1, 1]), 22, "MaxRoiPool"),
    ],
)
def test_refusals_name_the_operator(node, opset, message):
    with pytest.raises(UnsupportedOperatorError, match=message):
        bind(node, {"": opset, "com.microsoft": 1})


def test_what_we_do_not_know_is_borrowed():
    assert bound("Add", [0, 0], 6, broadcast=1).source == "onnx.reference"
    assert registry.find_definition("Add", registry.NEWEST_OPSET + 1) is None


def test_borrowed_roi_align_keeps_its_old_coordinates():
    inputs = [normal(1, 1, 6, 6), np.float32([[0, 1, 4, 5]]), int64(0)]
    (actual,) = bound("RoiAlign", inputs, 10, output_height=2).run(inputs)
    (expected,) = runtime("RoiAlign", inputs, 10, output_height=2)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_borrowed_attention_stays_in_float64():
    inputs = [normal(1, 2, 3, 4, seed=seed) for seed in range(3)]
    results = [
        bound("Attention", inputs, 23, **attributes).run_wide(inputs)[0][0]
        for attributes in ({}, {"softmax_precision": onnx.TensorProto.FLOAT})
    ]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("op_type", "inputs", "mebibytes"),
    [
        ("Gather", [np.zeros((4096, 1024), np.float16), int64(1, 2)], 1),
        ("Gather", [np.zeros((4096, 1024), np.float16).T, int64(1, 2)], 1),
        ("MatMul", [normal(2, 512), np.zeros((512, 16384), np.float32)], 10),
        ("Conv", [np.zeros((1, 16, 256, 256), np.float32), normal(1, 16, 5, 5)], 20),
    ],
)
def test_large_inputs_are_not_copied(op_type, inputs, mebibytes):
    operator = bound(op_type, inputs)
    tracemalloc.start()
    try:
        operator.run_exact(inputs)
        assert tracemalloc.get_traced_memory()[1] < mebibytes << 20
    finally:
        tracemalloc.stop()
