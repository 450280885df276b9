"""Check a step's arrays and plan its launches, once for as long as their layouts stay the same."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from leantensor.arrays.dtypes import INT64, Array
from leantensor.arrays.extents import reach_of
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.devices import Route
from leantensor.kernels.cpu.overlaps import Spans
from leantensor.kernels.cpu.update import ALL_ROWS, DENSE, GIVEN_ROWS
from leantensor.kernels.cpu.update_plan import fit
from leantensor.kernels.update_rules import ROWWISE_ADAGRAD
from leantensor.optim._forms import UPDATE, Job, Jobs, StepMemory, StepOperands, Target
from leantensor.optim._methods import Recipe
from leantensor.optim._operands import Library, Watch, state_dtype

_MOST_PLANS = 32
_NO_ROWS = np.empty((0, 2), INT64)


class _LaunchPlan(NamedTuple):
    forms: list[Jobs]
    spans: Spans
    sparse_shapes: dict[int, tuple[int, ...]]


_plans: dict[object, tuple[Watch, _LaunchPlan]] = {}


def state_shape(recipe: Recipe, parameter: Any) -> tuple[int, ...]:
    return tuple(parameter.shape[:1] if recipe.rule == ROWWISE_ADAGRAD else parameter.shape)


def check_shape(shape: Sequence[int], expected: Sequence[int], name: str) -> None:
    if shape != expected:
        raise ValueError(f"{name} has shape {tuple(shape)}; it must be {tuple(expected)}")


def prepare_jobs(library: Library, step: StepOperands) -> list[Job]:
    """Functions that make the update. Whatever can be wrong with it raises here."""
    step, plan, addresses, rows = _planned(library, step)
    are_aliased, endangered = plan.spans.find_overlaps(addresses, rows)
    if are_aliased:
        check_distinct(step)
    if endangered:  # a gradient would change while it is being read
        values = list(step.values)
        for position in endangered:
            values[position] = library.copy(values[position])
        step = step._replace(values=values)
        addresses, plan = _addresses(library, step), _plan(library, step)

    memory = StepMemory(addresses, rows, are_aliased)
    jobs = [job for form in plan.forms for job in form(step, memory)]
    return [*jobs, lambda: step]  # the kernel has only addresses, so this holds the arrays


def _planned(
    library: Library, step: StepOperands
) -> tuple[StepOperands, _LaunchPlan, Array, Array]:
    """The step on arrays that a kernel may use, its plan, addresses, and `Unpacked.rows`."""
    kinds = [(x.length, x.recipe.rule, len(x.recipe.states), x.skip_absent) for x in step.runs]
    key = (step.owner or id(step.parameters[0]), *kinds, *step.keys)
    watch, plan = _plans.get(key) or (None, None)

    def if_known() -> Array | None:
        shapes = {position: x.shape for position, x in step.sparse.items()}
        return watch(_arrays(step)) if watch and plan and plan.sparse_shapes == shapes else None

    # The cheapest first: all as it was and dense; once unpacked; once checked and made plain.
    rows = _NO_ROWS
    if (addresses := if_known()) is None:
        gradients, rows = library.unpack(step.values, step.name)
        for position, gradient in gradients.items():
            step.values[position] = gradient.values
            if gradient.rows is not None:
                step.sparse[position] = gradient
        addresses = if_known()
    if addresses is None:
        check_distinct(step)
        step = _checked(library, step)
        addresses = if_known()
    if plan is None or addresses is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan, addresses = _plan(library, step), _addresses(library, step)
        _plans[key] = library.watch(_arrays(step), list(step.sparse)), plan
    return step, plan, addresses, rows


def check_distinct(step: StepOperands) -> None:
    identities = list(map(id, step.parameters))
    if len(set(identities)) < len(identities):
        twice = next(n for n, x in enumerate(identities) if identities.index(x) < n)
        raise ValueError(f"{step.name(twice)} is listed twice; each parameter must appear once")


def _arrays(step: StepOperands) -> list[Any]:
    return step.values + step.parameters + step.states


def _addresses(library: Library, step: StepOperands) -> Array:
    return np.array(list(map(library.address, _arrays(step))), INT64)


def _each_parameter(step: StepOperands) -> Iterator[tuple[int, list[int]]]:
    """Its run, and where its gradient, itself and its states stand among all arrays."""
    count, position = len(step.values), 0
    state = 2 * count
    for number, run in enumerate(step.runs):
        for _ in range(run.length):
            following = state + len(run.recipe.states)
            yield number, [position, count + position, *range(state, following)]
            position, state = position + 1, following


def _checked(library: Library, step: StepOperands) -> StepOperands:
    """The same step on arrays that a kernel may use."""
    arrays, count = _arrays(step), len(step.values)
    for number, places in _each_parameter(step):
        position, recipe = places[0], step.runs[number].recipe
        given, parameter, *states = (arrays[place] for place in places)
        name, own = step.name(position), library.local(parameter)
        library.check_writable(own, name)
        dtype, label = state_dtype(parameter, name), f"the gradient of {name}"
        gradient = step.sparse.get(position) or library.gradient(given, label)
        check_shape(gradient.shape, parameter.shape, label)
        state_dtype(gradient.values, label)
        if gradient.rows is not None and own is not parameter:
            raise TypeError(f"{label} is sparse; for a sharded parameter it must be dense")
        values = library.part_for(parameter, gradient.values, label)
        _check_device(values, own, label)
        arrays[position], arrays[places[1]] = values, own
        for key, place, state in zip(recipe.states, places[2:], states, strict=True):
            label = f"{key!r} of {name}"
            arrays[place] = library.local(state)
            library.check_writable(arrays[place], label)
            check_shape(arrays[place].shape, state_shape(recipe, own), label)
            _check_device(arrays[place], own, label)
            if dtype_name(state) != dtype.type.__name__:
                raise TypeError(f"{label} has dtype {dtype_name(state)}; it must be {dtype}")
    return step._replace(
        values=arrays[:count], parameters=arrays[count : 2 * count], states=arrays[2 * count :]
    )


def _check_device(array: Any, parameter: Any, name: str) -> None:
    if getattr(array, "device", None) != getattr(parameter, "device", None):  # NumPy 1 has none
        raise ValueError(f"{name} is on {array.device}; it must be on {parameter.device}")


def _plan(library: Library, step: StepOperands) -> _LaunchPlan:
    arrays = _arrays(step)
    described = [library.describe(array) for array in arrays]
    sparse_numbers = {position: number for number, position in enumerate(step.sparse)}
    targets: dict[Route, list[Target]] = {}
    for number, places in _each_parameter(step):
        run, shape = step.runs[number], tuple(arrays[places[1]].shape)
        if 0 in shape:
            continue
        rows = sparse_numbers.get(places[0])
        walk = DENSE if rows is None else GIVEN_ROWS if run.skip_absent else ALL_ROWS
        layouts = [described[place] for place in places]
        route, fitted = layouts[1].route, None
        if all(x.route == "cpu" for x in layouts):
            at_random = places[0] in step.keys
            fitted = fit(run.recipe.rule, walk, at_random, shape, *[x[:2] for x in layouts])
        route = "portable" if route == "cpu" and not fitted else route
        targets.setdefault(route, []).append(Target(number, places, rows, fitted))
    shapes = [(1, *x.shape[1:]) if n in step.sparse else x.shape for n, x in enumerate(arrays)]
    reaches = [
        reach_of(shape, x.strides, x.dtype.itemsize)
        for shape, x in zip(shapes, described, strict=True)
    ]
    row_steps = {position: described[position].strides[0] for position in step.sparse}
    return _LaunchPlan(
        [UPDATE.on(route)(library, own) for route, own in targets.items()],
        Spans(reaches, len(step.values), row_steps),
        {position: x.shape for position, x in step.sparse.items()},
    )
