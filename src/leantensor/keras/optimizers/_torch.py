"""A step on Keras's variables, by the kernels of our torch optimisers. This imports torch."""

from collections.abc import Callable
from typing import Any

import torch
from keras import ops

from leantensor.dispatch.torch_front_end import TORCH
from leantensor.kernels.update_rules import Coefficients
from leantensor.optim._methods import Method, Recipe
from leantensor.torch.optim._base import Optimizer


class _RecipeOptimizer(Optimizer):
    """Each group brings its own recipe."""

    _method = Method(lambda options, step: options["recipe"], counts_steps=False)


@torch.compiler.disable
def update(
    updates: list[tuple[Any, Any, list[Any], float]],
    rule_for: Callable[[float], tuple[int, Coefficients]],
    learning_rate: Any,
    is_table: Callable[[Any], bool],
) -> None:
    """Each update is a variable, its gradient, its states and its weight decay."""
    rate = float(ops.convert_to_tensor(learning_rate))
    rule, coefficients = rule_for(rate)
    names = tuple(f"state {n}" for n in range(len(updates[0][2])))
    by_decay: dict[float, list[Any]] = {}
    states = {}
    for variable, given, slots, decay in updates:
        parameter = variable.value.detach()  # the same memory, with a `grad` of its own
        gradient = TORCH.convert(given, "a gradient", parameter).detach().to(parameter.dtype)
        if is_table(variable) and not gradient.is_sparse:
            rows = gradient.any(1).nonzero()[:, 0]
            gradient = TORCH.sparse_rows(rows, gradient[rows], gradient.shape)
        parameter.grad = gradient
        by_decay.setdefault(decay, []).append(parameter)
        states[parameter] = {name: x.value.detach() for name, x in zip(names, slots, strict=True)}
    groups = [
        {
            "params": own,
            "recipe": Recipe(rule, names, coefficients._replace(shrink=1 - rate * decay)),
        }
        for decay, own in by_decay.items()
    ]
    step = _RecipeOptimizer(groups, recipe=None, lazy=True)
    step.state.update(states)
    step.step()
