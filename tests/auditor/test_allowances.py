"""Each freedom of a node is as wide as right arithmetic needs, and a fault beside it is caught."""

import numpy as np
import pytest

import leantensor as lt
from tests.auditor.mutations.case import case, int64, scalar, side_by_side
from tests.auditor.planting import blamed, computing, normal, replacing
from tests.graph.building import graph, model, node, tensor


def audit(each, change):
    """The node's first result is `change(right result)`."""
    backend = replacing(each.op_type, lambda _, results: [change(results[0]), *results[1:]])
    return lt.audit(*side_by_side({"node": each}), backend=backend)


def times(factor):
    return lambda x: (x * factor).astype(x.dtype)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e5), (np.float16, 100)])
def test_cancellation_excuses_nothing_in_one_subtraction(dtype, offset):
    each = case("Sub", (normal(64) + offset).astype(dtype), scalar(offset, dtype))
    assert blamed(audit(each, times(1.02))) == [("op", "node")]


def test_a_stalled_sum_is_right_only_where_it_stalls():
    each = case("ReduceSum", np.ones((2, 4096), np.float16), int64(1))
    assert audit(each, times(0.5)).verdict == "clean"
    assert blamed(audit(each, times(0.52))) == [("op", "node")]


def test_a_range_may_add_its_step_again_and_again_but_not_skip_one():
    tenths = case("Range", scalar(0), scalar(2000), scalar(0.1))
    plain = audit(tenths, lambda x: np.cumsum(np.where(x == 0, x, x[1]), dtype=x.dtype))
    assert plain.verdict == "clean"
    whole = case("Range", scalar(0), scalar(20_000), scalar(1))
    assert blamed(audit(whole, lambda x: x + (x > 15_000))) == [("op", "node")]


@pytest.mark.parametrize("change", [lambda x: x[:2], lambda x: x.astype(np.float64)])
def test_chance_excuses_no_shape_or_type(change):
    assert blamed(audit(case("RandomNormalLike", normal(4, 3)), change)) == [("op", "node")]


def test_a_ragged_sequence_is_judged_beside_a_nan_and_a_narrower_type():
    cases = {
        "split": case("SplitToSequence", normal(8, 4), int64(3, 5)).beside_nan(),
        "exp": case("Exp", normal(64)),
    }

    def kernel(_, operands, run):
        (y,) = run(operands)
        return [[y[0], 2 * y[1]] if isinstance(y, list) else np.float32(np.float16(y))]

    report = lt.audit(*side_by_side(cases), backend=computing(kernel))
    assert blamed(report) == [("op", "split"), ("precision", "exp")]


@pytest.mark.parametrize("op_type", ["LayerNormalization", "GroupNormalization"])
def test_float64_statistics_may_be_as_narrow_as_the_stash_type(op_type):
    x, ones = normal(2, 4, 4).astype(np.float64), np.ones(4)
    groups = {"num_groups": 2} if op_type == "GroupNormalization" else {}
    narrow, wide = (case(op_type, x, ones, ones, stash_type=n, **groups) for n in (1, 11))
    assert audit(narrow, lambda y: np.float64(np.float32(y))).verdict == "clean"
    assert blamed(audit(narrow, times(1.0001))) == [("op", "node")]
    assert blamed(audit(wide, lambda y: np.float64(np.float32(y)))) == [("precision", "node")]


def test_an_attribute_that_does_not_exist_is_the_models_fault():
    cases = {"node": case("Softmax", normal(2, 3), axes=[1]).but(opset=21)}
    assert blamed(lt.audit(*side_by_side(cases), backend="onnxruntime")) == [("model", "node")]


def test_a_type_that_a_kernel_lacks_is_no_fault():
    inputs = (np.float64(normal(*shape)) for shape in [(2, 1, 3), (1, 9, 3), (1, 9, 3)])
    x = np.float16(normal(2, 3))
    cases = {
        "gru": case("GRU", *inputs, hidden_size=3),
        "scatter": case("ScatterND", x, int64([0]), x[:1], reduction="add"),
    }
    report = lt.audit(*side_by_side(cases), backend="onnxruntime")
    assert (report.verdict, report.ok) == ("incomplete", False)


def test_a_node_that_cannot_run_is_blamed_without_its_container():
    def branch(y):
        return graph([node("Reshape", ["x", "shape"], [y], name="baked")], [], [y])

    choice = node("If", ["c"], ["y"], name="if", then_branch=branch("a"), else_branch=branch("b"))
    inputs = [tensor("c", [], bool), tensor("x", ["batch", 3])]
    proto = model([choice], inputs, ["y"], {"shape": int64(1, 3)})
    report = lt.audit(proto, {"c": np.array(True), "x": normal(2, 3)}, backend="onnxruntime")
    assert blamed(report) == [("model", "if/then_branch/baked")]
