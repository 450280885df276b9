import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from leantensor.kernels.cpu.base.launch import events
from tests.segment.oracle import reduce_by_loop
from tests.support import MIB, scrambled, traced_peak

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.mark.parametrize("width", [0, 1, 2, 3, 7, 8, 9, 16, 17, 33, 50, 64, 65, 127, 128, 300])
def test_every_width_class(width):
    rng = np.random.default_rng(width)
    data = rng.integers(-9, 9, (30, width)).astype(np.float32)
    ids = np.sort(rng.choice([0, 2, 2, 2, 3, 6], 700))
    indices = rng.integers(0, 30, 700)
    expected = reduce_by_loop(data, indices, ids, 8, "sum")
    np.testing.assert_array_equal(lt.sparse_segment_sum(data, indices, ids, 8), expected)


@given(
    seed=st.integers(0, 2**32),
    trailing=st.sampled_from([(), (3,), (2, 2), (2, 3, 2)]),
    count=st.sampled_from([0, 1, 16, 17, 40]),
    ordered=st.booleans(),
    weighted=st.booleans(),
)
def test_any_rank_strides_and_order(seed, trailing, count, ordered, weighted):
    rng = np.random.default_rng(seed)
    data = rng.standard_normal((9, *trailing))
    indices, ids = rng.integers(0, 9, count), rng.integers(0, 6, count)
    ids = np.sort(ids) if ordered else ids
    weights = rng.standard_normal(count) if weighted else None
    got = lt.sparse_segment_sum(
        scrambled(data, rng), scrambled(indices, rng), scrambled(ids, rng), weights=weights
    )
    expected = reduce_by_loop(data, indices, ids, ids.max(initial=-1) + 1, "sum", weights)
    np.testing.assert_allclose(got, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("include_last_offset", [False, True])
def test_bags_match_torch(mode, padding_idx, include_last_offset):
    torch.manual_seed(0)
    table, ids = torch.randn(4, 20), torch.randint(4, (30,), dtype=torch.int32)
    offsets = torch.tensor([0, 0, 1, 2, 9, 9, 30], dtype=torch.int32)
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": include_last_offset}
    for arguments in ((ids, table, offsets), (ids.reshape(5, 6), table)):
        expected = torch.nn.functional.embedding_bag(*arguments, **options)
        torch.testing.assert_close(lt.embedding_bag(*arguments, **options), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    got = lt.embedding_bag(np.zeros((1, 5000), int), np.ones((1, 20), dtype), mode="sum")
    assert got.dtype == dtype
    assert (got == dtype(5000)).all()


def test_rows_that_are_not_selected_have_no_effect():
    table = np.full((3, 50), np.nan, np.float32)
    table[1] = 2
    assert (lt.sparse_segment_sum(table, [1, 1], [0, 0]) == 4).all()


def test_same_bits_on_any_number_of_threads_with_skewed_bags(threads):
    rng = np.random.default_rng(0)
    table, indices = rng.standard_normal((999, 64), np.float32), rng.integers(0, 999, 100_000)
    ids = np.sort(rng.zipf(1.3, 100_000) % 300)
    results = []
    for count in (1, 2, 5):
        threads(count)
        events.clear()
        results.append(lt.sparse_segment_sum(table, indices, ids, 300))
        assert bool(events["_reduce", "serial"]) == (count == 1)
    assert all(np.array_equal(result, results[0]) for result in results)
    expected = reduce_by_loop(table, indices, ids, 300, "sum")
    np.testing.assert_allclose(results[0], expected, rtol=1e-6, atol=5e-4)


def test_no_rows_are_gathered_and_no_table_is_copied():
    table, ids = np.ones((128, 20_000), np.float32).T, np.zeros((100, 500), np.int64)
    assert traced_peak(lambda: lt.embedding_bag(ids, table, mode="sum")) < MIB


@pytest.mark.parametrize("bad", [-1, 4, 2**62, -(2**63)])
@pytest.mark.parametrize("position", [0, 50_000, 99_999])
def test_a_bad_index_is_named(bad, position):
    indices = np.zeros(100_000, np.int64)
    indices[position] = bad
    with pytest.raises(IndexError, match=rf"indices\[{position}\] is {bad}; .* \[0, 4\)"):
        lt.sparse_segment_sum(TABLE, indices, np.arange(100_000)[::-1] // 7)
    with pytest.raises(IndexError, match=rf"input\[{position // 10}, {position % 10}\] is {bad}"):
        lt.embedding_bag(indices.reshape(-1, 10), TABLE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lt.sparse_segment_sum(TABLE, [0, 1], [0, -1]), r"segment_ids\[1\] is -1"),
        (lambda: lt.sparse_segment_sum(TABLE, [0] * 3, [0, 9, 1], 2), r"segment_ids\[1\] is 9"),
        (lambda: lt.sparse_segment_sum(TABLE, [0], [2**62]), r"segment_ids\[0\] is 46"),
        (lambda: lt.sparse_segment_sum(TABLE, [0, 1], [0]), "2 entries and segment_ids 1"),
        (lambda: lt.sparse_segment_sum(TABLE, [0], [0], -1), "num_segments is -1"),
        (lambda: lt.sparse_segment_sum(TABLE, [0], [0], weights=[1, 2]), r"shape \(2,\)"),
        (lambda: lt.embedding_bag([0, 1], TABLE, [1]), r"offsets\[0\] is 1"),
        (lambda: lt.embedding_bag([0, 1], TABLE, [0, 2, 1]), r"offsets\[2\] is 1"),
        (lambda: lt.embedding_bag([0, 1], TABLE, [0, 3]), r"offsets\[1\] is 3"),
        (lambda: lt.embedding_bag([0, 1], TABLE, [0, -1]), r"offsets\[1\] is -1"),
        (lambda: lt.embedding_bag([0, 1], TABLE), "offsets"),
        (lambda: lt.embedding_bag([[0]], TABLE, mode="median"), "mode is 'median'"),
        (lambda: lt.embedding_bag([[0]], TABLE, padding_idx=4), "padding_idx is 4"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
