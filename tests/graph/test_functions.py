"""Local functions, held to values worked out by hand."""

import numpy as np
import pytest
from onnx import parser

import leantensor as lt
from leantensor.graph.loader import load_graph
from leantensor.program.errors import LimitError
from tests.graph.building import BACKENDS

X = np.float32([[[-2, 0], [1, 3]]])


def parse(main, *functions, opset=18):
    """Each function is its text, or that and its opset."""
    text = f"""<ir_version: 9, opset_import: ["": {opset}, "f": 1]>
        main (float[1,2,2] x) => (float y) {main}"""
    for function in functions:
        body, own = (function, opset) if isinstance(function, str) else function
        text += f'\n<domain: "f", opset_import: ["": {own}, "f": 1]> {body}'
    proto = parser.parse_model(text)
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return proto


def run(proto, backend="exact"):
    return lt.GraphModel(proto, backend).execute({"x": X})["y"]


LEAKY = "F <a: float = 0.5> (p) => (q) { q = LeakyRelu <alpha: float = @a> (p) }"
FORWARDING = "G <b> (p) => (q) { q = f.F <a: float = @b> (p) }"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("call", "slope"),
    [("f.F", 0.5), ("f.F <a = 0.25>", 0.25), ("f.G", 0.5), ("f.G <b = 2.0>", 2)],
)
def test_a_default_attribute_counts_unless_the_call_gives_one(call, slope, backend):
    proto = parse(f"{{ y = {call} (x) }}", LEAKY, FORWARDING)
    np.testing.assert_array_equal(run(proto, backend), np.where(X < 0, X * slope, X))


def test_calls_and_branches_keep_their_tensors_apart():
    choosing = """H <k: float = 3.0> (p, unused) => (q, same) {
        t = Constant <value_float: float = @k> ()
        yes = Cast <to = 9> (t)
        same = Identity (p)
        q = If (yes) <then_branch = a () => (float r) { r = Mul (p, t) },
                      else_branch = b () => (float r) { r = f.F (p) }> }"""
    proto = parse("{ t = f.H (x)  q, r = f.H <k = 0.0> (t)  y = Add (q, r) }", choosing, LEAKY)
    np.testing.assert_array_equal(run(proto), 3 * X + np.where(X < 0, 1.5 * X, 3 * X))


SOFTMAX = "S (p) => (q) { q = Softmax <axis = 1> (p) }"
FLAT = np.exp(X) / np.exp(X).sum()  # Before opset 13, over all the axes from the one given.
ALONG = np.exp(X) / np.exp(X).sum(1, keepdims=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("main", "opset", "functions", "expected"),
    [
        ("{ t = Identity (x)  y = f.S (t) }", 18, [(SOFTMAX, 11)], FLAT),
        ("{ y = f.T (x) }", 18, ["T (p) => (q) { t = f.S (p)  q = Abs (t) }", (SOFTMAX, 11)], FLAT),
        (
            "{ t = f.S (x)  u = Softmax <axis = 1> (x)  y = Add (t, u) }",
            11,
            [(SOFTMAX, 18)],
            FLAT + ALONG,
        ),
        (
            "<float[1] w = {2}> { t = Mul (x, w)  y = f.M (t) }",
            18,
            [("M (p) => (q) { q = ReduceMax <axes = [2]> (p) }", 13)],
            2 * X.max(2, keepdims=True),
        ),
        ("{ y = f.F (x) }", 19, [(LEAKY, 14)], np.where(X < 0, X / 2, X)),
    ],
)
def test_a_function_keeps_the_meaning_of_its_own_opset(main, opset, functions, expected, backend):
    np.testing.assert_allclose(run(parse(main, *functions, opset=opset), backend), expected, 1e-5)


def nest(count, body):
    functions = [f"F{n} (p) => (q) {{ {body.format(f'f.F{n - 1}')} }}" for n in range(1, count)]
    return parse(f"{{ y = f.F{count - 1} (x) }}", "F0 (p) => (q) { q = Neg (p) }", *functions)


def test_functions_may_double_but_not_without_end():
    doubling = "t = {0} (p)  q = {0} (t)"
    assert len(load_graph(nest(9, doubling)).nodes) == 256
    with pytest.raises(LimitError, match="limit of 250,000 nodes"):
        load_graph(nest(30, doubling))
    with pytest.raises(LimitError, match="limit of 100 calls"):
        load_graph(nest(2000, "q = {0} (p)"))
