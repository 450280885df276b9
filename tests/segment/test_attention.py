import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.dispatch import devices
from leantensor.kernels.cpu.base.launch import events
from tests.dispatch.test_declarations import portably
from tests.support import MIB, traced_peak


def plain_softmax(x, ids):
    out = torch.zeros_like(x)
    for segment in ids.unique():
        out[ids == segment] = x[ids == segment].softmax(0)
    return out


def plain_reduce(table, indices, ids, count, weights, mode):
    weights = weights.reshape(*weights.shape, *[1] * (table.ndim - weights.ndim))
    rows = []
    for segment in range(count):
        own = weights[ids == segment]
        total = (table[indices[ids == segment]] * own).sum(0)
        if len(own) and mode != "sum":
            total = total / (own.sum(0) if mode == "mean" else own.norm(dim=0))
        rows.append(total)
    return torch.stack(rows)


def with_gradients(function, *leaves):
    out = function(*leaves)
    upstream = torch.arange(out.numel(), dtype=out.dtype).reshape(out.shape).cos()
    return out, *(x.to_dense() for x in torch.autograd.grad(out, leaves, upstream))


def launches(kernel):
    return sum(count for (name, _), count in events.items() if name == kernel)


def on_route(route, function, *arguments):
    if route == "export":
        return portably(function, *arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_cpu_route", route)
        return function(*arguments)


ROUTES = st.sampled_from(["cpu", "cpu", "portable", "export"])


@settings(max_examples=40)
@given(
    ROUTES, st.sampled_from([(), (8,), (3, 3), (16,)]), st.integers(1, 40),
    st.sampled_from([1, 5, 1000]), st.integers(0, 99),
)  # fmt: skip
def test_softmax_and_its_gradient(route, row, size, segments, seed):
    torch.manual_seed(seed)
    x = (torch.randn(size, *row, dtype=torch.float64) * 5 + 1000).requires_grad_()
    ids = torch.randint(segments, (size,))
    got = on_route(route, with_gradients, lambda x: lt.segment_softmax(x, ids), x)
    lt.assert_close(got, with_gradients(lambda x: plain_softmax(x, ids), x))


@settings(max_examples=60)
@given(
    ROUTES, st.sampled_from(["sum", "sum", "mean", "sqrt_n"]),
    st.sampled_from([((3,), (11,)), ((2, 2), (32,)), ((4,), ())]),
    st.sampled_from([0, 7, 600]), st.booleans(), st.booleans(), st.integers(0, 99),
)  # fmt: skip
def test_weights_for_each_head(route, mode, shapes, size, is_sorted, sparse, seed):
    torch.manual_seed(seed)
    table = torch.randn(5, *shapes[0], *shapes[1], dtype=torch.float64, requires_grad=True)
    weights = (torch.rand(size, *shapes[0], dtype=torch.float64) + 0.5).requires_grad_()
    indices, ids = torch.randint(5, (size,)), torch.randint(2, (size,)) * 2
    ids, reduce = ids.sort().values if is_sorted else ids, getattr(lt, f"sparse_segment_{mode}")
    before = launches("_add_weighted"), launches("_dot_rows")
    got = on_route(
        route, with_gradients,
        lambda t, w: reduce(t, indices, ids, 4, weights=w, sparse=sparse), table, weights,
    )  # fmt: skip
    expected = with_gradients(
        lambda t, w: plain_reduce(t, indices, ids, 4, w, mode), table, weights
    )
    lt.assert_close(got, expected)
    ran = launches("_add_weighted") > before[0] and launches("_dot_rows") > before[1]
    assert ran == (route == "cpu" and mode == "sum" and size > 0)


def test_large_graphs_give_the_same_bits_on_any_threads_and_gather_nothing(threads):
    rng = np.random.default_rng(0)
    sources, targets = rng.integers(300, size=(2, 60_000))
    scores, values = rng.normal(size=(60_000, 8)), rng.normal(size=(300, 8, 32))

    def attend():
        weights = lt.segment_softmax(scores, targets)
        return weights, lt.sparse_segment_sum(values, sources, targets, weights=weights)

    threads(1)
    alone = attend()
    threads(3)
    lt.assert_close(attend(), alone, rtol=0, atol=0)
    own = targets == 299
    expected = np.exp(scores[own]) / np.exp(scores[own]).sum(0)
    lt.assert_close(alone[0][own], expected)
    lt.assert_close(alone[1][299], (expected[..., None] * values[sources[own]]).sum(0))
    assert traced_peak(attend) < 10 * MIB  # the gathered rows would take 117


def test_half_precision_accumulates_widely():
    ids, scores = np.zeros(4096, int), np.zeros((4096, 2), np.float16)
    weights = lt.segment_softmax(scores, ids)
    assert weights.dtype == np.float16
    assert (weights == 2.0**-12).all()
    total = lt.segment_sum(np.ones((4096, 2, 3), np.float16), ids, weights=weights)
    assert total.tolist() == [[[1] * 3] * 2]


def test_a_nan_spoils_only_its_segment_and_minus_infinity_gives_zero():
    got = lt.segment_softmax([np.nan, 0, -np.inf, 1, np.inf, 0], [0, 0, 1, 1, 2, 2])
    lt.assert_allclose(got, [np.nan, np.nan, 0, 1, np.nan, np.nan])
    assert lt.segment_softmax(np.ones((0, 2)), []).shape == (0, 2)


def test_attention_compiles():
    ids = torch.tensor([1, 0, 1])

    def attend(scores, values):
        return lt.segment_sum(values, ids, 2, weights=lt.segment_softmax(scores, ids, 2))

    leaves = [
        torch.randn(3, 2, *row, dtype=torch.float64, requires_grad=True) for row in ((), (11,))
    ]
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    lt.assert_close(with_gradients(compiled, *leaves), with_gradients(attend, *leaves))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lt.segment_softmax(x, [0, 2], 2), ValueError, r"segment_ids\[1\] is 2"),
        (lambda x: lt.segment_softmax(x, [0, -1]), ValueError, r"segment_ids\[1\] is -1"),
        (lambda x: lt.segment_softmax(x, [0]), ValueError, "must match"),
        (lambda x: lt.segment_softmax([1, 2], [0, 0]), TypeError, "int64"),
        (lambda x: lt.segment_sum(x, [0, 0], weights=x[:, 0]), ValueError, r"or \(2, 3\), one per"),
        (lambda x: lt.segment_sum(x, [0, 5], 2, weights=x[..., 0]), ValueError, "is 5"),
        (lambda x: lt.sparse_segment_sum(x, [0, 2], [0, 0], weights=x[..., 0]), IndexError, "is 2"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3, 4)))


@pytest.mark.parametrize("size", [7, 8, 9, 200_003])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_head_goes_down_its_column_in_vectors(size, dtype):
    torch.manual_seed(size)
    x, ids = torch.randn(size).to(dtype), torch.randint(1, 50, (size,), dtype=torch.int32)
    x[0] = torch.nan
    lt.segment_softmax(x, ids)
    before = launches("_down_one_column")
    expected = plain_softmax(x.double(), ids.long()).to(dtype)
    lt.assert_close(lt.segment_softmax(x, ids), expected, equal_nan=True)
    assert launches("_down_one_column") == before + 3
