"""All of ONNX's node tests, as whole models on the `numpy` backend."""

import re
import warnings

from onnx.backend.test.loader import load_model_tests

import leantensor as lt
from tests.graph.operators.test_node_cases import WRONG_CASE, as_value, assert_matches

# Every case that fails, by a pattern of its name, with the reason.
KNOWN_FAILURES = {
    "test_bernoulli.*": "it expects one particular random draw",
    "test_flexattention_(score_mod|prob_mod|causal_mask|soft_cap|relative_positional)": (
        "FlexAttention with graph attributes is not implemented; its expanded form passes"
    ),
    "test_image_decoder_.*": "it needs Pillow, and then depends on the codec's version",
    WRONG_CASE: "its expected value contradicts the specification, ONNX Runtime and torch",
}
# Chance, or an installed Pillow, can make these pass.
MAY_PASS = ("test_bernoulli", "test_image_decoder")


def failure_of(case):
    graph = case.model.graph
    try:
        model = lt.GraphModel(case.model, backend="numpy")
        for given, wanted in case.data_sets:
            inputs = {info.name: as_value(x) for info, x in zip(graph.input, given, strict=True)}
            results = model.execute(inputs)
            for info, expected in zip(graph.output, wanted, strict=True):
                assert_matches(results[info.name], as_value(expected), case, exactly=False)
    except (AssertionError, ValueError, RuntimeError) as error:
        return " ".join(str(error).split())[:200]
    return None


def test_exactly_the_known_cases_fail():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    failures = {case.name: text for case in cases if (text := failure_of(case)) is not None}
    print(f"{len(cases) - len(failures)} of {len(cases)} cases pass")
    known = {case.name for case in cases if any(re.fullmatch(x, case.name) for x in KNOWN_FAILURES)}
    assert {name: text for name, text in failures.items() if name not in known} == {}
    assert {name for name in known if not name.startswith(MAY_PASS)} <= failures.keys()
    assert len(failures) <= 0.03 * len(cases)
