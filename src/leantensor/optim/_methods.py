"""From a parameter group's options to an update rule, its states and its coefficients."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from leantensor.dispatch.torch_errors import also
from leantensor.kernels import update_rules as rules
from leantensor.kernels.update_rules import Coefficients

Options: TypeAlias = Mapping[str, Any]

_SMALLEST_EPS = 2.0**-126  # a smaller one may be 0 in float32


class Recipe(NamedTuple):
    """One step of one parameter."""

    rule: int
    states: tuple[str, ...]  # under torch's names, in the rule's order
    coefficients: Coefficients
    rests: bool = False  # whether a zero gradient leaves a row and its states as they are
    initial: float = 0.0  # what new states hold


class Method(NamedTuple):
    # Checks the options. Takes the number of the step, from 1; without a counter, 1 or 2.
    # With `capturable` that number is a tensor on the device, and so are some coefficients.
    recipe: Callable[[Options, float], Recipe]
    counts_steps: bool = True


def checked_number(
    name: str, value: Any, lowest: float = 0.0, below: float | None = math.inf
) -> float:
    """A number or one-element array as a float. With `below=None`, infinity is allowed."""
    try:
        number = float(value.item() if hasattr(value, "item") else value + 0.0)
    except (TypeError, ValueError, RuntimeError):
        fault = also(ValueError, TypeError(f"{name} is {value!r}; it must be one real number"))
        raise also(RuntimeError, fault) from None  # torch has each of the three for some option
    if not (number >= lowest and (below is None or number < below)):
        allowed = f"[{lowest:g}, inf]" if below is None else f"[{lowest:g}, {below:g})"
        raise ValueError(f"{name} is {number}; it must be in {allowed}")
    return number


def rounds_at_random(options: Options) -> bool:
    if (rounding := options.get("rounding", "nearest")) not in ("nearest", "stochastic"):
        raise ValueError(f"rounding is {rounding!r}; it must be 'nearest' or 'stochastic'")
    return bool(rounding == "stochastic")


def without_default_rounding(defaults: Options) -> dict[str, Any]:
    """So a program that does not use the option saves, and can load, what 0.1.0 did."""
    return {k: x for k, x in defaults.items() if k != "rounding" or rounds_at_random(defaults)}


def _number(options: Options, name: str) -> float:
    return checked_number(name, options[name])


def _common(options: Options) -> Coefficients:
    rounds_at_random(options)
    sign = -1.0 if options["maximize"] else 1.0
    # A captured step reads a rate that is a tensor at each replay, and must not wait for it now.
    is_live = options.get("capturable") and hasattr(options["lr"], "double")
    lr = options["lr"].double().reshape(()) if is_live else _number(options, "lr")
    return Coefficients(lr, sign, _number(options, "weight_decay"))


def _sgd(options: Options, step: float) -> Recipe:
    common, momentum = _common(options), _number(options, "momentum")
    dampening = checked_number("dampening", options["dampening"], -math.inf)
    if options["nesterov"] and (dampening or not momentum):
        raise ValueError(
            f"momentum is {momentum} and dampening is {dampening}; "
            "nesterov=True needs a positive momentum and no dampening"
        )
    if not momentum:
        return Recipe(rules.SGD, (), common, rests=not common.weight_decay)
    coefficients = common._replace(
        momentum_keep=momentum,
        momentum_take=1.0 if step == 1 else 1 - dampening,
        nesterov=float(bool(options["nesterov"])),
    )
    return Recipe(rules.SGD, ("momentum_buffer",), coefficients)


def _adagrad(options: Options, step: float) -> Recipe:
    common, eps = _common(options), _number(options, "eps")
    lr = common.lr / (1 + (step - 1) * _number(options, "lr_decay"))
    rests = not common.weight_decay and eps >= _SMALLEST_EPS  # or an idle row may become 0 / 0
    initial = _number(options, "initial_accumulator_value")
    return Recipe(rules.ADAGRAD, ("sum",), common._replace(lr=lr, eps=eps), rests, initial)


def _rowwise_adagrad(options: Options, step: float) -> Recipe:
    return _adagrad(options, step)._replace(rule=rules.ROWWISE_ADAGRAD)


def _rmsprop(options: Options, step: float) -> Recipe:
    alpha, momentum = _number(options, "alpha"), _number(options, "momentum")
    coefficients = _common(options)._replace(
        eps=_number(options, "eps"),
        momentum_keep=momentum,
        square_keep=alpha,
        square_take=1 - alpha,
    )
    velocity = ("momentum_buffer",) if momentum else ()
    if options["centered"]:
        return Recipe(rules.CENTERED_RMSPROP, ("square_avg", "grad_avg", *velocity), coefficients)
    return Recipe(rules.RMSPROP, ("square_avg", *velocity), coefficients)


def _adam(options: Options, step: float) -> Recipe:
    common = _common(options)
    try:
        first, second = options["betas"]
    except (TypeError, ValueError):
        fault = TypeError(f"betas is {options['betas']!r}; it must be a pair of numbers")
        raise also(IndexError, also(ValueError, fault)) from None
    first = checked_number("betas[0]", first, below=1)
    second = checked_number("betas[1]", second, below=1)
    if options["decoupled_weight_decay"]:
        common = common._replace(weight_decay=0.0, shrink=1 - common.lr * common.weight_decay)
    coefficients = common._replace(
        lr=common.lr / (1 - first**step),
        eps=_number(options, "eps"),
        momentum_keep=first,
        momentum_take=1 - first,
        square_keep=second,
        square_take=1 - second,
        root_scale=1 / (1 - second**step) ** 0.5,
    )
    largest = ("max_exp_avg_sq",) if options["amsgrad"] else ()
    return Recipe(rules.ADAM, ("exp_avg", "exp_avg_sq", *largest), coefficients)


def _adamw(options: Options, step: float) -> Recipe:
    return _adam({**options, "decoupled_weight_decay": True}, step)


SGD = Method(_sgd, counts_steps=False)
ADAGRAD = Method(_adagrad)
ROWWISE_ADAGRAD = Method(_rowwise_adagrad)
RMSPROP = Method(_rmsprop)
ADAM = Method(_adam)
ADAMW = Method(_adamw)
