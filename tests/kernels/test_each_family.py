"""One kernel of each family, on two threads, held to NumPy. Other processors run this too."""

import numpy as np
import pytest

import leantensor as lt
from leantensor.kernels.cpu.base.launch import events

RNG = np.random.default_rng(0)
TABLE = RNG.standard_normal((5000, 64), np.float32)


@pytest.fixture(autouse=True)
def on_two_threads(threads):
    threads(2)
    events.clear()
    yield
    assert {way for _, way in events} & {"pool", "openmp"}


def test_bags():
    ids = RNG.integers(len(TABLE), size=(700, 9))
    np.testing.assert_allclose(lt.embedding_bag(ids, TABLE), TABLE[ids].mean(1), atol=1e-6)


def test_a_masked_mean():
    mask = TABLE > -1
    expected = np.mean(TABLE, 1, np.float64, where=mask)
    np.testing.assert_allclose(lt.masked.mean(TABLE, mask, axis=1), expected, atol=1e-6)


def test_a_step_of_adam():
    table = TABLE.copy()
    lt.optim.Adam([table], lr=0.5).step([TABLE])
    np.testing.assert_allclose(table, TABLE - 0.5 * TABLE / (abs(TABLE) + 1e-8), atol=1e-5)


def test_a_comparison_in_half_precision():
    half = TABLE.astype(np.float16)
    gaps = abs(half.astype(np.float64) - TABLE)
    found = lt.compare(half, TABLE, rtol=0, atol=5e-4)
    assert (found.mismatched, found.max_abs_diff) == ((gaps > 5e-4).sum(), gaps.max())
