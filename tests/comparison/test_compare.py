import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from tests.support import MIB, scrambled, traced_peak

PAIRS = [
    ("float32", "float32"),
    ("float64", "float64"),
    ("float16", "float16"),
    ("bfloat16", "float32"),
    ("float8_e4m3fn", "float8_e4m3fn"),
    (">f4", "float64"),
    ("int64", "int64"),
    ("uint64", "int64"),
    ("int32", "int32"),
    ("bool", "uint8"),
    ("longdouble", "float64"),
]


def exact(value):
    if isinstance(value, np.integer | np.bool_):
        return Fraction(int(value))
    return Fraction(float(value)) if math.isfinite(value) else float(value)


def rounded(value):
    try:
        return float(value)
    except OverflowError:
        return math.inf


def awkward_pair(rng, shape, first, second):
    """Random bit patterns, which reach every extreme, with many pairs equal or nearly so."""
    stored = "float64" if first == "longdouble" else first
    a, b = (
        np.frombuffer(rng.bytes(math.prod(shape) * np.dtype(d).itemsize), d).reshape(shape)
        for d in (stored, second)
    )
    with np.errstate(all="ignore"):
        a = np.where(rng.random(shape) < 0.5, rng.integers(0, 4, shape).astype(stored), a)
        a = (a.view(np.uint8) > 1) if first == "bool" else a.astype(first)
        near = a.astype(second)
        bits = near.view(f"u{near.itemsize}") ^ rng.integers(0, 3, shape).astype(np.uint8)
        b = np.where(rng.random(shape) < rng.choice([0.5, 1]), bits.view(second), b)
    return np.asarray(a, first), np.asarray(b, second)


@pytest.mark.parametrize(("first", "second"), PAIRS)
@given(
    seed=st.integers(0, 2**32),
    shape=st.lists(st.sampled_from([1, 2, 3, 8, 9, 17]), min_size=1, max_size=2),
    rtol=st.sampled_from([0, 2**-30, 2**-7, 0.5, 1.75]),
    atol=st.sampled_from([0, 1, 2**-20]),
    equal_nan=st.booleans(),
    symmetric=st.booleans(),
)
def test_against_rational_arithmetic(first, second, seed, shape, rtol, atol, equal_nan, symmetric):
    rng = np.random.default_rng(seed)
    a, b = awkward_pair(rng, shape, first, second)
    options = {"rtol": rtol, "atol": atol, "equal_nan": equal_nan, "symmetric": symmetric}
    got = lt.compare(scrambled(a, rng), scrambled(b, rng), **options)

    gaps, relatives, far, borderline, nans, infs, squares = {}, {}, 0, 0, 0, 0, 0
    for index in np.ndindex(*shape):
        x, y = exact(a[index]), exact(b[index])
        if x != x or y != y:
            nans += not (equal_nan and x != x and y != y)
        elif isinstance(x, float) or isinstance(y, float):
            infs += x != y
        else:
            gap, size = abs(x - y), max(abs(x), abs(y)) if symmetric else abs(y)
            parts = (size * Fraction(rtol), Fraction(atol))
            limit = max(parts) if symmetric else sum(parts)
            # The bound is a float64, so a pair within its last digit may go either way.
            unsure = gap != limit and abs(gap - limit) <= limit / 2**51 + Fraction(5e-324) * rtol
            borderline += unsure
            far += gap > limit and not unsure
            gaps[index] = gap
            relatives[index] = rounded(gap / size) if size else math.inf if gap else 0
            squares += y * y
    assert (got.nan_mismatched, got.inf_mismatched) == (nans, infs)
    assert far <= got.mismatched - nans - infs <= far + borderline
    assert got.close == (got.mismatched == 0) == bool(got)
    if not gaps:
        assert got.max_abs_index is None
        return
    worst = max(gaps.values())
    if a.dtype.kind in "biu":
        assert got.max_abs_diff == worst
        assert got.max_abs_index == next(index for index in gaps if gaps[index] == worst)
    assert rounded(worst) == pytest.approx(rounded(gaps[got.max_abs_index]), rel=1e-15, abs=0)
    assert got.max_abs_diff == pytest.approx(rounded(worst), rel=1e-15, abs=0)
    assert got.max_rel_diff == pytest.approx(max(relatives.values()), rel=1e-15, abs=0)
    assert got.max_rel_diff == pytest.approx(relatives[got.max_rel_index], rel=1e-15, abs=0)
    if squares and 1e-300 < (ratio := sum(gap * gap for gap in gaps.values()) / squares) < 1e300:
        assert got.relative_l2 == pytest.approx(math.sqrt(ratio), rel=1e-12)


@pytest.mark.parametrize("position", [0, 7, 8, 16383, 16384, 32767, 32768, 99_999, 100_002])
@pytest.mark.parametrize("value", [5.0, np.nan, np.inf])
def test_one_mismatch_at_each_boundary(position, value):
    expected = np.linspace(1, 2, 100_003, dtype=np.float32)
    actual = expected.copy()
    actual[position] = value
    got = lt.compare(actual, expected)
    assert got.mismatched == 1
    assert (got.actual_nan, got.actual_inf) == (value != value, value == np.inf)
    assert got.max_abs_index == (position,) if value == 5 else got.max_abs_diff == 0


@pytest.mark.parametrize("seed", range(12))
def test_large_layouts_match_numpy_and_ties_go_to_the_first(seed):
    rng = np.random.default_rng(seed)
    shape = [(700, 650), (40_000, 3), (5, 130, 9, 33)][seed % 3]
    b = rng.integers(1, 50, shape).astype(np.float32)
    a = b + rng.integers(-3, 4, shape) * (rng.random(shape) < 0.01).astype(np.float32)
    a = a.astype(np.float32)
    got = lt.compare(scrambled(a, rng), scrambled(b, rng), rtol=0.125, atol=1)
    x, y = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
    gap = abs(x - y)
    assert got.mismatched == (gap > 1 + y / 8).sum()
    assert got.max_abs_index == np.unravel_index(gap.argmax(), shape)
    assert got.max_rel_index == np.unravel_index((gap / y).argmax(), shape)
    assert got.cosine == pytest.approx(x @ y / math.sqrt((x @ x) * (y @ y)), rel=1e-13)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_ulps_count_representable_values_across_zero(dtype):
    info = ml_dtypes.finfo(dtype)
    one, tiny = np.ones(20, dtype), np.full(20, info.smallest_subnormal, dtype)
    assert lt.compare(one + dtype(3) * info.eps, one).max_ulp == 3
    assert lt.compare(tiny, -tiny).max_ulp == 2
    assert lt.compare(tiny * dtype(0), -tiny * dtype(0)).max_ulp == 0
    assert lt.compare(one + dtype(3) * info.eps, one.astype(np.float64)).max_ulp == 3


@pytest.mark.parametrize("scale", [1.0, 2.0**1000, 2.0**-1000])
def test_complex_differences_are_moduli(scale):
    expected = np.full(19, 6 + 8j) * scale
    actual = expected.copy()
    actual[11] += (3 - 4j) * scale
    got = lt.compare(actual, expected, rtol=0.49, atol=0)
    assert (got.mismatched, got.max_abs_index) == (1, (11,))
    assert (got.max_abs_diff, got.max_rel_diff) == (5 * scale, 0.5)
    assert lt.compare(actual, expected, rtol=0.5, atol=0)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_half_precision_complex():
    a, b = (torch.tensor([[1, z]]).to(torch.complex32).T for z in (4 + 5j, 1 + 1j))
    got = lt.compare(a, b)
    assert (got.mismatched, got.max_abs_diff, got.max_abs_index) == (1, 5, (1, 0))


def test_integer_tolerances_past_float64_are_exact():
    a, b = np.array([2**60 + 1]), np.array([0])
    assert lt.compare(a, b, rtol=0, atol=2**60 + 1).close
    assert not lt.compare(a, b, rtol=0, atol=2**60).close


def test_same_bits_on_any_number_of_threads(threads):
    a, b = np.random.default_rng(0).standard_normal((2, 10**6), np.float32)
    results = set()
    for count in (1, 2, 5):
        threads(count)
        results.add(lt.compare(a, b))
    assert len(results) == 1


def test_extra_memory_is_constant():
    a = np.ones((3000, 3000), np.float32)
    row = np.broadcast_to(np.ones(3000, ml_dtypes.bfloat16), a.shape)
    assert traced_peak(lambda: lt.compare(row, a.T)) < MIB


def test_tensors_scalars_and_empty_arrays():
    tensor = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, requires_grad=True)
    assert lt.compare(tensor, np.float32([1, 2.5])).max_abs_diff == 0.5
    assert lt.compare(1.0, 2.0).max_abs_index == ()
    empty = lt.compare(np.ones((0, 3)), np.ones((0, 3)))
    assert (empty.close, empty.size, empty.max_abs_index) == (True, 0, None)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([1, 2], [1]), {}, ValueError, r"shape \(2,\) and expected \(1,\)"),
        ((["a"], [1]), {}, TypeError, "actual has dtype <U1"),
        (([1], [1]), {"rtol": 1}, ValueError, "no atol"),
        (([1], [1]), {"rtol": -1, "atol": 0}, ValueError, "rtol must be 0 or more, got -1"),
        (([1], [1]), {"rtol": 0, "atol": np.nan}, ValueError, "atol must be 0 or more, got nan"),
        ((np.ma.array([1]), [1]), {}, TypeError, "masked array"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        lt.compare(*arguments, **options)
