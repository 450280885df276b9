"""A step is never left half done, and reads no memory that it has already written."""

import random
import signal
import time

import numpy as np
import pytest
import torch

import leantensor as lt
from leantensor.kernels.cpu.base.launch import events
from leantensor.torch import optim
from tests.optim.cases import assert_same, parameters_from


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
                time.sleep(0.01)  # the timer reads 0 a moment before its signal arrives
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


def test_one_launch_serves_all_parameters_and_groups(threads):
    threads(2)
    torch.manual_seed(0)
    shapes = [(), (3,), (0, 2), (700, 300), (17, 5), (513,), (40_000, 4)] * 3
    ours, theirs = (parameters_from([np.ones(shape) for shape in shapes]) for _ in range(2))
    optimisers = [
        module.Adam([{"params": own[:9], "lr": 0.5}, {"params": own[9:]}])
        for module, own in ((optim, ours), (torch.optim, theirs))
    ]
    for turn in range(4):
        for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a.grad = b.grad = None if (number, turn) == (4, 1) else torch.randn_like(a)
            if a.shape == (40_000, 4):
                b.grad[::3] = 0
                a.grad = b.grad.to_sparse(1)
        events.clear()
        for optimiser in optimisers:
            optimiser.step()
        assert events["update_rows", "openmp"] + events["update_rows", "pool"] == 1
        assert not events["update_rows", "serial"]
    assert_same(ours, theirs)


def test_parameters_that_share_memory_take_turns():
    memory = np.zeros(2**20)
    lt.optim.SGD([memory[1:], memory[:-1]], lr=1).step([np.ones(2**20 - 1)] * 2)
    assert memory[0] == memory[-1] == -1
    assert (memory[1:-1] == -2).all()


@pytest.mark.parametrize(
    "change",
    [
        lambda p: setattr(p, "data", p.data.T),
        lambda p: setattr(p, "grad", p.grad.T),
        lambda p: setattr(p, "grad", p.grad._neg_view()),
        lambda p: setattr(p, "grad", torch._efficientzerotensor(4, 4)),
        lambda p: setattr(p, "grad", p.grad.to_sparse(1)),
        lambda p: (setattr(p, "data", p.data.double()), setattr(p, "grad", p.grad.double())),
    ],
)
def test_a_remembered_plan_notices_every_change(change):
    parameter = torch.rand(4, 4)
    parameter.grad, optimiser = torch.rand(4, 4), optim.SGD([parameter], lr=1)
    optimiser.step()
    change(parameter)
    expected = parameter - parameter.grad.to_dense()
    optimiser.step()
    lt.assert_close(parameter, expected)
    parameter.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="freed or shrunk"):
        optimiser.step()
