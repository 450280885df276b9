"""Parameters, gradients and options that the optimisers' tests share."""

import numpy as np
import torch
from hypothesis import strategies as st

import leantensor as lt


def either(*values):
    return st.sampled_from(values)


_COMMON = {"lr": either(0.01, 0.3), "weight_decay": either(0, 0.1), "maximize": st.booleans()}
_ADAM = {
    "betas": either((0.9, 0.999), (0.0, 0.5)),
    "eps": either(1e-8, 0.1),
    "amsgrad": st.booleans(),
}
_OPTIONS = {
    "SGD": {"momentum": either(0, 0.9), "dampening": either(0, 0.3), "nesterov": st.booleans()},
    "Adagrad": {"lr_decay": either(0, 0.2), "initial_accumulator_value": either(0, 0.5)},
    "RMSprop": {"alpha": either(0.99, 0.6), "momentum": either(0, 0.9), "centered": st.booleans()},
    "Adam": {**_ADAM, "decoupled_weight_decay": st.booleans()},
    "AdamW": _ADAM,
}
NAMES = list(_OPTIONS)


def options_of(name):
    def allowed(options):
        return not options.get("nesterov") or (options["momentum"] and not options["dampening"])

    return st.fixed_dictionaries({**_COMMON, **_OPTIONS[name]}).filter(allowed)


def draw_slices(rng, shape, count=None):
    """Unsorted rows, some of them twice."""
    rows = rng.integers(0, shape[0], shape[0] // 2 + 1 if count is None else count)
    return lt.IndexedSlices(rng.normal(size=(len(rows), *shape[1:])), rows, shape)


def densified(gradient):
    return gradient.to_dense() if isinstance(gradient, lt.IndexedSlices) else gradient


def as_grad(gradient, dtype=torch.float64):
    if isinstance(gradient, lt.IndexedSlices):
        rows, values = torch.tensor(gradient.indices), torch.tensor(gradient.values, dtype=dtype)
        return torch.sparse_coo_tensor(rows[None], values, gradient.shape, check_invariants=False)
    return None if gradient is None else torch.tensor(gradient, dtype=dtype)


def parameters_from(arrays, dtype=torch.float64):
    return [torch.nn.Parameter(torch.tensor(array, dtype=dtype)) for array in arrays]


def step(optimizer, gradients):
    """Step a torch optimiser with NumPy gradients."""
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = as_grad(gradient, parameter.dtype)
    optimizer.step()


def assert_same(actual, expected, tolerance=1e-9):
    for got, wanted in zip(actual, expected, strict=True):
        got, wanted = (x.detach().double() if torch.is_tensor(x) else x for x in (got, wanted))
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
