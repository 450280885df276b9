"""For every operator that we implement, a right backend is clean and a wrong one is caught."""

import inspect
from collections import defaultdict

import pytest

import leantensor as lt
from leantensor.graph.operators.registry import DEFINITIONS
from tests.auditor.mutations.case import case, side_by_side
from tests.auditor.mutations.faults import misreading, nudging, scaling
from tests.auditor.mutations.microsoft_cases import microsoft_cases
from tests.auditor.mutations.standard_cases import standard_cases
from tests.auditor.planting import blamed, computing, normal

SHAPES = [(2, 6), (5, 35)]
SCALE, ELEMENT = 1e-4, 1e-3
COARSER = 1000  # where a right runtime may round to 8 bits
RANDOM = "Multinomial"
# On ordinary tensors, another value of their attributes changes nothing or is invalid.
NO_WRONG_ATTRIBUTE = {
    *("CastLike", "Dropout", "Optional", "Range", "Reshape", "SequenceEmpty"),
    "com.microsoft.MatMulNBits",
}

every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
also_beside_nan = pytest.mark.parametrize("has_nan", [False, True], ids=["plain", "nan"])


def table(shape, has_nan=False):
    cases = [*standard_cases(*shape), *microsoft_cases(*shape)]
    cases = filter(None, (x.beside_nan() for x in cases)) if has_nan else cases
    return {f"{x.name}#{at}": x for at, x in enumerate(cases)}


def audits(cases, backend):
    """One for each opset, with the names of its nodes."""
    by_opset = defaultdict(dict)
    for name, each in cases.items():
        by_opset[each.opset][name] = each
    for group in by_opset.values():
        yield lt.audit(*side_by_side(group), backend=backend), group.keys()


def assert_all_caught(cases, backend):
    for report, names in audits(cases, backend):
        assert set(blamed(report)) == {("op", name) for name in names}
        assert report.verdict == "faulty"
        assert not [x.message for x in report.culprits if x.message.startswith("refused")]


def assert_caught_at(cases, planting, size):
    for is_coarse in (False, True):
        chosen = {name: x for name, x in cases.items() if x.is_coarse == is_coarse}
        assert_all_caught(chosen, planting(size * COARSER if is_coarse else size))


def has_attributes(definition):
    parameters = inspect.signature(definition.function).parameters.values()
    keywords = {x.name for x in parameters if x.kind == x.KEYWORD_ONLY}
    return keywords - {"work", "rounded", "output_count"}


def test_every_definition_has_a_case_and_a_wrong_attribute():
    cases = table(SHAPES[0]).values()
    tried, misread = {x.definition for x in cases}, {x.definition for x in cases if x.wrong}
    assert {name for name, x in DEFINITIONS.items() if not tried.issuperset(x)} == {RANDOM}
    spared = {name for name, x in DEFINITIONS.items() if misread.isdisjoint(x)}
    assert {x for x in spared if has_attributes(DEFINITIONS[x][0])} == {*NO_WRONG_ATTRIBUTE, RANDOM}


@every_shape
@also_beside_nan
def test_a_right_backend_is_clean(shape, has_nan):
    right = computing(lambda node, operands, run: run(operands))
    for report, _ in audits(table(shape, has_nan), right):
        assert [(x.name, x.reason) for x in report.nodes if x.status != "ok"] == []
        assert report.verdict == "clean"


def test_onnx_runtime_is_blamed_for_nothing():
    for report, _ in audits(table(SHAPES[1]), "onnxruntime"):
        assert blamed(report) == []
        assert report.verdict == ("incomplete" if report.unchecked else "clean")


@every_shape
@also_beside_nan
def test_a_wrong_scale_is_caught(shape, has_nan):
    assert_caught_at(table(shape, has_nan), scaling, SCALE)


@every_shape
@also_beside_nan
def test_a_single_wrong_element_is_caught(shape, has_nan):
    assert_caught_at(table(shape, has_nan), nudging, ELEMENT)


@every_shape
@also_beside_nan
def test_a_wrong_attribute_is_caught(shape, has_nan):
    cases, attributes = {}, {}
    for name, each in table(shape, has_nan).items():
        for attribute in each.wrong.items():
            cases[f"{name} {attribute[0]}"] = each
            attributes[f"{name} {attribute[0]}"] = attribute
    assert_all_caught(cases, misreading(attributes))


def test_a_random_operator_is_unchecked():
    proto, feeds = side_by_side({"draw": case(RANDOM, normal(2, 6))})
    report = lt.audit(proto, feeds, backend=scaling(SCALE))
    assert (report.verdict, report.ok) == ("incomplete", False)
