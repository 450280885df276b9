"""A program's first calls take paths that need less compiling. They must give the same results."""

import itertools
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from leantensor.comparison.dense import summarise_dense
from leantensor.comparison.uncompiled import are_plainly_close, summarise_uncompiled
from leantensor.kernels.cpu.base import patience
from leantensor.kernels.cpu.base.launch import events
from leantensor.kernels.summary import Rule
from leantensor.torch import nn, optim

EDGES = [0, -0.0, 1, -1, 3, 1 + 2**-20, 5e-324, 1e-40, 6e4, 3e38, 1.7e308, -1.7e308, np.inf, np.nan]
WHOLE = [0, 1, -1, 7, 2**52, 2**53 + 1, 2**53 + 2, 2**62 + 1, 2**63 - 1, -(2**63)]
ALIKE = [np.float32, ml_dtypes.bfloat16, np.float64, np.complex128, np.int64, np.bool_]
PAIRS = [*((x, x) for x in ALIKE), (np.uint64, np.int64), (np.int64, np.float64)]
RULES = [Rule(0.0, 0.0), Rule(1e-6, 1e-5, True), Rule(2.0, 0.0), Rule(np.inf, 1.0)]
RULES += [Rule(0.0, np.inf), Rule(0.0, 2.0**62, atol_rest=1.0)]


@pytest.fixture
def cold(monkeypatch):
    monkeypatch.setattr(patience, "CALLS", 3)
    monkeypatch.setattr(patience, "_calls", Counter())
    monkeypatch.setattr("leantensor.segment.plans._plans", {})
    events.clear()


@st.composite
def arrays(draw, dtype, size):
    kind = np.dtype(dtype).kind
    numbers = st.sampled_from(WHOLE) | st.integers(-(2**63), 2**63 - 1)
    if kind not in "iub":
        numbers = st.sampled_from(EDGES) | st.floats(-4, 4)
    if kind == "c":
        numbers = st.builds(complex, numbers, numbers)
    with np.errstate(all="ignore"):
        return np.array(draw(st.lists(numbers, min_size=size, max_size=size))).astype(dtype)


@pytest.mark.parametrize(("first", "second"), PAIRS)
@given(data=st.data(), size=st.integers(1, 6))
def test_numpy_finds_the_mismatches_that_the_kernel_finds(first, second, data, size):
    a, b = data.draw(arrays(first, size)), data.draw(arrays(second, size))
    sides = [False, True] if first is np.float64 else [False]
    for rule, symmetric in itertools.product(RULES, sides):
        rule = rule._replace(symmetric=symmetric)
        expected = summarise_dense(a, b, rule, mismatches_only=True)
        assert repr(summarise_uncompiled(a, b, rule, True)) == repr(expected)
        assert not (are_plainly_close(a, b, rule) and expected.mismatched)


def test_a_mismatch_in_a_late_chunk_is_worded_as_torch_words_it(cold):
    a = torch.arange(30_000.0).reshape(100, 300).T
    b = a.clone()
    lt.assert_close(a, b)
    b[299, 98] += 4
    messages = []
    for check in (lt.assert_close, torch.testing.assert_close):
        with pytest.raises(AssertionError) as caught:
            check(a, b)
        messages.append(str(caught.value).splitlines()[3])
    assert messages[0] == messages[1]
    assert not events


def test_many_comparisons_earn_the_kernel(cold):
    values = np.ones(2**18, np.float32)
    for _ in range(9 * patience.CALLS):
        lt.assert_close(values, values)
    assert "_summarise" in {name for name, _ in events}


@pytest.mark.parametrize(
    ("mode", "dtype", "sparse"),
    [("sum", torch.float32, True), ("mean", torch.float32, False), ("max", torch.float32, False),
     ("mean", torch.bfloat16, True)],
)  # fmt: skip
def test_first_steps_have_the_bits_of_later_ones(cold, mode, dtype, sparse):
    torch.manual_seed(0)
    start, upstream = torch.randn(50, 16, dtype=dtype), torch.randn(3, 16, dtype=dtype)
    ids, offsets = torch.randint(50, (700,), dtype=torch.int32), torch.tensor([0, 3, 3]).int()
    bag, results = nn.EmbeddingBag(50, 16, mode=mode, sparse=sparse, padding_idx=7, dtype=dtype), []
    for _ in range(patience.CALLS + 2):
        bag.weight.data.copy_(start)
        bag.weight.grad = None
        pooled = bag(ids, offsets)
        pooled.backward(upstream)
        optim.SGD(bag.parameters(), lr=0.5).step()
        results.append((pooled.grad_fn.name(), pooled, bag.weight.detach().clone()))
    assert results[0][0] != results[-1][0]  # a plan has taken over
    assert all(map(torch.equal, results[0][1:], results[-1][1:]))


@pytest.mark.parametrize("mode", ["sum", "sqrt_n"])
def test_the_general_reduction_serves_any_width_and_strides(cold, mode):
    rng, reduce = np.random.default_rng(0), getattr(lt, f"sparse_segment_{mode}")
    for width, step in itertools.product([2, 3, 40, 200], [1, -2]):
        table = rng.standard_normal((9, 2 * width), np.float32)[:, ::step][:, :width]
        rows, ids = rng.integers(9, size=12), rng.integers(4, size=12)
        expected = np.zeros((5, width))
        np.add.at(expected, ids, table[rows])
        if mode == "sqrt_n":
            expected /= np.sqrt(np.bincount(ids, minlength=5).clip(1))[:, None]
        np.testing.assert_allclose(reduce(table, rows, ids, 5), expected, atol=1e-5)
    assert events["_reduce", "compiled"] + events["_reduce", "loaded"] <= 1
    with pytest.raises(IndexError, match="9"):
        reduce(table, rows + 9 - rows.max(), ids, 5)
