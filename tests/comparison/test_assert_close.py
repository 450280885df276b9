import collections
import dataclasses
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from tests.support import MIB, traced_peak

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
T = torch.tensor
NAN, INF = float("nan"), float("inf")
EYE, FLIP = torch.eye(4), torch.eye(4).flip(0)
LAYOUTS = {
    "coo": lambda x: x.to_sparse(),
    "hybrid": lambda x: x.to_sparse(1),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "bsc": lambda x: x.to_sparse_bsc((2, 2)),
}


def outcome(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except (AssertionError, TypeError, ValueError) as error:
        return type(error), str(error)
    return None, ""


def message(*arguments, **options):
    kind, text = outcome(lt.assert_close, *arguments, **options)
    assert kind is AssertionError, text
    return text


def per_tensor(x):
    return torch.quantize_per_tensor(x, 0.5, 1, torch.qint8)


def per_channel(x):
    return torch.quantize_per_channel(x, T([0.5, 0.25, 1, 0.5]), T([0, 1, 2, 3]), 1, torch.quint8)


AS_TORCH = [
    (None, None, {}),
    (0, None, {}),
    (3, 5, {}),
    (2.0, 4.0, {"rtol": 0.25, "atol": 1}),
    (1, 1.0, {}),
    (1, 1 + 0j, {"check_dtype": False}),
    (13, 10, {"rtol": 0.3, "atol": 0}),
    (NAN, NAN, {}),
    (complex(NAN, 0), complex(0, NAN), {"equal_nan": True}),
    (np.float32(1), np.float32(1.5), {}),
    ("a", "a", {}),
    (T(1.0), T(3.0), {}),
    (T(1.0), torch.nn.Parameter(T(1.0)), {}),
    (T([[1, 2], [3, 4]]), T([[1, 4], [8, 4]]), {}),
    (T([1.0, 0.0]), T([2.0, 0.0]), {"rtol": 0, "atol": 0}),
    (T([1 + 1j]).conj(), T([1 - 1j]), {}),
    (T([3 + 4j]), T([6 + 8j]), {}),
    (T([INF, -INF]), T([INF, -INF]), {}),
    (T(0.99).bfloat16(), T(1.0).double(), {"check_dtype": False}),
    (T([1]), T([[1]]), {}),
    (T([1]), T([1.0]), {}),
    (EYE, EYE.T, {"check_stride": True}),
    (EYE, EYE.to("meta"), {}),
    (EYE.to("meta"), EYE.to("meta"), {}),
    (EYE, EYE.to_mkldnn(), {}),
    (EYE, EYE.to_sparse(), {}),
    (EYE.to_sparse_csr(), EYE.to_sparse(), {"check_layout": False}),
    (EYE.to_sparse(), EYE.to_sparse(1), {}),
    (EYE, per_tensor(EYE), {}),
    (per_tensor(EYE), per_channel(EYE), {}),
    (np.float32([1, 2]), np.float32([1, 4]), {}),
    ([1], [1, 2], {}),
    ({"a": 1, "b": 2}, {"b": 2, "c": 1}, {}),
    (1, 2, {"msg": lambda text: f"before\n{text}"}),
    *(
        (convert(EYE), convert(other), {})
        for convert in (*LAYOUTS.values(), per_tensor, per_channel)
        for other in (EYE, EYE * 2)
    ),
    *(
        (convert(EYE), convert(torch.ones(4, 4)), {})
        for convert in (LAYOUTS["coo"], LAYOUTS["csr"])
    ),
]


@pytest.mark.parametrize(("actual", "expected", "options"), AS_TORCH)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [collections.OrderedDict(t=(x,))]])
def test_same_outcome_and_message_as_torch(actual, expected, options, wrap):
    pair = (wrap(actual), wrap(expected))
    theirs = outcome(torch.testing.assert_close, *pair, **options)
    assert outcome(lt.assert_close, *pair, **options) == theirs


@pytest.mark.parametrize(
    ("actual", "expected", "options"),
    [
        (EYE, EYE.numpy(), {}),
        (EYE, torch.nn.Parameter(EYE), {"allow_subclasses": False}),
        (1, 1, {"rtol": 0}),
        (True, False, {}),
        *((convert(EYE), convert(FLIP), {}) for name, convert in LAYOUTS.items()),
    ],
)
def test_same_error_and_first_line_as_torch(actual, expected, options):
    kind, text = outcome(lt.assert_close, actual, expected, **options)
    their_kind, their_text = outcome(torch.testing.assert_close, actual, expected, **options)
    assert kind is their_kind is not None
    assert text.startswith(their_text.splitlines()[0])


@given(
    st.lists(st.tuples(st.floats(width=32), st.sampled_from([0, 1e-7, 1e-5, 1])), max_size=40),
    st.booleans(),
)
def test_agrees_with_torch_in_float64(pairs, equal_nan):
    expected = T([x for x, _ in pairs])
    actual = expected * (1 + T([shift for _, shift in pairs]))
    options = {"rtol": 1.3e-6, "atol": 1e-5, "equal_nan": equal_nan}
    wrong = int((~torch.isclose(actual.double(), expected.double(), **options)).sum())
    kind, text = outcome(lt.assert_close, actual, expected, equal_nan=equal_nan)
    assert f"Mismatched elements: {wrong} /" in text if wrong else kind is None


@pytest.mark.parametrize("position", [0, 7, 8, 16_383, 16_384, 65_535, 65_536, 299_999, 300_002])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64])
def test_one_mismatch_at_each_boundary(position, dtype):
    expected = np.ones(300_003, dtype)
    actual = expected.copy()
    actual[position] = 3
    text = message(actual, expected)
    assert "1 / 300003 (0.0003%)" in text
    assert re.search(rf"absolute difference: 2(\.0)? at index \({position},\)", text)


def test_integers_are_exact():
    def int32(x):
        return T([x], dtype=torch.int32)

    assert "difference: 60 at" in message(int32(2**30 + 60), int32(2**30), rtol=0, atol=1)
    lt.assert_close(int32(2**24 + 3), int32(2**24 + 2), rtol=0, atol=1)
    assert f"difference: {2**64 - 1} at" in message(T([2**63 - 1]), T([-(2**63)]))
    assert f"difference: {2**64} at" in message(
        T([2**64 - 1], dtype=torch.uint64), T([-1]), check_dtype=False
    )
    assert "Absolute difference: 2 " in message(10**400 + 2, 10**400, rtol=0, atol=1)
    assert "difference: 1.0" in message(2**53 + 1, 2.0**53, rtol=0, atol=0, check_dtype=False)


def test_half_precision_neither_overflows_nor_underflows():
    big, tiny = T([60000.0]).half(), T([6e-8]).half()
    assert "difference: 120000.0 at" in message(big, -big)
    lt.assert_close(big, -big, rtol=2, atol=0)
    assert "Mismatched" in message(tiny * 2, tiny, rtol=0.6, atol=0)


def test_nan_and_inf_do_not_hide_the_worst_finite_error():
    text = message(T([1, NAN, INF, 7]), T([1.0, 1, 1, 2]))
    for line in (
        "3 / 4",
        "NaN mismatches: 1",
        "Inf mismatches: 1",
        "5.0 at index (3,)",
        "index (1,).",
    ):
        assert line in text


def test_float8_takes_tolerances_and_names_the_first_mismatch():
    a, b = (T(x).to(torch.float8_e4m3fn) for x in ([[1, 1.125, 8]], [[1.0, 1, 7]]))
    assert "The first mismatched element is at index (0, 1)" in message(a, b)
    lt.assert_close(a, b, rtol=0.15, atol=0)


def test_every_failing_leaf_is_listed_worst_first_up_to_a_cap():
    actual = {f"k{i}": T([float(i)]) for i in range(30)} | {"nan": T([NAN]), "extra": 1}
    text = message(actual, {key: T([0.0]) for key in actual if key != "extra"})
    assert re.findall(r"item \['(\w+)'\]", text) == ["nan", *(f"k{i}" for i in range(29, 21, -1))]
    assert text.startswith("31 items")
    assert "Additional keys in the actual mapping: ['extra']" in text
    assert text.endswith("and 21 more.")


def test_dataclasses():
    @dataclasses.dataclass
    class Output:
        values: torch.Tensor
        label: str = "a"
        note: int = dataclasses.field(default=0, compare=False)

    lt.assert_close(Output(EYE, note=1), Output(EYE + 1e-7))
    assert "item ['values']" in message(Output(EYE), Output(FLIP))
    assert "'a' != 'b'" in message(Output(EYE), Output(EYE, "b"))


def test_symmetric():
    lt.assert_close(T([10.0]), T([9.0]), rtol=0.1, atol=0, symmetric=True)
    lt.assert_close(10.0, 9.0, rtol=0.1, atol=0, symmetric=True)
    assert "relative difference: 1.0 at" in message(T([1.0]), T([0.0]), symmetric=True)
    assert "Mismatched" in message(T([10.0]), T([8.5]), rtol=0.1, atol=1, symmetric=True)


def test_outliers():
    actual, expected = torch.zeros(100), torch.zeros(100)
    actual[:29] = 1
    lt.assert_close(actual, expected, max_mismatched=29, max_mismatched_fraction=0.29)
    assert "max_mismatched=28" in message(
        actual, expected, max_mismatched=28, max_mismatched_fraction=1
    )
    assert "29 / 100" in message(actual, expected, max_mismatched_fraction=0.28)
    assert "NaN" in message(T([NAN]), T([0.0]), max_mismatched=5)
    with pytest.raises(ValueError, match="between 0 and 1, got 5"):
        lt.assert_close(1, 1, max_mismatched_fraction=5)


EVERY_FORM = {
    **LAYOUTS,
    "dense": lambda x: x,
    "duplicates": lambda x: (x - 1).to_sparse() + torch.ones_like(x).to_sparse(),
    **{
        f"scipy {x}": lambda t, x=x: scipy.sparse.coo_array(t.numpy()).asformat(x)
        for x in ("csr", "dok")
    },
}


@given(st.sampled_from(list(EVERY_FORM)), st.sampled_from(list(EVERY_FORM)), st.integers(0, 99))
def test_sparse_by_value_equals_the_dense_comparison(first, second, seed):
    rng = np.random.default_rng(seed)
    a, b = (T(rng.integers(-3, 4, (4, 6)) * (rng.random((4, 6)) < 0.3)).float() for _ in "ab")
    options = {"sparse_by_value": True, "check_type": False}
    lt.assert_close(EVERY_FORM[first](a), EVERY_FORM[second](a), **options)
    sparse = (EVERY_FORM[first](a), EVERY_FORM[second](b))
    assert message(*sparse, **options) == message(a, b)
    assert lt.compare(*sparse) == lt.compare(a, b)


def test_sparse_by_value_never_densifies():
    a, b = (torch.sparse_coo_tensor([[5, row], [7, 1]], [1.0, 2], (10**9,) * 2) for row in (3, 4))
    assert "2.0 at index (3, 1)" in message(a, b, sparse_by_value=True)
    sparse = scipy.sparse.eye_array(3000, format="csr")
    dense = np.eye(3000)
    assert traced_peak(lambda: lt.assert_close(sparse, dense, sparse_by_value=True)) < 4 * MIB
    dense[2999, 5] = 1
    assert "at index (2999, 5)" in message(sparse, dense, sparse_by_value=True)


def test_scipy_storage_is_compared_by_default():
    csr = scipy.sparse.csr_array(EYE.numpy())
    lt.assert_close(csr, csr.copy())
    assert "Sparse CSR col_indices" in message(csr, scipy.sparse.csr_array(FLIP.numpy()))
    assert "'layout'" in message(csr, csr.tocoo())


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    def nested(*rows):
        return torch.nested.nested_tensor([T(row) for row in rows], layout=layout)

    lt.assert_close(nested([1.0], [2.0, 3]), nested([1.0], [2.0, 3]))
    assert "at index (1, 1)" in message(nested([1.0], [2.0, 3]), nested([1.0], [2.0, 4]))
    assert "shape" in message(nested([1.0], [2.0, 3]), nested([1.0, 2], [3.0]))


def test_other_libraries_and_storage(tmp_path):
    import jax.numpy as jnp

    values = np.float32([[1, 2], [3, 4]])
    np.save(tmp_path / "x.npy", values.astype(">f4"))
    lt.assert_close(np.load(tmp_path / "x.npy", mmap_mode="r"), values)
    lt.assert_close(jnp.array(values, jnp.bfloat16), T(values).bfloat16(), check_type=False)
    lt.assert_close(T(values), values, check_type=False, check_stride=True)
    assert "at index (1, 1)" in message(jnp.array(values), jnp.array(values).at[1, 1].set(9))
    assert "'dtype'" in message(T(values), values.astype(np.float64), check_type=False)


def test_needs_no_torch_and_pytest_shows_the_users_line(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import sys; sys.modules['torch'] = None\n"
        "import numpy, leantensor\n"
        "def test_values(): leantensor.assert_close(numpy.ones(2), numpy.zeros(2))\n"
        "def test_types(): leantensor.assert_close(numpy.ones(2), 'text')\n"
    )
    command = [sys.executable, "-m", "pytest", "--tb=short", "-p", "no:cacheprovider"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert re.findall(r"^(\S+):\d+: in", out, re.MULTILINE) == ["test_user.py"] * 2
    assert "Mismatched elements: 2 / 2" in out
