"""One step of an optimiser: check, compile and allocate everything, and only then write."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from leantensor.arrays.dtypes import DType
from leantensor.arrays.extents import Extents, extent_of
from leantensor.arrays.views import dtype_name
from leantensor.kernels.cpu.update_plan import prepare_update
from leantensor.kernels.interrupts import uninterrupted
from leantensor.kernels.update_rules import ROWWISE_ADAGRAD
from leantensor.optim._chunked import update_in_blocks
from leantensor.optim._methods import Method, Options, Recipe, checked_number
from leantensor.optim._operands import Gradient, Library, state_dtype

State: TypeAlias = dict[str, Any]


def parameter_name(group: Options, group_number: int, position: int) -> str:
    if position < len(group.get("param_names", ())):
        return f"parameter {group['param_names'][position]!r}"
    return f"parameter {position} of group {group_number}"


def state_shape(recipe: Recipe, parameter: Any) -> tuple[int, ...]:
    return tuple(parameter.shape[:1] if recipe.rule == ROWWISE_ADAGRAD else parameter.shape)


def check_shape(shape: Sequence[int], expected: Sequence[int], name: str) -> None:
    if shape != expected:
        raise ValueError(f"{name} has shape {tuple(shape)}; it must be {tuple(expected)}")


def take_step(
    library: Library, method: Method, groups: Sequence[Options],
    gradients: Sequence[Any], states: Mapping[int, State],
    store: Callable[[dict[int, State]], object],
) -> None:  # fmt: skip
    """Update the parameters that have a gradient, and `store` their states.

    `gradients` and the keys of the states count the parameters through all groups.
    """
    updates, written, new_states, seen, number = [], [], {}, set(), -1
    for group_number, group in enumerate(groups):
        recipes: dict[float, Recipe] = {}
        for position, parameter in enumerate(group["params"]):
            number += 1
            if gradients[number] is None:
                continue
            name = parameter_name(group, group_number, position)
            if id(parameter) in seen:
                raise ValueError(f"{name} is listed twice; each parameter must appear once")
            seen.add(id(parameter))
            library.check_writable(parameter, name)
            dtype = state_dtype(parameter, name)
            gradient = library.gradient(gradients[number], f"the gradient of {name}")
            check_shape(gradient.shape, parameter.shape, f"the gradient of {name}")
            _check_device(gradient.values, parameter, f"the gradient of {name}")

            state = dict(states.get(number, ()))
            if method.counts_steps:
                step = checked_number(f"'step' of {name}", state.get("step", 0)) + 1
                state["step"] = library.counter(step)
            else:
                step = 2 if state else 1
            recipe = recipes.get(step) or recipes.setdefault(step, method.recipe(group, step))
            arrays = _state_arrays(library, recipe, parameter, dtype, state, name)
            if 0 not in gradient.shape:
                skip_absent = recipe.rests or bool(group["lazy"])
                updates.append((recipe, parameter, arrays, gradient, skip_absent))
            written += [parameter, *arrays]
            if state:
                new_states[number] = state
    changing, jobs = Extents(map(extent_of, written)), []
    for recipe, parameter, arrays, gradient, skip_absent in updates:
        if changing.meets(extent_of(gradient.values)):
            gradient = gradient._replace(values=library.copy(gradient.values))
        jobs.append(_prepare(library, recipe, parameter, arrays, gradient, skip_absent))

    def write() -> None:
        library.written(written)
        for job in jobs:
            job()
        store(new_states)

    uninterrupted(write)


def _check_device(array: Any, parameter: Any, name: str) -> None:
    if array.device != parameter.device:
        raise ValueError(f"{name} is on {array.device}; it must be on {parameter.device}")


def _state_arrays(
    library: Library, recipe: Recipe, parameter: Any, dtype: DType, state: State, name: str
) -> list[Any]:
    """The states that the recipe needs. Missing ones are added to `state`."""
    shape = state_shape(recipe, parameter)
    for key in recipe.states:
        array, label = state.get(key), f"{key!r} of {name}"
        if array is None:
            state[key] = library.empty(parameter, shape, dtype)
            state[key][...] = recipe.initial
            continue
        library.check_writable(array, label)
        check_shape(array.shape, shape, label)
        _check_device(array, parameter, label)
        if dtype_name(array) != dtype.type.__name__:
            raise TypeError(f"{label} has dtype {dtype_name(array)}; it must be {dtype}")
    return [state[key] for key in recipe.states]


def _prepare(
    library: Library, recipe: Recipe, parameter: Any, states: list[Any],
    gradient: Gradient, skip_absent: bool,
) -> Callable[[], None]:  # fmt: skip
    views: list[Any] = [library.for_kernel(x) for x in (parameter, gradient.values, *states)]
    if not any(view is None for view in views):
        rows = None if gradient.rows is None else library.for_kernel(gradient.rows)
        rule, coefficients = recipe.rule, recipe.coefficients
        job = prepare_update(rule, coefficients, views[0], views[2:], views[1], rows, skip_absent)
        if job:
            return job
    if prepare := library.device_kernel(parameter):
        operands = (parameter, states, gradient.values, gradient.rows)
        if job := prepare(recipe.rule, recipe.coefficients, *operands, skip_absent):
            return job
    return partial(update_in_blocks, library, recipe, parameter, states, gradient, skip_absent)
