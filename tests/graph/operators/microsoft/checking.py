"""Holds one of ONNX Runtime's operators to its unfused form in float64, and to the runtime."""

import numpy as np
from hypothesis import strategies as st

from leantensor.auditor.numerics.judgement import judge
from leantensor.auditor.subject import Step
from leantensor.graph.structure import node_of
from leantensor.program.error_models import Call
from tests.graph.operators.nodes import MICROSOFT, bound, make_node, normal, ours, runtime

SIZES = st.integers(1, 4)
FLAGS = st.integers(0, 1)
BYTES = st.sampled_from([np.uint8, np.int8])


def maybe(draw, value):
    return value if draw(st.booleans()) else None


def noise(draw, *shape):
    return normal(*shape, seed=draw(st.integers(0, 99)))


def levels(draw, dtype, *shape, bits=8):
    lowest = -(2 ** (bits - 1)) if np.dtype(dtype).kind == "i" else 0
    rng = np.random.default_rng([draw(st.integers(0, 99)), *shape])
    return np.asarray(rng.integers(lowest, lowest + 2**bits, shape), dtype)


def steps(draw, *shape, size=0.02):
    return np.asarray(size * np.exp(noise(draw, *shape) / 2), np.float32)


def wide(x):
    return x.astype(np.float64) if x is not None and x.dtype.kind == "f" else x


def standard(op_type, *inputs, opset=23, **attributes):
    """One node of an unfused graph, in float64."""
    return ours(op_type, list(map(wide, inputs)), opset, **attributes)[0]


def fused(op_type, inputs, **attributes):
    return bound(op_type, inputs, **{"domain": MICROSOFT} | attributes)


def check(op_type, inputs, unfused, *, on_runtime=True, within=1e-11, **attributes):
    """`unfused` has an array for each output."""
    attributes = {"domain": MICROSOFT, "outputs": len(unfused)} | attributes
    operator = bound(op_type, inputs, **attributes)
    exact = operator.run_wide(inputs)[0]
    assert_allowed(operator, inputs, exact, unfused, within)
    assert_allowed(operator, inputs, exact, operator.run(inputs), 3e-5)
    if on_runtime:
        theirs = runtime(op_type, inputs, **attributes)
        assert [x.dtype for x in theirs] == [x.dtype for x in operator.run(inputs)]
        assert_allowed(operator, inputs, exact, theirs, 3e-5)
        assert judged(operator, inputs, theirs).is_right


def judged(operator, inputs, got):
    """What an audit makes of these results."""
    node = node_of(make_node(operator.op_type, inputs, len(got)), "node")
    step = Step(node, operator, list(inputs), frozenset())
    step.settle(operator.run_exact(inputs))
    return judge(step, list(got))


def assert_allowed(operator, inputs, exact, got, within):
    model, call = operator.error_model, Call(inputs, operator.attributes, exact)
    assert model.growth is None or model.growth(call) >= 0
    expected = list(model.closest(call, got) if model.closest else exact)
    if model.undefined and (free := model.undefined(call)) is not None:
        expected[0] = np.where(free, got[0], expected[0])
    for actual, wanted, true in zip(got, expected, exact, strict=True):
        assert actual.shape == wanted.shape
        # Not from `wanted`, whose undefined elements may be a runtime's uninitialised memory.
        floor = within * np.abs(true).max(initial=1)
        np.testing.assert_allclose(actual, wanted, rtol=within, atol=floor)
