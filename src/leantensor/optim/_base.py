"""Parameter groups, steps and saved state for NumPy parameters."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from itertools import count
from typing import Any, ClassVar, TypeAlias

from leantensor.arrays.dtypes import Array
from leantensor.optim._methods import Method, without_default_rounding
from leantensor.optim._operands import NUMPY, state_dtype
from leantensor.optim._saved_state import FORMAT_KEY, format_of, restore
from leantensor.optim._step import State, parameter_name, take_step

Parameters: TypeAlias = Iterable[Array] | Mapping[str, Array] | Iterable[Mapping[str, Any]]
Gradients: TypeAlias = Iterable[Any] | Mapping[str, Any]


def listed(items: Any, name: str) -> list[Any]:
    """The items of a collection or the values of a mapping. An array is not split into rows."""
    if hasattr(items, "shape") or not isinstance(items, Iterable):
        raise TypeError(f"{name} is a {type(items).__name__}; it must be a list or a dict")
    return list(items.values() if isinstance(items, Mapping) else items)


class Optimizer:
    _method: ClassVar[Method]

    def __init__(self, params: Parameters, **defaults: Any) -> None:
        self._method.recipe(defaults, 1)
        self._states: dict[int, State] = {}
        self.param_groups: list[dict[str, Any]] = []
        items = listed(params, "params")
        if not items:
            raise ValueError("params is empty; it must hold at least one array")
        if isinstance(params, Mapping):
            items = [{"params": params}]
        elif not all(isinstance(item, Mapping) for item in items):
            items = [{"params": items}]
        for group in items:
            self._add_group(group, defaults)

    def _add_group(self, given: Mapping[str, Any], defaults: dict[str, Any]) -> None:
        number = len(self.param_groups)
        if unknown := given.keys() - {"params", "name", *defaults}:
            raise ValueError(
                f"group {number} has {sorted(unknown)}; it may have params, name, "
                + ", ".join(defaults)
            )
        arrays = listed(given.get("params"), f"'params' of group {number}")
        group = {**without_default_rounding(defaults), **given, "params": arrays}
        if isinstance(given["params"], Mapping):
            group["param_names"] = list(given["params"])
        self._method.recipe(group, 1)
        for position, array in enumerate(arrays):
            name = parameter_name(group, number, position)
            NUMPY.check_writable(array, name)
            state_dtype(array, name)
        self.param_groups.append(group)

    def step(self, grads: Gradients) -> None:
        """Update the parameters in place: all of them or, if it raises for a bad input, none.

        `grads` holds an array, an `IndexedSlices` or None for each parameter, in the order of the
        groups. Named parameters also take a dict, in which a missing name means None.
        """
        gradients = self._by_name(grads) if isinstance(grads, Mapping) else listed(grads, "grads")
        expected = sum(len(group["params"]) for group in self.param_groups)
        if len(gradients) != expected:
            raise ValueError(
                f"grads has {len(gradients)} items; it must have {expected}, one for each parameter"
            )
        take_step(
            NUMPY, self._method, self.param_groups, gradients,
            lambda number: self._states.get(number, {}),
            lambda number, new: self._states.setdefault(number, {}).update(new),
        )  # fmt: skip

    def _by_name(self, grads: Mapping[str, Any]) -> list[Any]:
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        if len(set(names)) != sum(len(group["params"]) for group in self.param_groups):
            raise TypeError("grads is a dict; it must be a list unless all parameters have a name")
        if unknown := grads.keys() - set(names):
            raise ValueError(f"grads has {list(unknown)}; the parameters are {names}")
        return [grads.get(name) for name in names]

    def state_dict(self) -> dict[str, Any]:
        """The options and the state, laid out as torch does. The arrays are not copies."""
        numbers = count()
        groups = [
            deepcopy({**group, "params": [next(numbers) for _ in group["params"]]})
            for group in self.param_groups
        ]
        states = {number: dict(state) for number, state in self._states.items()}
        return {"state": states, "param_groups": groups, FORMAT_KEY: format_of(groups)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the options and a copy of the state. If it raises, nothing has changed."""
        self.param_groups, self._states = restore(
            NUMPY, self._method, self.param_groups, state_dict
        )
