"""The kernels behind the audit, against plain NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from leantensor.auditor.numerics.deviation import Allowance, Deviation, measure, output_error
from leantensor.auditor.tasks import divergences, log_softmax
from leantensor.kernels.cpu.base.launch import events
from leantensor.kernels.cpu.error_function import erf
from leantensor.kernels.cpu.halves import converted
from leantensor.kernels.cpu.plain_product import plain_product
from leantensor.kernels.cpu.row_softmax import row_divergences, row_softmax
from leantensor.kernels.cpu.scores import NOISE_LANES, add_noise, score, squares


def bound(*arguments, **attributes):
    from tests.graph.operators import nodes  # it imports ONNX Runtime, which crashes under QEMU

    return nodes.bound(*arguments, **attributes)


# Across the ends of a vector, and of a task.
SIZES = st.sampled_from([1, 7, 8, 9, 63, 1000, 70_001, 200_003])
SEEDS = st.integers(0, 99)


@given(SIZES, SEEDS, st.booleans(), st.sampled_from([np.float16, np.float32, np.float64]))
def test_scores(size, seed, has_extras, dtype):
    rng = np.random.default_rng(seed)
    got, expected = rng.standard_normal((2, size)).astype(dtype)
    each, slack = rng.random((2, size)) * has_extras
    gaps, sizes = np.abs(got.astype(float) - expected), np.abs(expected.astype(float))
    scores = np.maximum(gaps - slack, 0) / (0.5 * sizes + 0.25 + each)
    found = score(got, expected, 0.5, 0.25, *((each, slack) if has_extras else (None, None)))
    wanted = (scores.max(), scores.argmax(), *(np.square(x).sum() for x in (scores, gaps, sizes)))
    assert found == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize("got", [np.nan, np.inf, -np.inf, 1.0])
@pytest.mark.parametrize("expected", [np.nan, np.inf, -np.inf, 1.0])
def test_nan_and_infinity_must_agree(got, expected):
    pair = (np.float32([2] * 9 + [x]) for x in (got, expected))
    found = score(*pair, 1, 1, None, None)
    agree = np.array_equal(got, expected, equal_nan=True)
    assert (found.worst, found.position, found.gap_squares) == (
        (0, 0, 0) if agree else (np.inf, 9, 0)
    )


@given(SIZES, SEEDS)
def test_noise_goes_round_its_table_and_spares_exact_values(size, start):
    rng = np.random.default_rng(0)
    values, noise = rng.standard_normal(size), rng.uniform(-1, 1, 101)
    values[::3] = [1, 0.5, np.inf][start % 3]
    noisy = add_noise(values, np.resize(noise, 101 + NOISE_LANES), start, 0.01, 2.0**26 + 1, 1e300)
    wanted = values * (1 + 0.01 * noise[(start + np.arange(size)) % 101])
    wanted[::3] = values[::3]
    np.testing.assert_allclose(noisy, wanted, rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shapes", [((5, 70), (70, 9)), ((2, 1, 3, 40), (4, 40, 17)), ((9,), (9,))])
def test_a_plain_product_is_the_plain_loop(dtype, shapes):
    a, b = (np.random.default_rng(0).standard_normal(x).astype(dtype) for x in shapes)
    terms = a * b if a.ndim == 1 else a[..., None, :] * b.swapaxes(-1, -2)[..., None, :, :]
    wanted = np.add.accumulate(terms, -1)[..., -1]
    np.testing.assert_array_equal(plain_product(a, b, np.dtype(dtype)), wanted, strict=True)


@pytest.mark.parametrize("width", [1, 7, 8, 9, 1500])
@pytest.mark.parametrize(("work", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-14)])
def test_row_softmax(width, work, tolerance):
    x = np.random.default_rng(0).standard_normal((60, width), np.float32) * 5 - 100
    x[0, -1], x[1, 0], x[2], x[3, 1:] = np.nan, np.inf, -np.inf, -np.inf
    with np.errstate(all="ignore"):
        terms = np.exp(x.astype(float) - x.max(1, keepdims=True))
        wanted = terms / terms.sum(1, keepdims=True)
    np.testing.assert_allclose(row_softmax(x, np.dtype(work)), wanted, rtol=tolerance)


@pytest.mark.parametrize(("rows", "axis", "launches"), [(300, -1, 1), (3, -1, 0), (300, 0, 0)])
def test_large_rows_take_the_softmax_kernel(rows, axis, launches):
    def count():
        return sum(events["_softmax", path] for path in ("serial", "pool", "openmp"))

    x, before = np.zeros((rows, 256), np.float32), count()
    (result,) = bound("Softmax", [x], axis=axis).run_exact([x])
    assert (result[0, 0], count() - before) == (np.float32(1 / x.shape[axis]), launches)


@given(SIZES, SEEDS)
def test_squares(size, seed):
    got, expected = np.random.default_rng(seed).standard_normal((2, size), np.float32)
    wanted = [np.square(x).sum() for x in (got.astype(float) - expected, expected.astype(float))]
    assert squares(got, expected) == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize("last", [1 + 2**-23, np.nan, np.inf])
def test_one_wrong_element_after_many_right_ones_is_seen(last):
    got, expected = np.ones((2, 70_001), np.float32)
    before = events["_score", "serial"] + events["_score", "pool"] + events["_score", "openmp"]
    assert measure(got, expected, Allowance()) == Deviation(size=70_001**0.5)
    assert before == sum(events["_score", way] for way in ("serial", "pool", "openmp"))
    got[-1] = last
    found = measure(got, expected, Allowance())
    assert (found.score, found.index) == (np.inf, (70_000,))
    error = 2**-23 / 70_001**0.5 if np.isfinite(last) else np.inf
    assert output_error({"y": got}, {"y": expected}) == pytest.approx(error)


@given(SIZES, SEEDS, st.sampled_from([0.5, 1.5, 8.0, 1e-300, 1e300]))
def test_erf_is_within_three_ulps(size, seed, scale):
    x = np.random.default_rng(seed).uniform(-scale, scale, size)
    np.testing.assert_array_max_ulp(erf(x), np.vectorize(math.erf)(x), 3)


def test_erf_at_its_edges():
    x = np.float32([-0.0, np.inf, -np.inf, np.nan, 1, -1, 6, np.nextafter(1, 0, dtype="f")])
    np.testing.assert_array_equal(erf(x), np.float32([math.erf(v) for v in x]), strict=True)
    assert np.signbit(erf(x)[0])


def test_a_softmax_rounded_row_by_row_has_the_same_bits():
    inputs = [np.random.default_rng(0).standard_normal((300, 1501), np.float32)]
    operator = bound("Softmax", inputs)
    (wide,), _ = operator.run_wide(inputs)
    np.testing.assert_array_equal(operator.run_exact(inputs)[0], np.float32(wide), strict=True)


@pytest.mark.parametrize("wide", map(np.dtype, [np.float32, np.float64]))
def test_halves_convert_as_in_numpy_on_and_beside_every_tie(wide):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(wide)
    ties = np.append((finite[1:] + finite[:-1]) / 2, np.array([65520, -65520, 3e38], wide))
    ends = np.array([np.inf, -np.inf, np.nan, np.finfo(wide).max, np.finfo(wide).tiny], wide)
    with np.errstate(all="ignore"):
        values = np.hstack([finite, ties, *(np.nextafter(ties, x) for x in ends[:2]), ends])
        for x, dtype in (halves, wide), (values, halves.dtype):
            for part in x, x[:7], x[-9:], x[::3], x[:60_000].reshape(3, -1).T:
                np.testing.assert_array_equal(
                    converted(part, dtype), part.astype(dtype), strict=True
                )


@pytest.mark.parametrize("width", [1, 7, 8, 9, 5001])
@pytest.mark.parametrize("noise", [1e-5, 3.0])
def test_the_kl_of_rows_is_that_of_float64(width, noise):
    rng = np.random.default_rng(width)
    right = np.float32(rng.normal(900, 5, (33, width)))
    got = np.float32(right + rng.normal(0, noise, right.shape) - 40)
    theirs = log_softmax(right)
    expected = (np.exp(theirs) * (theirs - log_softmax(got))).sum(-1)
    np.testing.assert_allclose(row_divergences(got, right), expected, 1e-9, 1e-14)
    if width > 1:  # A token that both rule out costs nothing, and one that only the copy does all.
        got[:2, 0], right[0, 0], got[2, 1] = -np.inf, -np.inf, np.nan
        assert np.isinf(divergences(got, right)[:4]).tolist() == [False, True, True, False]
