"""The update, declared for each route. A form takes its parameters once, and then gives jobs."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.dispatch.declaration import Routine
from leantensor.kernels.cpu.update_plan import Fit, Launch, Member
from leantensor.optim._chunked import update_in_blocks
from leantensor.optim._methods import Options, Recipe
from leantensor.optim._operands import Gradient, Library

Job = Callable[[], object]


class Run(NamedTuple):
    """Neighbouring parameters that are updated alike."""

    length: int
    recipe: Recipe
    group: Options
    count: Any  # the number of the step, as `Method.recipe` took it

    @property
    def skip_absent(self) -> bool:
        return self.recipe.rests or bool(self.group["lazy"])


class StepOperands(NamedTuple):
    """The parameters that have a gradient. Lists follow their order."""

    runs: list[Run]
    values: list[Any]  # of the gradients
    sparse: dict[int, Gradient]  # by position, filled in by the planning
    parameters: list[Any]
    states: list[Any]  # each parameter's, one after another
    name: Callable[[int], str]
    keys: dict[int, Any]  # by position, of those that are rounded at random
    owner: int | None = None  # finds its plan again, if its first parameter is new each time


class Target(NamedTuple):
    """One parameter of a step."""

    run: int
    places: Sequence[int]  # where its gradient, itself and its states stand among all arrays
    rows: int | None  # where its gradient's rows stand among the sparse ones
    fit: Fit | None  # for the CPU kernel


class StepMemory(NamedTuple):
    """Where a step's arrays lie."""

    addresses: Array
    rows: Array  # as in `Unpacked`
    is_shared: bool  # by two of the arrays that are written


Jobs = Callable[[StepOperands, StepMemory], list[Job]]


def _on_cpu(_: Library, targets: Sequence[Target]) -> Jobs:
    runs = {run: number for number, run in enumerate(dict.fromkeys(x.run for x in targets))}
    members = [Member(x.fit, runs[x.run], x.places, x.rows) for x in targets if x.fit]
    by_signature: dict[object, list[Member]] = {}
    for member in members:
        by_signature.setdefault(member.fit.signature, []).append(member)
    together = [Launch(group) for group in by_signature.values()]

    def jobs(step: StepOperands, memory: StepMemory) -> list[Job]:
        coefficients = np.array([step.runs[x].recipe.coefficients for x in runs], FLOAT64)
        # Parameters that share memory take turns, as they do in torch.
        launches = [Launch([x]) for x in members] if memory.is_shared else together
        return [x.prepare(memory.addresses, memory.rows, coefficients, step.keys) for x in launches]

    return jobs


def _one_by_one(kernels: str | None, library: Library, targets: Sequence[Target]) -> Jobs:
    """In blocks of array operations, unless `kernels` names a module whose kernel takes it."""
    prepare = importlib.import_module(kernels).prepare_update if kernels else lambda *_: None

    def job(step: StepOperands, target: Target) -> Job:
        run, (position, _, *rest) = step.runs[target.run], target.places
        recipe, skip_absent, key = run.recipe, run.skip_absent, step.keys.get(position)
        parameter, values = step.parameters[position], step.values[position]
        states = [step.states[x - 2 * len(step.values)] for x in rest]
        rows = None if target.rows is None else step.sparse[position].rows.reshape(-1)
        operands = (parameter, states, values, rows, skip_absent, key)
        gradient = Gradient(values, rows, tuple(parameter.shape))
        return prepare(recipe.rule, recipe.coefficients, *operands) or partial(
            update_in_blocks, library, recipe, parameter, states, gradient, skip_absent, key
        )

    return lambda step, _: [job(step, target) for target in targets]


UPDATE = Routine[Jobs](
    cpu=_on_cpu,
    gpu=partial(_one_by_one, "leantensor.kernels.gpu.update"),
    portable=partial(_one_by_one, None),
)
