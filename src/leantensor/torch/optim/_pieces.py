"""Cut a parameter into the runs of rows that this rank holds and that are updated alike."""

from collections.abc import Iterator
from typing import Any

import torch

from leantensor.arrays.tensors import is_sharded
from leantensor.dispatch.torch_front_end import TORCH
from leantensor.optim._forms import Run, StepOperands
from leantensor.optim._launch_plans import check_distinct, check_shape, state_shape
from leantensor.optim._methods import Method
from leantensor.torch._shards import overlap, own_rows, within
from leantensor.torch.optim._table_options import options_by_rows
from leantensor.torch.optim._tensors import TENSORS

Tensor = torch.Tensor
Piece = tuple[Run, Any, Any, list[Any], int]  # its gradient, itself, its states and first row


def cut_into_pieces(method: Method, step: StepOperands) -> StepOperands:
    """The same update, on plain views. A parameter that needs no cut stays as it is."""
    check_distinct(step)
    sources: list[int] = []
    owner = id(step.parameters[0])
    cut = StepOperands([], [], {}, [], [], lambda position: step.name(sources[position]), {}, owner)
    states, positions = iter(step.states), iter(range(len(step.values)))
    for run in step.runs:
        options = options_by_rows(run.group)
        for _, position in zip(range(run.length), positions, strict=False):
            given, parameter = step.values[position], step.parameters[position]
            whole = (
                run._replace(length=1),
                given,
                parameter,
                [next(states) for _ in run.recipe.states],
                0,
            )
            pieces: Any = [whole]
            if (parts := options.get(id(parameter))) or is_sparse_shard(parameter, given):
                parts = parts or [(range(len(parameter)), run.group)]
                pieces = _pieces(method, whole, parts, step.name(position))
            for own_run, values, piece, own_states, first in pieces:
                if position in step.keys:  # a row's noise is the same wherever it is cut
                    cut.keys[len(sources)] = step.keys[position] + first
                sources.append(position)
                cut.runs.append(own_run)
                cut.values.append(values)
                cut.parameters.append(piece)
                cut.states.extend(own_states)
    return cut


def is_sparse_shard(parameter: Any, gradient: Any) -> bool:
    return is_sharded(parameter) and gradient is not None and gradient.is_sparse


def check_own_rows(parameter: Any, rows: Tensor | None, name: str) -> None:
    """For the increasing rows of a sharded parameter's sparse gradient."""
    own = own_rows(parameter)
    if rows is None or [x.is_shard(0) for x in parameter.placements] != [True]:
        raise TypeError(f"{name} is sparse; its parameter must then be sharded by rows alone")
    if len(rows) and not (own.start <= rows[0] and rows[-1] < own.stop):
        raise IndexError(
            f"{name} has rows from {int(rows[0])} to {int(rows[-1])}; a sharded parameter's sparse "
            f"gradient must have only this rank's, in [{own.start}, {own.stop})"
        )


def _pieces(
    method: Method, whole: Piece, parts: list[tuple[range, Any]], name: str
) -> Iterator[Piece]:
    (run, given, parameter, states, _), label = whole, f"the gradient of {name}"
    own, local = own_rows(parameter), TENSORS.local(parameter).detach()
    values, rows, shape = TENSORS.gradient(given, label)
    check_shape(shape, parameter.shape, label)
    by_key = dict(zip(run.recipe.states, map(TENSORS.local, states), strict=True))
    for key, state in by_key.items():
        check_shape(state.shape, state_shape(run.recipe, local), f"{key!r} of {name}")
    if is_sparse_shard(parameter, given):
        check_own_rows(parameter, rows, label)
    parts = [(overlap(own, span), options) for span, options in parts]
    if rows is None:
        values = TENSORS.part_for(parameter, values, label)
    else:
        edges = [span.start for span, _ in parts] + [own.stop]
        edges = torch.searchsorted(rows, rows.new_tensor(edges)).tolist()
    for number, (span, options) in enumerate(parts):
        place, recipe = within(own, span), method.recipe(options, run.count)
        if rows is None:
            gradient = values[place]
        else:
            listed, size = slice(*edges[number : number + 2]), (len(span), *shape[1:])
            gradient = TORCH.sparse_rows(rows[listed] - span.start, values[listed], size)
        own_states = [by_key[key][place] for key in recipe.states]
        yield Run(1, recipe, options, run.count), gradient, local[place], own_states, span.start
