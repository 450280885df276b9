import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from leantensor import masked
from leantensor.kernels.cpu.base.launch import events
from tests.support import MIB, scrambled, traced_peak

SIZES = st.lists(st.sampled_from([0, 1, 2, 3, 3, 16, 17, 35]), max_size=3)


def by_slice(x, mask, axes, function, keep_shape=False):
    """`function` of each slice's kept values, as a plain float64 loop."""
    x, mask = x.astype(np.float64), np.broadcast_to(mask != 0, x.shape)
    kept_shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    out = np.zeros(x.shape if keep_shape else kept_shape)
    for index in np.ndindex(*kept_shape):
        region = (*(slice(None) if axis in axes else i for axis, i in enumerate(index)), ...)
        if (values := x[region][mask[region]]).size:
            out[region][mask[region] if keep_shape else ...] = function(values)
    return out


def softmax(values):
    return np.exp(values - values.max()) / np.exp(values - values.max()).sum()


def padded_with_nan(rng, shape, dtype=np.float64):
    mask = np.asarray(rng.random([n if rng.random() < 0.6 else 1 for n in shape]) < 0.6)
    x = np.where(mask, rng.standard_normal(shape) * 3, rng.choice([np.nan, np.inf], shape))
    return x.astype(dtype), mask


@given(SIZES, st.integers(0, 2**32))
def test_every_operation_over_any_axes_and_strides(shape, seed):
    rng = np.random.default_rng(seed)
    x, mask = padded_with_nan(rng, shape)
    axes = tuple(axis for axis in range(len(shape)) if rng.random() < 0.5)
    arguments = (scrambled(x, rng), scrambled(mask, rng))
    for name in ("sum", "mean", "max", "min"):
        got = getattr(masked, name)(*arguments, axes, keepdims=True)
        lt.assert_close(got, by_slice(x, mask, axes, getattr(np, name)))
    variance = by_slice(x, mask, axes, np.var).squeeze(axes)
    lt.assert_close(np.asarray(masked.moments(*arguments, axes)[1]), variance)
    lt.assert_close(
        masked.softmax(*arguments, axes), by_slice(x, mask, axes, softmax, True), rtol=1e-14, atol=0
    )
    lt.assert_close(masked.apply(*arguments, -1.5), np.where(mask, x, -1.5), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((300_001,), (0,)),
        ((70, 4099), (0,)),
        ((70, 4099), (1,)),
        ((3, 140_001), (0,)),
        ((100_003, 3), (0,)),
        ((100_003, 3), (1,)),
        ((40, 50, 130), (0, 2)),
        ((40, 50, 130), (1,)),
    ],
)
def test_large_arrays_give_the_same_bits_on_any_number_of_threads(threads, shape, axes):
    x, mask = padded_with_nan(np.random.default_rng(len(axes)), shape)
    results = []
    for count in (1, 3):
        threads(count)
        events.clear()
        results.append(masked.sum(x, mask, axes))
        assert count > 1 or not (events["_sweep", "pool"] or events["_sweep", "openmp"])
    assert np.array_equal(*results)
    lt.assert_close(results[0], np.where(mask, x, 0).sum(axes))
    assert np.array_equal(masked.apply(x, mask), np.where(mask, x, 0))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_narrow_types_accumulate_widely(dtype):
    x, mask = np.ones(100_000, dtype), np.float32([0.25, 0] * 50_000)
    assert masked.sum(x, mask) == dtype(50_000)
    assert masked.mean(x, mask).dtype == dtype
    x = np.linspace(-90, 9, 1000).astype(dtype)
    expected = by_slice(x, mask[:1000], (0,), softmax, True).astype(dtype)
    lt.assert_close(
        masked.softmax(x, mask[:1000]),
        expected,
        rtol=40 * float(ml_dtypes.finfo(dtype).eps),
        atol=1e-36,
    )


def test_moments_when_the_mean_dwarfs_the_spread():
    x = 1e12 + np.tile([0.0, 1.0, 2.0, 9.0], 1000)
    assert masked.moments(x, x < 1e12 + 9) == (1e12 + 1, pytest.approx(2 / 3, rel=1e-14))
    assert masked.moments(x[:3], [1, 0, 0], correction=1) == (1e12, 0)


def test_a_kept_nan_or_inf_counts():
    x = np.array([[1, np.nan, 2], [-np.inf, -np.inf, 5]])
    mask = np.array([[1, 1, 0]])
    np.testing.assert_array_equal(masked.max(x, mask, 1), [np.nan, -np.inf])
    assert masked.softmax(x[1], [1, 0, 1]).tolist() == [0, 0, 1]


def test_apply_in_place_and_on_integers():
    x = np.array([2**62 + 1, 5, 7])
    assert masked.apply(x, [1, 0, 1], -(2**62) - 1, out=x) is x
    assert x.tolist() == [2**62 + 1, -(2**62) - 1, 7]


def test_running_statistics_wait_for_data():
    x, mean, variance = np.float64([[1, 2, 3], [3, 9, np.nan]]), np.zeros(3), np.ones(3)
    out = masked.batch_norm(
        x, [[1, 1, 0], [1, 0, 0]], mean, variance, axis=1, training=True, momentum=0.5, eps=1e-30
    )
    assert out.tolist() == [[-1, 0, 0], [1, 0, 0]]
    assert (mean.tolist(), variance.tolist()) == ([1, 1, 0], [1.5, 1, 1])


@given(st.integers(0, 2**32), st.sampled_from([0, 1, 9, 300]), st.booleans())
def test_confusion_counts_against_the_definition(seed, count, weighted):
    rng = np.random.default_rng(seed)
    pool = [*np.round(rng.standard_normal(40) ** 5, 2), np.inf, -np.inf, 1e300 * (seed % 2)]
    thresholds, scores = rng.choice(pool, count), rng.choice([*pool, np.nan], (9, 31))
    truth, mask = rng.random((9, 31)) < 0.5, rng.random((9, 1)) < 0.7
    weights = np.where(mask, rng.random((9, 31)), np.nan) if weighted else None
    got = masked.confusion_counts(
        scrambled(truth, rng), scrambled(scores, rng), thresholds, weights, mask
    )
    above, share = (
        scores > thresholds[:, None, None],
        np.where(mask, 1 if weights is None else weights, 0),
    )
    cases = (above & truth, above & ~truth, ~above & ~truth, ~above & truth)
    lt.assert_close(got, [(case * share).sum((1, 2)) for case in cases])


def test_a_python_threshold_ties_with_a_float32_prediction():
    assert masked.confusion_counts([1], np.float32([0.3]), 0.3) == (0, 0, 0, 1)


def test_no_temporary_the_size_of_the_input():
    x, mask = np.ones((2, 2**22), np.float32), np.ones((2, 2**22), bool)
    assert traced_peak(lambda: masked.moments(x, mask, 0)) < x.nbytes + 4 * MIB
    assert traced_peak(lambda: masked.confusion_counts(mask, x, np.linspace(0, 1, 200))) < MIB


ONES = np.ones((2, 3, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: masked.sum(ONES, np.ones((2, 3))), ValueError, r"mask\[\.\.\., None\]"),
        (lambda: masked.sum(ONES, np.ones((2, 2, 1))), ValueError, r"\(2, 2, 1\) and the data"),
        (lambda: masked.sum(ONES, None, 3), ValueError, r"axis is 3.*\[-3, 3\)"),
        (lambda: masked.sum(ONES, None, (0, -3)), ValueError, "distinct"),
        (lambda: masked.softmax([1], [1]), TypeError, "x has dtype int64"),
        (lambda: masked.apply([1], [1], 0.5), ValueError, "fill is 0.5"),
        (lambda: masked.apply(np.float16([1]), [1], -1e9), ValueError, "float16 cannot hold"),
        (lambda: masked.apply(ONES, None, out=ONES[::-1]), ValueError, "out overlaps x"),
        (lambda: masked.reduce_loss(ONES, reduction="avg"), ValueError, "reduction is 'avg'"),
        (
            lambda: masked.batch_norm(ONES, None, [0.0] * 3, None, axis=1, training=True),
            TypeError,
            "in place",
        ),
        (
            lambda: masked.batch_norm(ONES, None, None, None, axis=1, training=False),
            ValueError,
            "is None",
        ),
        (
            lambda: masked.batch_norm(ONES, None, None, None, [1.0], axis=1, training=True),
            ValueError,
            r"\(3,\)",
        ),
        (lambda: masked.confusion_counts([1], [0.5], [0, np.nan]), ValueError, r"thresholds\[1\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
