import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from tests.segment.oracle import reduce_by_loop
from tests.support import MIB, golden_cases, scrambled, traced_peak

MODES = ["sum", "mean", "sqrt_n", "max", "min"]


@pytest.mark.parametrize("case", golden_cases("segment"))
def test_tensorflows_results(case):
    inputs, expected = case["inputs"], case["expected"]
    arguments = [inputs[name] for name in ("data", "indices", "segment_ids")]
    function, segments = getattr(lt, case["op"]), case["params"]["num_segments"]
    if "error" in expected:
        kind = (
            IndexError
            if "_index" in case["name"]
            else TypeError
            if "int32" in case["name"]
            else ValueError
        )
        with pytest.raises(kind):
            function(*arguments, segments)
        return
    lt.assert_close(function(*arguments, segments), expected["output"])
    if "grad_data" in expected:
        arguments, mode = (
            [inputs["upstream"], *arguments],
            case["op"].removeprefix("sparse_segment_"),
        )
        lt.assert_close(lt.sparse_segment_grad(*arguments, mode=mode), expected["grad_data"])
    if "grad_values" in expected:
        slices = lt.sparse_segment_grad(*arguments, mode=mode, sparse=True)
        assert slices.indices.tolist() == expected["grad_indices"].tolist()
        lt.assert_close(slices.values, expected["grad_values"])


def reduce_by_torch(data, indices, ids, segments, mode, weights):
    rows = []
    for segment in range(segments):
        chosen, w = data[indices[ids == segment]], weights[ids == segment]
        if not len(chosen):
            rows.append(data[0] * 0 + weights.sum() * 0)
        elif mode in ("max", "min"):
            rows.append(getattr(chosen, mode)(0).values)
        else:
            divisor = {"sum": 1, "mean": w.sum(), "sqrt_n": w.norm()}[mode]
            rows.append(torch.tensordot(w, chosen, 1) / divisor)
    return torch.stack(rows)


@pytest.mark.parametrize("mode", MODES)
@given(
    seed=st.integers(0, 2**32),
    trailing=st.sampled_from([(), (4,), (19,), (2, 2)]),
    count=st.sampled_from([0, 1, 9, 40]),
    weighted=st.booleans(),
    gathers=st.booleans(),
)
def test_results_and_gradients_against_plain_loops(mode, seed, trailing, count, weighted, gathers):
    rng = np.random.default_rng(seed)
    gathers = gathers or not count
    data = rng.integers(-3, 3, (7 if gathers else count, *trailing)).astype(np.float64)  # with ties
    indices = rng.integers(0, 7, count) if gathers else np.arange(count)
    ids, grad = rng.integers(0, 4, count), rng.standard_normal((5, *trailing))
    weights = rng.uniform(0.5, 2, count) if weighted and mode not in ("max", "min") else None
    table, given = scrambled(data, rng), [indices] if gathers else []

    function = getattr(lt, f"{'sparse_' * gathers}segment_{mode}")
    expected = reduce_by_loop(data, indices, ids, 5, mode, weights)
    lt.assert_close(function(table, *given, ids, 5, weights=weights), expected)

    leaves = [
        torch.tensor(x, requires_grad=True)
        for x in (data, np.ones(count) if weights is None else weights)
    ]
    reduce_by_torch(
        leaves[0], torch.tensor(indices), torch.tensor(ids), 5, mode, leaves[1]
    ).backward(torch.tensor(grad))
    arguments = (scrambled(grad, rng), table, indices if gathers else None, ids)
    dense = lt.sparse_segment_grad(*arguments, mode=mode, weights=weights)
    lt.assert_close(dense, leaves[0].grad.numpy())
    slices = lt.sparse_segment_grad(*arguments, mode=mode, weights=weights, sparse=True)
    assert slices.indices.tolist() == sorted(set(indices))
    assert np.array_equal(slices.to_dense(), dense)
    if weights is not None:
        lt.assert_close(
            lt.sparse_segment_weights_grad(*arguments, weights, mode=mode), leaves[1].grad.numpy()
        )


@pytest.mark.parametrize("rows", [2, 2047, 2049, 2**22 + 1, 2**60])
@pytest.mark.parametrize("count", [500, 100_003])
def test_the_sort_at_each_number_of_passes_and_tasks(rows, count):
    rng = np.random.default_rng(0)
    indices = np.append(rng.integers(0, rows, count), [0, rows - 1, rows - 1])
    ids = rng.integers(0, 9, len(indices))
    grad = rng.integers(-9, 9, 9).astype(np.float32)
    got = lt.sparse_segment_grad(
        grad, np.broadcast_to(np.float32(0), rows), indices, ids, sparse=True
    )
    used, slots = np.unique(indices, return_inverse=True)
    assert got.indices.tolist() == used.tolist()
    assert got.values.tolist() == np.bincount(slots, grad[ids]).tolist()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("mode", ["sum", "max"])
def test_half_precision_gradients_do_not_stick(dtype, mode):
    grad, table = np.ones((5000, 20), dtype), np.ones((1, 20), dtype)
    got = lt.sparse_segment_grad(grad, table, np.zeros(5000, int), np.arange(5000), mode=mode)
    lt.assert_close(got, np.full((1, 20), 5000, dtype), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_integers_are_exact(dtype):
    limits = np.iinfo(dtype)
    data = np.array([limits.max - 1, limits.min, 1], dtype)
    assert lt.segment_max(data, [0, 2, 0]).tolist() == [limits.max - 1, 0, limits.min]
    assert lt.segment_sum(data, [0, 2, 0]).tolist() == [limits.max, 0, limits.min]


def test_nan_wins_an_extreme_and_zero_weights_give_zero():
    data = np.array([1, np.nan, 3])
    assert np.isnan(lt.segment_min(data, [0, 0, 0])).all()
    assert lt.sparse_segment_grad([1.0], data, None, [0, 0, 0], mode="max").tolist() == [0, 1, 0]
    assert lt.sparse_segment_mean(data, [0, 2], [0, 0], weights=[1.0, -1]).tolist() == [0]


def test_a_sparse_gradient_needs_only_itself_and_index_scratch():
    table = np.broadcast_to(np.float32(0), (10**8, 256))
    indices, ids = np.arange(100_000) % 1000, np.arange(100_000) // 1000
    grad = np.ones((100, 256), np.float32)
    assert (
        traced_peak(lambda: lt.sparse_segment_grad(grad, table, indices, ids, sparse=True))
        < 5 * MIB
    )


@pytest.mark.parametrize(
    ("grad", "indices", "ids", "error", "message"),
    [
        (np.ones((1, 3)), [4], [0], IndexError, r"indices\[0\] is 4"),
        (np.ones((1, 3)), [0], [1], ValueError, r"segment_ids\[0\] is 1"),
        (np.ones((1, 2)), [0], [0], ValueError, r"must be \(segments, 3\)"),
        (np.ones((1, 3), int), [0], [0], TypeError, "grad has dtype int64"),
    ],
)
def test_bad_arguments(grad, indices, ids, error, message):
    with pytest.raises(error, match=message):
        lt.sparse_segment_grad(grad, np.ones((4, 3)), indices, ids)
