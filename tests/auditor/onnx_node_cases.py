"""Audit all of ONNX's node tests on ONNX Runtime. They take minutes, so `make test-nodes` has them.

A case's own expected outputs say whether the runtime is wrong, and the audit must agree.
"""

import re
import warnings

import pytest
from onnx.backend.test.loader import load_model_tests

import leantensor as lt
from leantensor.program.errors import BackendError, UnsupportedError
from tests.graph.operators.test_node_cases import WRONG_CASE, as_value, assert_matches

# The runtime's real faults, by a pattern of the case's name.
FAULTS = {
    "test_attention_4d_with_past_and_present_qk_matmul_bias_[34]d_mask_causal": (
        "masked scores come out as the lowest float32, not as -inf"
    ),
    "test_attention_4d_diff_heads_mask4d_padded_kv": "it refuses a mask shorter than the keys",
    "test_averagepool_1d_dilations_same_(upper|lower)": "its padding ignores the dilation",
    "test_convinteger_with_padding": "it refuses a zero point for each channel",
    "test_maxunpool_export_4d": "it refuses four spatial axes",
    "test_reduce_max_empty_set_bool": "it refuses an empty set of booleans",
}
# It refuses these where the locale en_US.UTF-8 is not installed.
NEEDS_LOCALE = "test_strnormalizer_.*"
# Their expected outputs settle nothing.
NO_ORACLE = {
    WRONG_CASE: "they contradict the specification",
    "test_cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?": "they fix what ONNX leaves undefined",
    "test_(dft|stft).*": "they allow no rounding where large terms cancel to 0",
}

with warnings.catch_warnings(action="ignore"):
    CASES = load_model_tests(kind="node")


def is_wrong(case, inputs, wanted):
    try:
        results = lt.GraphModel(case.model, backend="onnxruntime").execute(inputs)
        for info, expected in zip(case.model.graph.output, wanted, strict=True):
            assert_matches(results[info.name], as_value(expected), case, exactly=False)
    except UnsupportedError:
        return False
    except (AssertionError, BackendError):
        return True
    return False


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_audit_finds_the_real_faults_and_no_others(case):
    given, wanted = case.data_sets[0]
    inputs = {info.name: as_value(x) for info, x in zip(case.model.graph.input, given, strict=True)}
    report = lt.audit(case.model, inputs, backend="onnxruntime")
    has_fault = any(re.fullmatch(pattern, case.name) for pattern in FAULTS)
    if re.fullmatch(NEEDS_LOCALE, case.name):
        has_fault = is_wrong(case, inputs, wanted)
    elif report.verdict != "incomplete" and not any(re.fullmatch(x, case.name) for x in NO_ORACLE):
        assert is_wrong(case, inputs, wanted) == has_fault
    assert [x.kind for x in report.culprits] == ["op"] * has_fault
    assert report.verdict in (["faulty"] if has_fault else ["clean", "incomplete"])


def test_each_listed_fault_is_a_case():
    assert all(any(re.fullmatch(pattern, x.name) for x in CASES) for pattern in FAULTS)
