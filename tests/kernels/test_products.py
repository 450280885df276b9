"""Products and norms that widen inside the cache, against NumPy and PyTorch in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from leantensor.arrays.dtypes import FLOAT16, FLOAT32, FLOAT64
from leantensor.kernels.cpu.base import threads
from leantensor.kernels.cpu.base.launch import events
from leantensor.kernels.cpu.products import Stack, stacked_product
from leantensor.program.manner import Manner, computing
from tests.graph.operators.nodes import bound


def _launches(name):
    return sum(events[name, way] for way in ("serial", "pool", "openmp"))


def _normal(*shape, dtype=FLOAT32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def _is_rounded(got, exact):
    return got.shape == exact.shape and (abs(got - exact) <= abs(exact) * 6e-8 + 1e-12).all()


# Either side of a strip, a run, a panel and a tile.
@given(
    st.sampled_from([1, 5, 6, 7, 192, 193, 400]),
    st.sampled_from([1, 7, 8, 9, 128, 129, 300]),
    st.sampled_from([1, 8, 31, 32, 33, 256, 257, 600]),
    st.sampled_from([1, -1, 2]),
    st.booleans(),
)
def test_a_product_of_any_sizes_and_strides(rows, depth, columns, step, is_transposed):
    a = _normal(2, rows, depth * abs(step))[..., ::step]
    b = _normal(2, columns, depth).swapaxes(1, 2) if is_transposed else _normal(2, depth, columns)
    bias = _normal(2, rows)
    got = stacked_product(Stack(a, 1, 1), Stack(b, 1, 1), FLOAT64, FLOAT32, bias)
    assert _is_rounded(got, a.astype(FLOAT64) @ b + bias[..., None])


def test_what_fills_a_tile_up_reaches_no_result():
    a, b = _normal(7, 9), _normal(9, 33)
    a[6, 8], b[8, 32] = np.nan, np.inf
    got = stacked_product(Stack(a, 0, 1), Stack(b, 0, 1), FLOAT64, FLOAT32)[0]
    assert np.isfinite(got[:6, :32]).all()
    assert np.isnan(got[6]).all()
    assert np.isinf(got[:6, 32]).all()


def test_threads_do_not_change_a_product(monkeypatch):
    monkeypatch.setattr(threads, "_chosen_count", None)
    factors, results = (Stack(_normal(700, 300), 0, 1), Stack(_normal(300, 900), 0, 1)), []
    for count in (1, 3):
        lt.set_num_threads(count)
        results.append(stacked_product(*factors, FLOAT32, FLOAT32))
    assert np.array_equal(*results)


def test_factors_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"\(3, 4\) and \(5, 6\)"):
        stacked_product(Stack(_normal(3, 4), 0, 1), Stack(_normal(5, 6), 0, 1), FLOAT64, FLOAT32)


@pytest.mark.parametrize(
    "shapes",
    [((3, 130, 200), (200, 70)), ((130, 200), (3, 200, 170)), ((2, 1, 130, 200), (3, 200, 90))],
)
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32])
def test_a_large_matmul_uses_the_kernel(shapes, dtype):
    (a, b), before = (_normal(*x, dtype=dtype) for x in shapes), _launches("_tiles")
    (got,) = bound("MatMul", "ab").run_exact([a, b])
    assert _launches("_tiles") == before + 1
    assert got.dtype == dtype
    np.testing.assert_array_max_ulp(got, (a.astype(FLOAT64) @ b).astype(dtype), 1)


def test_a_plain_sum_does_not():
    before = _launches("_tiles")
    with computing(Manner(plainly_in=FLOAT32)):
        bound("MatMul", "ab").run_exact([_normal(200, 200), _normal(200, 200)])
    assert _launches("_tiles") == before


@pytest.mark.parametrize(
    ("x", "weights", "group", "stride", "pad", "dilation"),
    [
        ((2, 16, 41, 45), (24, 16, 3, 3), 1, 1, 1, 1),
        ((2, 32, 61, 63), (26, 16, 3, 5), 2, 2, 2, 2),
        ((1, 96, 90, 70), (96, 1, 3, 3), 96, 1, 0, 1),
        ((3, 64, 19, 23), (70, 64, 1, 1), 1, 1, 0, 1),
        ((2, 20, 3001), (40, 20, 7), 1, 3, 3, 1),
        ((1, 8, 17, 13, 15), (10, 8, 3, 3, 3), 1, 1, 1, 1),
    ],
)
def test_a_large_convolution_uses_the_kernel(x, weights, group, stride, pad, dilation):
    rank, before = len(x) - 2, _launches("_tiles")
    inputs = [_normal(*x), _normal(*weights), _normal(weights[0])]
    window = {"strides": [stride] * rank, "pads": [pad] * 2 * rank, "dilations": [dilation] * rank}
    operator, convolve = (
        bound("Conv", inputs, group=group, **window),
        getattr(torch, f"conv{rank}d"),
    )
    wide = (torch.from_numpy(values).double() for values in inputs)
    exact = convolve(*wide, stride, pad, dilation, group).numpy()
    assert _is_rounded(operator.run_exact(inputs)[0], exact)
    np.testing.assert_allclose(operator.run(inputs)[0], exact, atol=2e-4)
    assert _launches("_tiles") == before + 2


@pytest.mark.parametrize("shape", [(2, 3, 50_001), (9000, 1, 31), (1, 8, 256, 128)])
def test_a_large_instance_norm_uses_the_kernel(shape):
    x, before = _normal(*shape) + 1000, _launches("_normalise")
    inputs = [x, _normal(shape[1]), _normal(shape[1]) + 1]
    (got,) = bound("InstanceNormalization", inputs, epsilon=0.5).run_exact(inputs)
    x, scale, bias = (torch.from_numpy(values).double() for values in inputs)
    exact = torch.nn.functional.instance_norm(x, weight=scale, bias=bias, eps=0.5).numpy()
    np.testing.assert_allclose(got, exact, 1e-7, 1e-10)
    assert _launches("_normalise") == before + 1


@pytest.mark.parametrize("name", ["Sigmoid", "Tanh", "Erf"])
def test_a_large_activation_is_rounded_once(name):
    x = _normal(3, 50_001).T
    exact = getattr(torch, name.lower())(torch.from_numpy(x).double()).numpy()
    assert _is_rounded(bound(name, [x]).run_exact([x])[0], exact)
