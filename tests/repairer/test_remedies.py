"""Each remedy is made on one input, and must then hold on other sizes and other values."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from leantensor.auditor.walk import Walk
from leantensor.backends.runner import Runner
from leantensor.formats.onnx.reference import Reference
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.declarations import types_on_any_input
from leantensor.graph.loader import load_graph
from leantensor.repairer import storage
from leantensor.repairer.editor import Editor, InapplicableError
from leantensor.repairer.quantised.levels import by_block
from leantensor.repairer.runtime import remedies
from tests.repairer.models import by_onnxruntime, by_reference, normal, parse

QUICK = settings(max_examples=12, deadline=None, derandomize=True)
SIZES, SEEDS = st.integers(1, 11), st.integers(0, 999)


def reformed(edit, model, feeds):
    """The model with one remedy applied to its last node."""
    graph, exact = load_graph(model), Runner("exact")
    *_, step = Walk(OnnxSubject(graph, feeds, Reference(exact, exact), exact))
    editor, shape = Editor(storage.open_model(model, graph)), types_on_any_input(graph)["x"].shape
    edit(remedies.Site(editor, editor.nodes[step.node.name], step, shape))
    result = storage.ir.to_proto(editor.finish())
    onnx.checker.check_model(result, full_check=True)
    assert result.graph.node[-1:] != model.graph.node[-1:]
    return result


def assert_same(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-6, strict=True)


WINDOWS = [
    "Conv<{}>(x, w)",
    "MaxPool<{}>(x)",
    "AveragePool<{}>(x)",
    "AveragePool<count_include_pad = 1, {}>(x)",
    "LpPool<{}>(x)",
]


@pytest.mark.parametrize("node", WINDOWS)
@pytest.mark.parametrize("edit", [remedies.explicit_pads, remedies.pad_node])
@QUICK
@given(
    size=st.integers(4, 12),
    width=st.integers(1, 3),
    stride=st.integers(1, 3),
    mode=st.sampled_from(["SAME_UPPER", "SAME_LOWER"]),
    is_open=st.booleans(),
)
def test_pads_stand_for_auto_pad(edit, node, size, width, stride, mode, is_open):
    assume(width >= stride or "Conv" in node)  # or ONNX Runtime's pools would crop
    node = node.format(f'auto_pad = "{mode}", strides = [{stride}], kernel_shape = [{width}]')
    text = f"g (float[b, 2, {'n' if is_open else size}] x) => (float[b, c, m] y) {{ y = {node} }}"
    model = parse(text, w=normal(3, 2, width))
    try:
        edited = reformed(edit, model, {"x": normal(1, 2, 6 if is_open else size)})
    except InapplicableError:
        assert (edit, is_open, stride > 1) == (remedies.explicit_pads, True, True)
        return
    feeds = {"x": normal(3, 2, size, seed=1)}
    assert_same(by_onnxruntime(edited, feeds, False), by_onnxruntime(model, feeds, False))


def floats(a, b, seed):
    """With ties, and with large and small values."""
    return {"x": np.round(normal(a, b, 5, seed=seed), 1) * np.float32(10.0 ** (seed % 4 - 2))}


def with_lengths(a, b, seed):
    return floats(a, b, seed) | {"n": np.random.default_rng(seed).integers(0, a + 1, b, np.int32)}


def with_updates(a, b, seed):
    places = np.random.default_rng(seed).integers([-a, -b], [a, b], (a + b, 2))
    return floats(a, b, seed) | {"i": places, "u": normal(a + b, 5, seed=seed)}


def as_bytes(a, b, seed):
    return {"x": np.random.default_rng(seed).integers(0, 256, (a, b, 5), np.uint8)}


NBITS = dict(zip("wsz", by_block(normal(5, 4), 4, 16), strict=True))
RECURRENT = {"w": normal(1, 6, 5), "r": normal(1, 6, 2)}
FORMS = [
    (remedies.first_maximum, "y = Hardmax<axis = 1>(x)", floats, {}),
    (remedies.softplus_by_atanh, "y = Softplus(x)", floats, {}),
    (remedies.function_body, "y = Selu<alpha = 1.5>(x)", floats, {}),
    (remedies.function_body, "y = LayerNormalization(x, w)", floats, {"w": normal(5)}),
    (remedies.wider_type, "y = Mul(x, w)", floats, {"w": normal(5)}),
    (remedies.scatter_by_rows, 'y = ScatterND<reduction = "add">(x, i, u)', with_updates, {}),
    (
        remedies.resize_by_matrices,
        'y = Resize<mode = "linear">(x, "", s)',
        floats,
        {"s": np.float32([1, 1, 1.7])},
    ),
    (
        remedies.masked_lengths,
        'all, y = GRU<hidden_size = 2>(x, w, r, "", n)',
        with_lengths,
        RECURRENT,
    ),
    (
        remedies.masked_lengths,
        'all, last = LSTM<hidden_size = 2>(x, w, r, "", n)',
        with_lengths,
        {"w": normal(1, 8, 5), "r": normal(1, 8, 2)},
    ),
    (
        remedies.unsigned_weights,
        "y = MatMulInteger(x, w)",
        as_bytes,
        {"w": np.int8(normal(5, 3) * 90)},
    ),
    (
        remedies.float_activations,
        "y = com.microsoft.MatMulNBits<K=5, N=4, block_size=16, accuracy_level=4>(x, w, s, z)",
        floats,
        NBITS,
    ),
]


def test_every_remedy_is_tested_here():
    tested = {x[0] for x in FORMS} | {remedies.explicit_pads, remedies.pad_node}
    assert {x.edit for x in remedies.REMEDIES} == tested


@pytest.mark.parametrize(("edit", "node", "make", "weights"), FORMS, ids=[x[1] for x in FORMS])
@QUICK
@given(a=SIZES, b=SIZES, seed=SEEDS)
def test_a_form_is_equivalent(edit, node, make, weights, a, b, seed):
    more = {with_lengths: ", int32[b] n", with_updates: ", int64[k, 2] i, float[k, 5] u"}
    kinds = ("uint8", "int32") if make is as_bytes else ("float", "float")
    output = f"{kinds[1]}[p, q, r, s] all" if "last" in node else f"{kinds[1]}[p, q, r] y"
    text = f"g ({kinds[0]}[a, b, 5] x{more.get(make, '')}) => ({output}) {{ {node} }}"
    model = parse(text, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    edited, feeds = reformed(edit, model, make(3, 4, 0)), make(a, b, seed)
    for attribute in (x for x in model.graph.node[0].attribute if x.name == "accuracy_level"):
        attribute.i = 0  # what the node means, before the runtime rounds its activations
    expected = (by_reference if make is as_bytes else by_onnxruntime)(model, feeds)
    assert_same(by_onnxruntime(edited, feeds), expected)


@pytest.mark.parametrize("barrier", remedies.BARRIERS, ids=lambda x: x.text)
@QUICK
@given(shape=st.lists(st.integers(0, 4), min_size=2, max_size=2), seed=SEEDS)
def test_a_barrier_gives_back_its_input(barrier, shape, seed):
    def edit(site):
        site.node.replace_input_with(0, barrier.wrap(site.build, site.input(0)))

    model = parse("g (float[a, b] x) => (float[a, b] y) { y = Identity(x) }")
    odd = np.float32([np.nan, np.inf, -np.inf, -0.0, 1e-45, 3e38, -1])
    feeds = {"x": np.random.default_rng(seed).choice(odd, shape)}
    (got,) = by_onnxruntime(reformed(edit, model, {"x": normal(2, 3)}), feeds, False)
    np.testing.assert_array_equal(got, feeds["x"], strict=True)
