"""ONNX's own single-node test cases."""

import warnings
from collections import defaultdict

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from leantensor.graph.operators import bind
from leantensor.graph.operators.registry import DEFINITIONS
from leantensor.program.dtypes import is_float
from leantensor.program.error_models import Arithmetic

NO_CASES = {
    "ConcatFromSequence",
    "Multinomial",
    "Optional",
    "SequenceAt",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceLength",
}
NOT_BORROWED = {
    "Bernoulli",  # Its cases expect one particular draw.
    "ImageDecoder",  # Needs Pillow.
    *("FlexAttention", "If", "Loop", "Scan", "SequenceMap"),  # They hold graphs.
}
# It has no padding, yet counts as padding what ceil_mode lets hang over the edge. ONNX Runtime,
# torch and ONNX's other cases all leave that out.
WRONG_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases():
    by_operator = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in load_model_tests(kind="node"):
            if (
                len(case.model.graph.node) == 1
                and "expanded" not in case.name
                and case.name != WRONG_CASE
            ):
                by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def as_value(value):
    if isinstance(value, list):
        return [as_value(item) for item in value]
    if value is None:
        return None
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    array = np.array(value)
    array.flags.writeable = False
    return array.astype(object) if array.dtype.kind == "U" else array


def assert_matches(actual, expected, case, *, exactly):
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_matches(*pair, case, exactly=exactly)
    else:
        assert isinstance(actual, np.ndarray), case.name
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
        if not is_float(expected.dtype):
            assert actual.tolist() == expected.tolist(), case.name
            return
        # The expected values of narrow types were rounded at every step.
        slack = 2 * float(ml_dtypes.finfo(expected.dtype).eps)
        np.testing.assert_allclose(
            actual.astype(np.float64),
            expected.astype(np.float64),
            rtol=0 if exactly else max(case.rtol, slack),
            atol=0 if exactly else max(case.atol, slack),
            err_msg=case.name,
        )


def check(case, source):
    graph = case.model.graph
    (node,) = graph.node
    operator = bind(node, {opset.domain: opset.version for opset in case.model.opset_import})
    assert operator.source == source, case.name
    for given, wanted in case.data_sets:
        values = {info.name: as_value(x) for info, x in zip(graph.input, given, strict=True)}
        inputs = [values.get(name) for name in node.input]
        exactly = operator.arithmetic in (Arithmetic.MOVES, Arithmetic.DISCRETE)
        for run in (operator.run, operator.run_exact):
            results = dict(zip(node.output, run(inputs), strict=True))
            for info, expected in zip(graph.output, wanted, strict=True):
                assert_matches(
                    results[info.name],
                    as_value(expected),
                    case,
                    exactly=exactly and not operator.is_random(inputs),
                )


@pytest.mark.parametrize(
    "op_type", sorted(x for x in DEFINITIONS.keys() - NO_CASES if "." not in x)
)
def test_our_operators(cases, op_type):
    assert cases[op_type]
    for case in cases[op_type]:
        check(case, "leantensor")


def test_borrowed_operators(cases):
    for op_type in cases.keys() - DEFINITIONS.keys() - NOT_BORROWED:
        for case in cases[op_type]:
            check(case, "onnx.reference")
