"""Apply an update rule with array operations, a bounded block at a time.

This serves what the CPU kernel cannot: other devices, and strides that fit no table.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from leantensor.arrays.blocks import blocks
from leantensor.arrays.views import dtype_name
from leantensor.kernels.stochastic_rounding import noise_of, rounded, row_seeds
from leantensor.kernels.update_rules import ROWWISE_ADAGRAD, descent_gradient, row_rate, update
from leantensor.optim._methods import Recipe
from leantensor.optim._operands import Gradient, Library, state_dtype

_BLOCK_ELEMENTS = 2**18  # a rule holds about ten temporaries of this size


def update_in_blocks(
    library: Library, recipe: Recipe, parameter: Any, states: Sequence[Any],
    gradient: Gradient, skip_absent: bool, key: Any,
) -> None:  # fmt: skip
    """Update a parameter that is not empty. With a `key` it is rounded at random."""
    values, rows = gradient.values, gradient.rows
    if not parameter.ndim:
        parameter, values, states = parameter[None], values[None], [x[None] for x in states]
    dtype, functions, bits = state_dtype(parameter, "parameter"), library.functions, library.bits
    width = math.prod(parameter.shape[1:])
    height = max(1, _BLOCK_ELEMENTS // width)
    given_only = rows is not None and skip_absent
    visits = len(rows if given_only else parameter)

    def pieces(span: slice) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
        """Where each block lies, with its part of the parameter and of the dense gradient."""
        for columns in blocks(parameter.shape[1:], _BLOCK_ELEMENTS):
            place = (rows[span] if given_only else span, *columns)
            current = library.cast(parameter[place], dtype)
            if rows is None or given_only:
                yield place, current, library.cast(values[(span, *columns)], dtype)
                continue
            inside = slice(*(library.count_below(rows, row) for row in (span.start, span.stop)))
            slope = library.full(current, tuple(current.shape), dtype, 0)
            slope[rows[inside] - span.start] = library.cast(values[(inside, *columns)], dtype)
            yield place, current, slope

    totals, states = (states[0], ()) if recipe.rule == ROWWISE_ADAGRAD else (None, states)
    with np.errstate(all="ignore"):
        for start in range(0, visits, height):
            span, coefficients = slice(start, min(start + height, visits)), recipe.coefficients
            if totals is not None:
                squares, chosen = 0.0, rows[span] if given_only else span
                for _, current, slope in pieces(span):
                    slope = descent_gradient(current, slope, coefficients, functions)
                    squares = squares + (slope * slope).reshape(len(slope), -1).sum(1)
                lr, totals[chosen] = row_rate(
                    totals[chosen], squares / width, coefficients, functions
                )
                coefficients = coefficients._replace(lr=lr.reshape(-1, *[1] * (values.ndim - 1)))
            if key is not None:
                numbers = rows[span] if given_only else library.count_up(span, values)
                seeds, column = row_seeds(numbers[:, None] + key, bits), 0
            for place, current, slope in pieces(span):
                before = [state[place] for state in states]
                moved, after = update(recipe.rule, current, slope, before, coefficients, functions)
                if key is not None:
                    columns = slice(column, column := column + math.prod(moved.shape[1:]))
                    noise = noise_of(seeds, bits.narrowed(library.count_up(columns, values)))
                    moved = rounded(moved, noise.reshape(moved.shape), dtype_name(parameter), bits)
                parameter[place] = library.round_like(moved, parameter)
                for state, new in zip(states, after, strict=True):
                    state[place] = new
