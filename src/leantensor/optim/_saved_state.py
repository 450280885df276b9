"""The stored form of an optimiser: torch's `state_dict`, with a version that torch ignores."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from leantensor.dispatch.torch_errors import also
from leantensor.optim._launch_plans import check_shape, state_shape
from leantensor.optim._methods import Method, Options, Recipe, checked_number, rounds_at_random
from leantensor.optim._operands import Library, state_dtype
from leantensor.optim._step import State, parameter_name

FORMAT_KEY, FORMAT = "leantensor_format", 2
TABLE_LAYOUTS, TABLE_OPTIONS = "table_layouts", "table_options"  # in a group of tensors


def format_of(groups: Sequence[Options]) -> int:
    """The oldest that says it all: a reader of format 1 would ignore these two options."""
    return 2 if any(rounds_at_random(x) or x.get(TABLE_OPTIONS) for x in groups) else 1


def check_format(saved: Mapping[str, Any]) -> None:
    version = saved.get(FORMAT_KEY, 1)  # torch's own has none
    if version not in range(1, FORMAT + 1):
        raise ValueError(
            f"the optimiser state has format {version!r}; this version of leantensor reads "
            f"up to format {FORMAT}, so upgrade it"
        )


def restore(
    library: Library, method: Method, groups: Sequence[Options], saved: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], dict[int, State]]:
    """Each group's options, and copies of the states by parameter number. Changes nothing."""
    check_format(saved)
    if not {"state", "param_groups"} <= saved.keys():
        fault = f"state_dict has keys {list(saved)}; it needs 'state' and 'param_groups'"
        raise also(KeyError, ValueError(fault))
    found, sizes = ([len(x["params"]) for x in side] for side in (saved["param_groups"], groups))
    if found != sizes:
        raise ValueError(f"state_dict has groups of {found} parameters; they must be of {sizes}")
    all_options, states, number = [], {}, 0
    for group_number, (group, stored) in enumerate(zip(groups, saved["param_groups"], strict=True)):
        # An option that was not saved, such as `lazy` by torch, stays as it is.
        options = {**group, **deepcopy(stored), "params": group["params"]}
        if stored.get(TABLE_OPTIONS) and TABLE_LAYOUTS not in group:
            raise ValueError(
                f"group {group_number} was saved with {TABLE_OPTIONS}; it must then hold the "
                "parameters of an EmbeddingBagCollection"
            )
        recipe = method.recipe(options, 1)
        for position, key in enumerate(stored["params"]):
            name = f"the saved state of {parameter_name(group, group_number, position)}"
            # JSON turns the keys into strings, and older SGDs store a momentum of None.
            stored_state = saved["state"].get(key) or saved["state"].get(str(key), {})
            entries = {k: x for k, x in stored_state.items() if x is not None}
            if entries:
                _check_complete(method, recipe, entries, name)
                states[number] = _copy(library, recipe, group["params"][position], entries, name)
            number += 1
        all_options.append(options)
    return all_options, states


def _check_complete(method: Method, recipe: Recipe, entries: State, name: str) -> None:
    # Later states are optional, and may have been switched on since the last step.
    needed = ["step"] * method.counts_steps + list(recipe.states[:1])
    is_bare_count = not method.counts_steps and entries.keys() == {"step"}  # for the rounding
    if not (is_bare_count or entries.keys() >= set(needed)):
        raise also(
            KeyError, ValueError(f"{name} has {list(entries)}; this optimiser needs {needed}")
        )


def _copy(library: Library, recipe: Recipe, parameter: Any, entries: State, name: str) -> State:
    shape, state = state_shape(recipe, parameter), {}
    for key, value in entries.items():
        label = f"{key!r} in {name}"
        if key == "step":
            state[key] = library.counter(checked_number(label, value))
        elif key in recipe.states or getattr(value, "shape", None) == shape:
            value = library.saved_state(value, label)
            check_shape(value.shape, shape, label)
            state[key] = library.full(parameter, shape, state_dtype(parameter, name), value)
        else:
            state[key] = deepcopy(value)
    return state
