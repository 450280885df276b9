import math

import numpy as np
import pytest
import torch

import leantensor as lt
from leantensor.torch import optim
from tests.optim.cases import as_grad, assert_same, densified, draw_slices, parameters_from
from tests.support import MIB, traced_peak

RNG = np.random.default_rng(0)
GRADIENTS = [draw_slices(RNG, (9, 4), n) for n in (12, 1, 0)] + [RNG.normal(size=5), np.array(2.0)]


def holding(gradients):
    parameters = parameters_from([np.zeros(x.shape) for x in gradients])
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = as_grad(gradient)
    return parameters


def assert_clipped_alike(tensors, arrays, reference):
    expected = [x.grad for x in reference]
    assert [x.grad.is_sparse for x in tensors] == [True] * 3 + [False] * 2
    assert_same([x.grad.to_dense() for x in tensors], expected)
    assert_same(map(densified, arrays), expected)


@pytest.mark.parametrize("limit", [0.5, 100])
@pytest.mark.parametrize("order", [2, 1, 0.5, 3, 0, -1, math.inf, "inf", -math.inf])
def test_norm_clipping_equals_torchs_on_dense_gradients(order, limit, engine):
    ours, theirs = holding(GRADIENTS), holding([densified(x) for x in GRADIENTS])
    expected = torch.nn.utils.clip_grad_norm_(theirs, limit, order)
    arrays, total = lt.optim.clip_grad_norm(GRADIENTS, limit, order)
    assert_same([optim.clip_grad_norm_(iter(ours), limit, order), total], [expected] * 2)
    assert_clipped_alike(ours, arrays, theirs)


def test_value_clipping_sums_duplicates_first(engine):
    ours, theirs = holding(GRADIENTS), holding([densified(x) for x in GRADIENTS])
    torch.nn.utils.clip_grad_value_(theirs, 0.5)
    optim.clip_grad_value_(ours, 0.5)
    assert_clipped_alike(ours, lt.optim.clip_grad_value(GRADIENTS, 0.5), theirs)


def test_the_expanded_gradient_of_a_sum():
    table = torch.nn.Embedding(5, 4, sparse=True)
    table(torch.tensor([1, 3])).sum().backward()
    optim.clip_grad_value_(table.weight, 0.25)
    assert table.weight.grad.to_dense().sum() == 2


def test_a_nonfinite_norm_raises_before_scaling():
    gradients = [np.ones(2), np.array([np.inf])]
    parameters = holding(gradients)
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(parameters, 1, error_if_nonfinite=True)
    with pytest.raises(RuntimeError, match="non-finite"):
        lt.optim.clip_grad_norm(gradients, 1, error_if_nonfinite=True)
    assert parameters[0].grad.tolist() == [1, 1]


def test_nothing_to_clip():
    assert optim.clip_grad_norm_([torch.ones(2)], 1) == 0
    assert lt.optim.clip_grad_norm({"bias": None}, 1) == ({"bias": None}, 0)


def test_no_dense_gradient_is_built():
    gradient = lt.IndexedSlices(np.ones((3, 4)), [7, 2, 7], (2**40, 4))
    assert traced_peak(lambda: lt.optim.clip_grad_norm([gradient], 1)) < MIB
    table = torch.zeros(1, 4, dtype=torch.float64).expand(2**40, 4)
    table.grad = as_grad(gradient)
    assert optim.clip_grad_norm_(table, 1) == pytest.approx(20**0.5)
