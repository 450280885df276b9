"""The optimisers' formulas, written once for kernel vectors, ndarrays and tensors alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

Values: TypeAlias = Any  # anything with + - * /
States: TypeAlias = Sequence[Values]
Outcome: TypeAlias = tuple[Values, States]

SGD, ADAGRAD, ROWWISE_ADAGRAD, RMSPROP, CENTERED_RMSPROP, ADAM = range(6)


class RuleFunctions(NamedTuple):
    """What the formulas need besides operators."""

    sqrt: Callable[[Values], Values]
    maximum: Callable[[Values, Values], Values]  # NaN if either is
    choose: Callable[[Values, Values, Values], Values]  # the second if the first is not 0


class Coefficients(NamedTuple):
    """The numbers of one step. A running mean becomes `keep * mean + take * value`."""

    lr: Values
    sign: Values = 1.0  # -1 to maximise
    weight_decay: Values = 0.0  # added to the gradient
    shrink: Values = 1.0  # decoupled weight decay, as a factor
    eps: Values = 0.0
    momentum_keep: Values = 0.0
    momentum_take: Values = 1.0
    square_keep: Values = 0.0
    square_take: Values = 1.0
    root_scale: Values = 1.0  # Adam's second bias correction
    nesterov: Values = 0.0
    inner_eps: Values = 0.0  # under the root, where Keras's Adagrad and RMSprop have theirs


def descent_gradient(
    parameter: Values, gradient: Values, c: Coefficients, f: RuleFunctions
) -> Values:
    gradient = gradient * c.sign
    # Without the choice, a decay of 0 would turn an infinite parameter into NaN.
    return f.choose(c.weight_decay, gradient + parameter * c.weight_decay, gradient)


def update(
    rule: int,
    parameter: Values,
    gradient: Values,
    states: States,
    c: Coefficients,
    f: RuleFunctions,
) -> Outcome:
    """The new parameter and states. An optional state is in use if it is passed."""
    direction, states = _DIRECTIONS[rule](descent_gradient(parameter, gradient, c, f), states, c, f)
    return parameter * c.shrink - direction * c.lr, states


def row_rate(
    total: Values, mean_square: Values, c: Coefficients, f: RuleFunctions
) -> tuple[Values, Values]:
    """Row-wise Adagrad: the learning rate with which `update` moves a row, and its new total."""
    total = total + mean_square
    return c.lr / (f.sqrt(total) + c.eps), total


def _sgd(gradient: Values, states: States, c: Coefficients, f: RuleFunctions) -> Outcome:
    if not states:
        return gradient, ()
    velocity = states[0] * c.momentum_keep + gradient * c.momentum_take
    return f.choose(c.nesterov, gradient + velocity * c.momentum_keep, velocity), (velocity,)


def _adagrad(gradient: Values, states: States, c: Coefficients, f: RuleFunctions) -> Outcome:
    total = states[0] + gradient * gradient
    return gradient / (f.sqrt(total + c.inner_eps) + c.eps), (total,)


def _mean_square(previous: Values, gradient: Values, c: Coefficients) -> Values:
    return previous * c.square_keep + gradient * c.square_take * gradient


def _rmsprop(gradient: Values, states: States, c: Coefficients, f: RuleFunctions) -> Outcome:
    square = _mean_square(states[0], gradient, c)
    root = f.sqrt(square + c.inner_eps)
    direction, velocity = _sgd(gradient / (root + c.eps), states[1:], c, f)
    return direction, (square, *velocity)


def _centered_rmsprop(
    gradient: Values, states: States, c: Coefficients, f: RuleFunctions
) -> Outcome:
    square = _mean_square(states[0], gradient, c)
    mean = states[1] * c.square_keep + gradient * c.square_take
    root = f.sqrt(square - mean * mean + c.inner_eps)
    direction, velocity = _sgd(gradient / (root + c.eps), states[2:], c, f)
    return direction, (square, mean, *velocity)


def _adam(gradient: Values, states: States, c: Coefficients, f: RuleFunctions) -> Outcome:
    mean, _ = _sgd(gradient, states[:1], c, f)
    squares = [_mean_square(states[1], gradient, c)]
    if len(states) == 3:  # AMSGrad
        squares.append(f.maximum(states[2], squares[0]))
    return mean / (f.sqrt(squares[-1]) * c.root_scale + c.eps), (mean, *squares)


_DIRECTIONS = {
    SGD: _sgd,
    ADAGRAD: _adagrad,
    ROWWISE_ADAGRAD: _sgd,
    RMSPROP: _rmsprop,
    CENTERED_RMSPROP: _centered_rmsprop,
    ADAM: _adam,
}
