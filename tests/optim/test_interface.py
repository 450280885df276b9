import copy
import inspect
import sys

import numpy as np
import pytest
import torch

import leantensor as lt
from leantensor.torch import optim
from tests.optim.cases import NAMES, assert_same, parameters_from, step


@pytest.mark.parametrize("name", NAMES)
def test_arguments_are_torchs_plus_ours(name):
    ours, theirs = (
        [
            (x.name, x.kind, x.default)
            for x in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (optim, torch.optim)
    )
    by_name = inspect.Parameter.KEYWORD_ONLY
    assert ours == [*theirs, ("lazy", by_name, False), ("rounding", by_name, "nearest")]


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_a_model_trains_as_with_torch(mode, engine):
    def train(module, clip, sparse):
        torch.manual_seed(0)
        bag = torch.nn.EmbeddingBag(20, 8, mode=mode, sparse=sparse)
        model = torch.nn.Sequential(bag, torch.nn.Linear(8, 4)).double()
        groups = [
            {"params": bag.parameters(), "weight_decay": 0},
            {"params": model[1].parameters()},
        ]
        optimizer = module.AdamW(groups, lr=torch.tensor(0.1, dtype=torch.float64))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        scaler = torch.amp.GradScaler("cpu")
        for _ in range(5):
            optimizer.zero_grad()
            scaler.scale(model(torch.randint(20, (4, 3))).square().sum()).backward()
            scaler.unscale_(optimizer)
            clip(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return list(model.parameters())

    expected = train(torch.optim, torch.nn.utils.clip_grad_norm_, sparse=False)
    assert_same(train(optim, optim.clip_grad_norm_, sparse=True), expected, 1e-7)


def test_closures_run_with_gradients_and_autograd_sees_the_write():
    (weight,) = parameters_from([np.ones(4)])
    stale = weight.square().sum()

    def closure():
        (loss := weight.sum()).backward()
        return loss

    with torch.no_grad():
        assert optim.SGD([weight], 0.5).step(closure) == 4
    assert weight.tolist() == [0.5] * 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("option", ["capturable", "differentiable"])
def test_options_that_we_lack_raise(option):
    parameters = parameters_from([np.ones(4)])
    with pytest.raises(ValueError, match=f"{option}=True"):
        optim.Adam(parameters, **{option: True})
    with pytest.raises(ValueError, match=f"{option}=True"):
        optim.SGD([{"params": parameters, option: True}])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("SGD", {"lr": -1}, r"lr is -1.0; it must be in \[0, inf\)"),
        ("SGD", {"lr": "0.1"}, "one real number"),
        ("SGD", {"nesterov": True}, "positive momentum"),
        ("Adam", {"betas": (0.9, 1)}, r"betas\[1\] is 1.0"),
        ("Adam", {"betas": 0.9}, "pair"),
        ("RMSprop", {"eps": float("nan")}, "eps is nan"),
    ],
)
def test_bad_options(name, options, message):
    for module, parameters in ((lt.optim, [np.ones(4)]), (optim, [torch.ones(4)])):
        with pytest.raises((TypeError, ValueError), match=message):
            getattr(module, name)(parameters, **options)


def coo(row):
    values = torch.ones(2, 4, dtype=torch.float64)
    return torch.sparse_coo_tensor([[0, row]], values, (3, 4), check_invariants=False)


SPOILERS = {
    "index 1 of .* is 3": lambda p, o: setattr(p, "grad", coo(3)),
    "index 1 of .* is -1": lambda p, o: setattr(p, "grad", coo(-1)),
    "index 0 of .* is 4": lambda p, o: setattr(
        p,
        "grad",
        torch.sparse_coo_tensor([[0], [4]], p.grad[0, :1], (3, 4), check_invariants=False),
    ),
    "may share memory": lambda p, o: setattr(p, "data", p.data[:1].expand(3, 4)),
    "'exp_avg' .* has shape": lambda p, o: o.state[p].update(exp_avg=torch.ones(2, 4).double()),
    "'exp_avg' .* has dtype": lambda p, o: o.state[p].update(exp_avg=torch.ones(3, 4)),
    "is on meta": lambda p, o: o.state[p].update(exp_avg=torch.ones_like(p, device="meta")),
    "lr is nan": lambda p, o: o.param_groups[1].update(lr=float("nan")),
    "differentiable=True": lambda p, o: o.param_groups[1].update(differentiable=True),
    "listed twice": lambda p, o: o.param_groups[1]["params"].append(p),
}


@pytest.mark.parametrize("message", SPOILERS)
def test_a_step_that_raises_has_changed_nothing(message, engine):
    first, fresh, last = parameters_from([np.ones((3, 4))] * 3)
    optimizer = optim.Adam([{"params": [first, fresh]}, {"params": [last]}])
    step(optimizer, [np.ones((3, 4)), None, np.ones((3, 4))])
    fresh.grad = torch.ones_like(fresh)
    SPOILERS[message](last, optimizer)
    before = copy.deepcopy((first, fresh, optimizer.state[first]))
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        optimizer.step()
    torch.testing.assert_close((first, fresh, optimizer.state[first]), before, rtol=0, atol=0)
    assert fresh not in optimizer.state


def test_numpy_parameters_by_name():
    parameters = {"table": np.ones((3, 4)), "bias": np.ones(4)}
    optimizer = lt.optim.SGD(parameters, lr=0.5)
    optimizer.step({"bias": np.ones(4)})
    for grads, message in [
        ({"bais": None}, "bais"),
        ([None], "must have 2"),
        (np.ones((2, 4)), "list or a dict"),
        ({"table": np.ones((3, 4)), "bias": np.ones(1)}, r"'bias' has shape \(1,\)"),
        ({"bias": np.ones(4, int)}, "dtype int64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.step(grads)
    assert_same(parameters.values(), [np.ones((3, 4)), np.full(4, 0.5)])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([], "empty"),
        (np.ones((2, 2)), "list or a dict"),
        ([[1.0]], "NumPy array"),
        ([np.ones(2, complex)], "complex128"),
        ([np.broadcast_to(1.0, 3)], "read-only"),
        ([{"params": [np.ones(2)], "fused": True}], "fused"),
    ],
)
def test_bad_numpy_parameters(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lt.optim.Adam(params)


@pytest.mark.parametrize("option", ["fused", "foreach"])
def test_fused_and_foreach_change_nothing(option):
    parameters = parameters_from([np.ones(4)] * 2)
    for parameter, options in zip(parameters, ({option: True}, {}), strict=True):
        step(optim.Adam([parameter], **options), [np.arange(4.0)])
    assert torch.equal(*parameters)


@pytest.mark.parametrize("sparse_axes", [0, 2, 3])
def test_any_sparse_gradient_that_torchs_sgd_takes(sparse_axes, engine):
    torch.manual_seed(0)
    places = torch.randint(2, (sparse_axes, 6))  # some of them twice
    values = torch.randn(6, *(5, 3, 4)[sparse_axes:], dtype=torch.float64)
    ours, theirs = parameters_from([np.ones((5, 3, 4))] * 2)
    ours.grad = torch.sparse_coo_tensor(places, values, ours.shape, check_invariants=False)
    theirs.grad = ours.grad.to_dense()
    for module, clip, parameter in (
        (optim, optim.clip_grad_norm_, ours),
        (torch.optim, torch.nn.utils.clip_grad_norm_, theirs),
    ):
        module.SGD([parameter], 0.5).step()
        clip(parameter, 0.1)
        module.SGD([parameter], 0.5, weight_decay=0.1).step()
    assert_same([ours], [theirs])


def test_hooks_and_the_profiler_see_a_step_whenever_they_are_there():
    parameter, seen = torch.ones(2), []
    optimiser = optim.SGD([parameter])
    hooks = sys.modules["torch.optim.optimizer"]
    for register in (
        optimiser.register_step_pre_hook,
        optimiser.register_step_post_hook,
        hooks.register_optimizer_step_pre_hook,
        hooks.register_optimizer_step_post_hook,
    ):
        with register(lambda own, *_: seen.append(own)):
            optimiser.step()
        optimiser.step()
    assert seen == [optimiser] * 4
    with torch.autograd.profiler.profile() as profile:
        optimiser.step()
        optimiser.zero_grad()
    names = {event.name for event in profile.function_events}
    assert names >= {"Optimizer.step#SGD.step", "Optimizer.zero_grad#SGD.zero_grad"}
    parameter.grad = torch.ones(2)
    optimiser.zero_grad(set_to_none=False)
    assert parameter.grad.tolist() == [0, 0]
    optimiser.zero_grad()
    assert parameter.grad is None
