"""RNN, GRU and LSTM. `onnx.reference` ignores several of their attributes without a word."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.graph.operators.attributes import choose
from leantensor.graph.operators.registry import operator
from leantensor.graph.operators.standard import activations as functions
from leantensor.program.error_models import summing
from leantensor.program.hard_cases import FAR_BELOW, SINGLE, UNEQUAL_LENGTHS
from leantensor.program.manner import product

Activation: TypeAlias = Callable[[Array], Array]
States: TypeAlias = tuple[Array, ...]
Step: TypeAlias = Callable[[int, Array, States], States]
"""From a direction's index, the projected input and the states, to the next states."""

# Each step adds its own roundings, whose sum a slow gate keeps.
RECURRENT = summing(
    lambda call: sum(call.inputs[0].shape),
    typical=32,
    sums=False,
    near_one=True,
    hard=(UNEQUAL_LENGTHS, SINGLE, FAR_BELOW),
)

# Each with the parameters that it consumes, and their defaults.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "relu": (functions.relu, {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (functions.sigmoid, {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (functions.thresholded_relu, {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (functions.elu, {"alpha": 1.0}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    supply = {"alpha": iter(alphas), "beta": iter(betas)}
    bound: list[Activation] = []
    for name in names:
        function, defaults = choose("an activation", name.lower(), **_ACTIVATIONS)
        parameters = {key: next(supply[key], default) for key, default in defaults.items()}
        bound.append(functools.partial(function, **parameters))
    return bound


def _clipped(x: Array, limit: float | None) -> Array:
    return x if limit is None else np.clip(x, -limit, limit)


def _biases(bias: Array | None, weights: Array) -> tuple[Array, Array]:
    """The input's and the recurrence's bias, each (direction, gates)."""
    directions, gates = weights.shape[:2]
    both = np.zeros((directions, 2 * gates), weights.dtype) if bias is None else bias
    return both[:, :gates], both[:, gates:]


def _unroll(
    step: Step,
    x: Array,
    weights: Array,
    bias: Array,
    lengths: Array | None,
    initial: Sequence[Array | None],
    *,
    direction: str,
    hidden_size: int,
    layout: int,
) -> tuple[Array, ...]:
    """Every hidden state, then the last value of each state."""
    if layout:
        x = x.swapaxes(0, 1)
        initial = [None if state is None else state.swapaxes(0, 1) for state in initial]
    strides = choose("direction", direction, forward=(1,), reverse=(-1,), bidirectional=(1, -1))
    duration, batch = x.shape[:2]
    shape = (len(strides), batch, hidden_size)
    history = np.zeros((duration, *shape), x.dtype)
    finals = [np.zeros(shape, x.dtype) if state is None else state.copy() for state in initial]
    for index, stride in enumerate(strides):
        projected = product(x, weights[index].T) + bias[index]
        states = tuple(final[index] for final in finals)
        for time in range(duration)[::stride]:
            active = slice(None) if lengths is None else time < lengths
            for state, value in zip(states, step(index, projected[time], states), strict=True):
                state[active] = value[active]
            history[time, index, active] = states[0][active]
    if layout:
        return history.transpose(2, 0, 1, 3), *(final.swapaxes(0, 1) for final in finals)
    return history, *finals


@operator("RNN", RECURRENT, since=7)
def rnn(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_hidden: Array | None = None,
    *,
    activations: Sequence[str],
    direction: str,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Array, ...]:
    activate = _activations(activations, activation_alpha, activation_beta)

    def step(index: int, projected: Array, states: States) -> States:
        return (
            activate[index](_clipped(projected + product(states[0], recurrence[index].T), clip)),
        )

    return _unroll(
        step,
        x,
        weights,
        np.add(*_biases(bias, weights)),
        lengths,
        [initial_hidden],
        direction=direction,
        hidden_size=hidden_size or recurrence.shape[-1],
        layout=layout,
    )


@operator("GRU", RECURRENT, since=7)
def gru(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_hidden: Array | None = None,
    *,
    direction: str,
    linear_before_reset: int,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh") * 2,
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Array, ...]:
    activate = _activations(activations, activation_alpha, activation_beta)
    input_bias, recurrent_bias = _biases(bias, weights)
    size = hidden_size or recurrence.shape[-1]
    gates, candidate = slice(2 * size), slice(2 * size, None)

    def recur(index: int, hidden: Array, part: slice) -> Array:
        return np.asarray(product(hidden, recurrence[index, part].T) + recurrent_bias[index, part])

    def step(index: int, projected: Array, states: States) -> States:
        (hidden,) = states
        f, g = activate[2 * index : 2 * index + 2]
        opened = f(_clipped(projected[:, gates] + recur(index, hidden, gates), clip))
        update, reset = np.split(opened, 2, axis=1)
        if linear_before_reset:
            memory = reset * recur(index, hidden, candidate)
        else:
            memory = recur(index, reset * hidden, candidate)
        proposed = g(_clipped(projected[:, candidate] + memory, clip))
        return ((1 - update) * proposed + update * hidden,)

    return _unroll(
        step,
        x,
        weights,
        input_bias,
        lengths,
        [initial_hidden],
        direction=direction,
        hidden_size=size,
        layout=layout,
    )


@operator("LSTM", RECURRENT, since=7)
def lstm(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_hidden: Array | None = None,
    initial_cell: Array | None = None,
    peepholes: Array | None = None,
    *,
    direction: str,
    input_forget: int,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh") * 2,
    clip: float | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
    fed_back: Activation = np.asarray,  # what becomes of the hidden state before its product
) -> tuple[Array, ...]:
    activate = _activations(activations, activation_alpha, activation_beta)

    def step(index: int, projected: Array, states: States) -> States:
        hidden, cell = fed_back(states[0]), states[1]
        f, g, h = activate[3 * index : 3 * index + 3]
        *gates, candidate = np.split(projected + product(hidden, recurrence[index].T), 4, axis=1)

        def gate(position: int, cell: Array) -> Array:
            total = gates[position]
            if peepholes is not None:
                total = total + peepholes[index].reshape(3, -1)[position] * cell
            return f(_clipped(total, clip))

        # ONNX orders the gates input, output, forget.
        admit = gate(0, cell)
        keep = 1 - admit if input_forget else gate(2, cell)
        cell = keep * cell + admit * g(_clipped(candidate, clip))
        return gate(1, cell) * h(cell), cell

    return _unroll(
        step,
        x,
        weights,
        np.add(*_biases(bias, weights)),
        lengths,
        [initial_hidden, initial_cell],
        direction=direction,
        hidden_size=hidden_size or recurrence.shape[-1],
        layout=layout,
    )
