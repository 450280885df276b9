"""A step is never left half done, and reads no memory that it has already written."""

import random
import signal

import numpy as np
import pytest
import torch

import leantensor as lt
from leantensor.torch import optim


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_step_is_whole_or_not_begun(engine):
    parameters = [torch.zeros(8, dtype=torch.float64) for _ in range(20)]
    for parameter in parameters:
        parameter.grad = -torch.ones_like(parameter)
    optimiser = optim.Adam(parameters, lr=1, eps=0)  # each step adds 1
    optimiser.step()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    delays, interrupts = random.Random(0), 0
    try:
        for _ in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 5e-3))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    optimiser.step()
            except KeyboardInterrupt:
                interrupts += 1
            assert torch.is_grad_enabled()
            moved = {round(x) for parameter in parameters for x in parameter.tolist()}
            assert moved == {int(optimiser.state[x]["step"]) for x in parameters}
            assert len(moved) == 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert interrupts > 100  # Python drops one that arrives inside a finaliser


@pytest.mark.parametrize(
    "views",
    [
        lambda x: [(x[1:], x[:-1])],
        lambda x: [(x, x.T)],
        lambda x: [(x[:20], x[20:]), (x[20:], x[:20])],
    ],
    ids=["shifted", "transposed", "each other's"],
)
def test_gradients_that_overlap_parameters(views, engine):
    start = np.random.default_rng(0).normal(size=(40, 40))
    expected = [p - 0.5 * g for p, g in views(start)]

    parameters, gradients = zip(*views(start.copy()), strict=True)
    lt.optim.SGD(parameters, lr=0.5).step(gradients)
    np.testing.assert_array_equal(parameters, expected)

    pairs = views(torch.tensor(start))
    for parameter, gradient in pairs:
        parameter.grad = gradient
    optim.SGD([parameter for parameter, _ in pairs], lr=0.5).step()
    np.testing.assert_array_equal([parameter for parameter, _ in pairs], expected)
