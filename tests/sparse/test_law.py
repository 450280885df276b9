"""`op(x, y).to_dense()` equals NumPy's result on the dense operands, for every row of the table."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import leantensor as lt
import leantensor.ops
from leantensor.sparse.table import TABLE

SPARSE = ("tensor", "slices")
DTYPES = st.sampled_from(["float32", "float64", "float16", "int8", "int64", "bool", "complex128"])
SEEDS = st.integers(0, 2**32)
OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "mod": operator.mod,
    "negative": operator.neg,
    "abs": abs,
    "round": round,
    "matmul": operator.matmul,
}


def rows_of(*families):
    return [pytest.param(row, id=row.name) for row in TABLE if row.family.name in families]


@pytest.fixture(autouse=True, scope="module")
def quiet():
    with np.errstate(all="ignore"):
        yield


def numbers(rng, shape, dtype, special=True):
    pool = [0, 0, 1, 2, -3, 100]
    if np.dtype(dtype).kind in "fc":
        pool += [0.5, -0.25] + [np.inf, -np.inf, np.nan] * special
    values = rng.choice(pool, shape)
    return np.asarray(
        values + 1j * rng.integers(0, 2, shape) if dtype == "complex128" else values
    ).astype(dtype)


def make(kind, rng, shape, dtype, special=True):
    """An operand with unsorted and repeated indices, its dense form, and where it stores."""
    if kind == "scalar":
        value = numbers(rng, (), dtype).item()
        return value, value, True
    if kind == "dense":
        dense = numbers(rng, shape, dtype, special)
        return dense, dense, True
    rank = 1 if kind == "slices" else len(shape)
    count = rng.integers(0, 7) if all(shape[:rank]) else 0
    places = rng.integers(0, np.maximum(shape[:rank], 1), (count, rank))
    values = numbers(rng, (count, *shape[rank:]), dtype, special)
    dense, stored = np.zeros(shape, dtype), np.zeros(shape, bool)
    for place, value in zip(map(tuple, places), values, strict=True):
        dense[place] += value
        stored[place] = True
    if kind == "slices":
        return lt.IndexedSlices(values, places[:, 0], shape), dense, stored
    return lt.SparseTensor(places, values, shape), dense, stored


def check(row, operands, expect, kind, **options):
    ways = [
        row.function,
        row.numpy_function,
        *([OPERATORS[row.name]] if row.name in OPERATORS and not options else []),
    ]
    try:
        expected = np.asarray(expect())
    except (TypeError, OverflowError) as error:
        with pytest.raises(type(error)):
            row.function(*operands, **options)
        return
    for way in ways:
        result = way(*operands, **options)
        assert isinstance(
            result,
            {
                "tensor": lt.SparseTensor,
                "slices": lt.IndexedSlices,
                "dense": np.ndarray | np.generic,
            }[kind],
        )
        if kind != "dense":  # the constructor checks that indices, values and shape agree
            parts = (result.values, result.indices)
            result = type(result)(*parts[:: 1 if kind == "slices" else -1], result.shape).to_dense()
        tolerance = 4 * np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
        np.testing.assert_allclose(np.asarray(result), expected, rtol=tolerance, strict=True)


@pytest.mark.parametrize("row", rows_of("zero-preserving", "densifying"))
@settings(max_examples=25)
@given(
    st.sampled_from([*SPARSE, "dense"]),
    st.lists(st.integers(0, 3), min_size=1, max_size=3),
    DTYPES,
    SEEDS,
)
def test_unary(row, kind, shape, dtype, seed):
    x, dense, _ = make(kind, np.random.default_rng(seed), tuple(shape), dtype)
    if kind == "dense" and row.name == "round":
        return lt.assert_close(row.function(x), np.round(x), equal_nan=True)
    result_kind = "dense" if row.family.name == "densifying" else kind
    return check(row, [x], lambda: row.numpy_function(dense), result_kind)


def result_kind(family, first, second):
    sparse = [kind for kind in (first, second) if kind in SPARSE]
    if family == "division":
        return "dense" if second in SPARSE else first
    if family == "union" and len(sparse) < 2:
        return "dense"
    return "tensor" if "tensor" in sparse else "slices"


PAIRS = [x for x in itertools.product([*SPARSE, "dense", "scalar"], repeat=2) if {*x} & {*SPARSE}]


@pytest.mark.parametrize("row", rows_of("union", "intersection", "division"))
@pytest.mark.parametrize("kinds", PAIRS, ids="-".join)
@settings(max_examples=40)
@given(
    mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=3),
    st.booleans(),
    st.tuples(DTYPES, DTYPES),
    SEEDS,
)
def test_binary(row, kinds, shapes, same, dtypes, seed):
    rng = np.random.default_rng(seed)
    shapes = [(4, 3)] * 2 if same else shapes.input_shapes
    (x, a, in_a), (y, b, in_b) = (
        make(kind, rng, shape or (1,) * (kind == "slices"), dtype)
        for kind, shape, dtype in zip(kinds, shapes, dtypes, strict=True)
    )

    def expect():
        result = np.array(row.numpy_function(a, b))
        if row.name == "multiply":  # the one exception
            result[~np.broadcast_to(in_a & in_b, result.shape)] = 0
        return result

    check(row, [x, y], expect, result_kind(row.family.name, *kinds))


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("row", rows_of("reduction"))
@pytest.mark.parametrize("kind", SPARSE)
@settings(max_examples=150)
@given(
    st.lists(st.integers(0, 3), min_size=3, max_size=3),
    st.sampled_from([None, (), 0, 1, -1, (0, 2), (1, 2)]),
    st.booleans(),
    DTYPES,
    SEEDS,
)
def test_reductions(row, kind, shape, axis, keepdims, dtype, seed):
    x, dense, _ = make(kind, np.random.default_rng(seed), tuple(shape), dtype, special=False)
    expected = row.numpy_function(dense, axis=axis, keepdims=keepdims)
    stays = kind == "slices" and axis not in (None, 0, (0, 2)) and expected.ndim > 1
    check(row, [x], lambda: expected, "slices" if stays else "dense", axis=axis, keepdims=keepdims)


@given(
    st.tuples(*[st.integers(0, 4)] * 3),
    st.integers(1, 3),
    st.booleans(),
    st.tuples(DTYPES, DTYPES),
    SEEDS,
)
def test_product(sizes, rank, left, dtypes, seed):
    rng, (m, k, n) = np.random.default_rng(seed), sizes
    x, dense, _ = make("tensor", rng, (m, k) if left else (k, m), dtypes[0], special=False)
    shape = (k,) if rank == 1 else (2, *((k, n) if left else (n, k)))[-rank:]
    other = numbers(rng, shape, dtypes[1], special=False)
    order = slice(None, None, 1 if left else -1)
    check(TABLE[-1], [x, other][order], lambda: np.matmul(*[dense, other][order]), "dense")
