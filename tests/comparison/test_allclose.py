import inspect
import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from tests.support import MIB, traced_peak

nan, inf = np.nan, np.inf


def passes(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except AssertionError:
        return False
    return True


def test_the_signature_is_numpys():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(f).parameters.values()]
        for f in (lt.assert_allclose, np.testing.assert_allclose)
    )
    assert ours == theirs


@pytest.mark.filterwarnings("ignore:Format strings passed to MaskedConstant")
@pytest.mark.parametrize("options", [{}, {"strict": True}, {"equal_nan": False}, {"atol": 0.2}])
def test_verdicts_are_numpys(options):
    values = [
        1.0, 1.0 + 1e-8, 1.1, nan, inf, -inf, [], [1.0], [1.0, 1], (1, 1.1), [[1.0, 1]],
        [nan, 1], [inf, 1], np.ones((2, 2)), np.ma.array([1, 5], mask=[0, 1]),
    ]  # fmt: skip
    pairs = [*itertools.product(values, repeat=2), ([1.0, 1], 1), (np.float32([1, 1.1]), [1, 1.1])]
    for a, b in pairs:
        expected = passes(np.testing.assert_allclose, a, b, **options)
        assert passes(lt.assert_allclose, a, b, **options) == expected, (a, b)


@given(st.floats(-4, 4), st.floats(-4, 4), st.floats(0, 2), st.floats(0, 2))
def test_tolerances_are_numpys(a, b, rtol, atol):
    expected = passes(np.testing.assert_allclose, [a], [b], rtol, atol)
    assert passes(lt.assert_allclose, [a], [b], rtol, atol) == expected


def test_tensors_and_objects():
    x = torch.ones(3, requires_grad=True)
    lt.assert_allclose(x, 1.0)
    lt.assert_allclose(x[0], np.ones(3))
    assert not passes(lt.assert_allclose, x, [1, 1, 2.0])
    assert not passes(lt.assert_allclose, np.array([Fraction(1, 3)]), 0.5, equal_nan=False)


def test_the_message():
    with pytest.raises(AssertionError) as caught:
        lt.assert_allclose([1, 2.5, nan], [1, 2, 3], err_msg="layer 3")
    for line in (
        "Not equal to tolerance rtol=1e-07, atol=0",
        "layer 3",
        "nan location mismatch: 1",
        "Mismatched elements: 2 / 3 (66.7%)",
        "Max absolute difference among violations: 0.5 at [1]",
        "Max relative difference among violations: 0.25 at [1]",
        " DESIRED: array([1, 2, 3])",
    ):
        assert line in str(caught.value).splitlines()


def test_memory_is_constant():
    x = np.ones(2**21)
    for desired in (x, 1, 2):
        assert traced_peak(lambda y=desired: passes(lt.assert_allclose, x, y)) < MIB
