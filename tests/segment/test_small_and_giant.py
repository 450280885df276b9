"""The paths for the smallest and the largest segments, against plain loops and the general path."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.kernels.cpu.base.launch import events
from leantensor.torch import nn
from tests.segment.oracle import reduce_by_loop


def launches(name):
    return sum(events[name, way] for way in ("serial", "pool", "openmp"))


@pytest.mark.parametrize(
    ("count", "segments"), [(1, 1), (7, 30), (33, 2), (300_001, 50), (10**5, 40_000)]
)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_sums_of_single_numbers(count, segments, is_sorted, threads):
    rng = np.random.default_rng(0)
    values, ids = rng.standard_normal(count, np.float32), rng.integers(0, segments, count)
    ids = np.sort(ids) if is_sorted else ids
    expected, results = np.bincount(ids, values, segments).astype(np.float32), []
    for number, data in enumerate((values, values[:, None], values.repeat(2)[::2])):
        threads(number + 1)
        events.clear()
        results.append(lt.segment_sum(data, ids, segments).reshape(-1))
        assert (launches("_scatter"), launches("_reduce")) == (1, 0)
    lt.assert_close(results[0], expected)
    assert all(np.array_equal(x, results[0]) for x in results)
    lt.assert_close(lt.segment_sum(values, ids), expected[: ids.max() + 1])
    rows = rng.integers(0, count, count)
    weighted = np.bincount(ids, values[rows] * values.astype(float), segments).astype(np.float32)
    lt.assert_close(lt.sparse_segment_sum(values, rows, ids, segments, weights=values), weighted)
    for bad in (-1, segments):
        ids[count // 2 :] = bad
        with pytest.raises(ValueError, match=rf"segment_ids\[{count // 2}\] is {bad}"):
            lt.segment_sum(values, ids, segments)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrt_n", "max", "min"])
def test_a_giant_segment_is_shared_among_threads(mode, threads):
    rng = np.random.default_rng(0)
    table, ids = rng.standard_normal((999, 64), np.float32), rng.integers(0, 999, 40_000)
    weights = None if mode in ("max", "min") else rng.random(len(ids), np.float32)
    offsets = np.array([0, 3, 20_000, 20_000])
    segments, results = np.searchsorted(offsets, np.arange(len(ids)), "right") - 1, []
    for count in (1, 3):
        threads(count)
        events.clear()
        results.append(lt.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights))
    assert launches("_reduce") - events["_reduce", "serial"] == 3  # all, then each giant
    assert np.array_equal(*results)
    expected = reduce_by_loop(table, ids, segments, 4, mode, weights)
    np.testing.assert_allclose(results[0], expected, rtol=1e-5, atol=1e-4)
    whole = getattr(lt, f"segment_{mode}")(table[ids], segments, weights=weights)
    assert np.array_equal(whole, results[0])

    ids[3:30_000], table[7] = 7, np.nan
    padded = lt.embedding_bag(
        ids, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=7
    )
    expected = reduce_by_loop(table, ids, np.where(ids == 7, -1, segments), 4, mode, weights)
    np.testing.assert_allclose(padded, expected, rtol=1e-5, atol=1e-4, equal_nan=False)
    ids[-1] = 999
    with pytest.raises(IndexError, match=r"input\[39999\] is 999"):
        lt.embedding_bag(ids, table, offsets, mode=mode)


@settings(max_examples=50)
@given(
    st.sampled_from(["sum", "mean", "sqrt_n"]),
    st.sampled_from([1, 6, 5000]),
    st.sampled_from([1, 7, 600, 4096, 4097]),
    st.sampled_from([None, 0]),
    *[st.booleans()] * 3,
)
def test_a_plans_gradient_has_the_general_ones_bits(
    mode, rows, count, padding, weighted, closed, sparse
):
    torch.manual_seed(count)
    table, ids = torch.randn(rows, 4, requires_grad=True), torch.randint(rows, (count,))
    offsets = torch.cat([torch.zeros(1).long(), torch.randint(count + 1, (4,)).sort()[0]])
    options = {
        "mode": mode, "padding_idx": padding, "include_last_offset": closed, "sparse": sparse,
        "per_sample_weights": torch.randint(3, (count,)) / 3 if weighted else None,
    }  # fmt: skip
    upstream, results = torch.randn(5 - closed, 9)[:, 2:6], []
    counted = ids[: offsets[-1]] if closed else ids
    for bounds in (offsets, offsets.tolist()):
        events.clear()
        out = lt.embedding_bag(ids, table, bounds, **options)
        results.append((out, *torch.autograd.grad(out, table, upstream)))
        is_planned = bounds is offsets and (
            counted.numel() > 0 if padding is None else counted.any().item()
        )
        assert launches("_number_entries") == (not is_planned)
    lt.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("training", [False, True])
def test_lookups_with_and_without_a_gradient(training):
    ours = nn.Embedding(6, 4, padding_idx=1).requires_grad_(training)
    ids = torch.tensor([[5, 1, 0], [2, 2, 1]])
    for given_ids in (ids, ids[0], ids[0, 0], ids.T, ids.short(), ids[:0]):
        assert torch.equal(ours(given_ids).add_(0), ours.weight[given_ids.long()])
    for bad in (6, -1):
        with pytest.raises(IndexError, match=rf"input\[1\] is {bad}"):
            ours(torch.tensor([0, bad]))


def test_jagged_ids():
    ours, theirs = nn.Embedding(6, 4, sparse=True), torch.nn.Embedding(6, 4)
    theirs.load_state_dict(ours.state_dict())
    ids = torch.nested.nested_tensor([torch.tensor([5, 1]), torch.tensor([1])], layout=torch.jagged)
    got, expected = ours(ids), theirs(ids)
    assert got.shape == expected.shape
    (got * expected).values().sum().backward()
    lt.assert_close((got, ours.weight.grad.to_dense()), (expected, theirs.weight.grad))


@settings(max_examples=15)
@given(st.integers(0, 2**16), st.sampled_from([0.2, 1, 5]), st.sampled_from([16, 64]))
def test_tasks_find_their_segments_however_uneven(seed, skew, width):
    rng, count, segments = np.random.default_rng(seed), 40_000, 3000
    table = torch.from_numpy(rng.integers(-9, 9, (50, width)).astype("f4"))
    ids = torch.from_numpy(rng.integers(0, 50, count))
    bags = torch.from_numpy(np.sort(rng.random(count) ** skew * segments).astype("i8"))
    offsets = torch.searchsorted(bags, torch.arange(segments))
    expected = torch.zeros(segments, width).index_add_(0, bags, table[ids])
    events.clear()
    assert torch.equal(lt.sparse_segment_sum(table, ids, bags, segments), expected)
    assert torch.equal(lt.embedding_bag(ids, table, offsets, mode="sum"), expected)
    assert launches("_reduce") >= 2 > launches("_pack")  # nothing was sorted

    place = int(rng.integers(count))  # one id out of order must be noticed, wherever it is
    bags[place] = int(rng.integers(segments))
    expected = torch.zeros(segments, width).index_add_(0, bags, table[ids])
    assert torch.equal(lt.sparse_segment_sum(table, ids, bags, segments), expected)
    ids[place] = 50
    with pytest.raises(IndexError, match=rf"input\[{place}\] is 50"):
        lt.embedding_bag(ids, table, offsets, mode="sum")
