"""One step of an optimiser: check, compile and allocate everything, and only then write."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from leantensor.arrays.views import dtype_name
from leantensor.kernels.interrupts import uninterrupted
from leantensor.kernels.stochastic_rounding import HALF_DTYPES, key_of
from leantensor.optim._forms import Job, Run, StepOperands
from leantensor.optim._launch_plans import prepare_jobs, state_shape
from leantensor.optim._methods import Method, Options, Recipe, checked_number, rounds_at_random
from leantensor.optim._operands import Library, state_dtype

State: TypeAlias = dict[str, Any]


def parameter_name(group: Options, group_number: int, position: int) -> str:
    if position < len(group.get("param_names", ())):
        return f"parameter {group['param_names'][position]!r}"
    return f"parameter {position} of group {group_number}"


def new_state(library: Library, recipe: Recipe, parameter: Any, name: str) -> Any:
    library.check_writable(library.local(parameter), name)
    shape, dtype = state_shape(recipe, parameter), state_dtype(parameter, name)
    return library.full(parameter, shape, dtype, recipe.initial)


def take_step(
    library: Library, method: Method, groups: Sequence[Options], gradients: Sequence[Any],
    state_of: Callable[[int], Mapping[str, Any]], store: Callable[[int, State], object],
    refine: Callable[[StepOperands], StepOperands] | None = None,
) -> None:  # fmt: skip
    """Update the parameters that have a gradient, and `store` what is new in their states.

    `gradients` and the numbers given to the two functions count the parameters through all groups.
    `refine` may give the same update on other arrays, such as views of these.
    """
    numbers: list[int] = []
    step = StepOperands([], [], {}, [], [], lambda position: _name(groups, numbers[position]), {})
    news: dict[int, State] = {}
    counting: list[Job] = []
    first = 0
    for group in groups:
        parameters = group["params"]
        own = [n for n in range(first, first + len(parameters)) if gradients[n] is not None]
        chosen = parameters if len(own) == len(parameters) else [parameters[n - first] for n in own]
        first += len(parameters)
        if not own:
            continue
        start = len(numbers)
        numbers += own
        step.parameters.extend(chosen)
        is_uncounted = not (method.counts_steps or rounds_at_random(group))
        if is_uncounted and not (recipe := method.recipe(group, 1)).states:
            step.runs.append(Run(len(own), recipe, group, 1))
            continue
        tracker = _Tracker(library, method, group, step, counting)
        for position, number in enumerate(own, start):
            if new := tracker.add(position, number, state_of(number)):
                news[number] = new
        tracker.end_run()
    if not numbers:
        return
    step.values.extend(gradients if len(numbers) == first else [gradients[n] for n in numbers])
    jobs = prepare_jobs(library, refine(step) if refine else step) + counting

    def write() -> None:
        library.written(step.parameters + step.states)
        for job in jobs:
            job()
        for number, new in news.items():
            store(number, new)

    uninterrupted(write)


def _name(groups: Sequence[Options], number: int) -> str:
    group_number = 0
    while number >= len(groups[group_number]["params"]):
        number -= len(groups[group_number]["params"])
        group_number += 1
    return parameter_name(groups[group_number], group_number, number)


class _Tracker:
    """Adds a group's parameters to a step, with their states, in runs of one step count."""

    def __init__(
        self,
        library: Library,
        method: Method,
        group: Options,
        step: StepOperands,
        counting: list[Job],
    ) -> None:
        self._library, self._method, self._group = library, method, group
        self._step, self._counting = step, counting
        self._is_capturable, self._is_captured = group.get("capturable"), library.is_capturing()
        self._at_random = rounds_at_random(group)
        self._count: Any = None
        self._length = 0
        self._recipe: Recipe

    def add(self, position: int, number: int, state: Mapping[str, Any]) -> State:
        """Returns the entries that are to be replaced in the state, or added."""
        new: State = {}
        at_random = self._at_random and dtype_name(self._step.parameters[position]) in HALF_DTYPES
        if self._is_capturable and self._method.counts_steps:
            count: Any = self._count_on_device(position, state, new)
        elif self._method.counts_steps or at_random:
            count = self._counted(position, state) + 1
            new["step"] = self._library.counter(count)
        if at_random:
            is_live = hasattr(count, "long")
            self._step.keys[position] = key_of(number, count.long() if is_live else int(count))
        if not self._method.counts_steps:
            count = 2 if len(state) > ("step" in state) else 1
        if self._is_capturable or count != self._count:
            self.end_run()
            self._count, self._recipe = count, self._method.recipe(self._group, count)
        self._length += 1
        for key in self._recipe.states:
            if (array := state.get(key)) is None:
                parameter, name = self._step.parameters[position], self._step.name(position)
                array = new[key] = new_state(self._library, self._recipe, parameter, name)
            self._step.states.append(array)
        if self._is_captured:
            self._check_replay(position, new)
        return new

    def end_run(self) -> None:
        if self._length:
            self._step.runs.append(Run(self._length, self._recipe, self._group, self._count))
        self._length = 0

    def _counted(self, position: int, state: Mapping[str, Any]) -> float:
        try:
            return checked_number("'step'", state.get("step", 0))
        except (TypeError, ValueError):  # names take longer to make than a small update
            return checked_number(f"'step' of {self._step.name(position)}", state["step"])

    def _count_on_device(self, position: int, state: Mapping[str, Any], new: State) -> Any:
        parameter, counter = self._step.parameters[position], state.get("step")
        if getattr(counter, "device", None) != parameter.device:
            counted = self._library.counter(self._counted(position, state))
            counter = new["step"] = counted.to(parameter.device)
        self._counting.append(partial(counter.add_, 1))  # type: ignore[union-attr]
        return counter.double() + 1  # type: ignore[union-attr]

    def _check_replay(self, position: int, new: State) -> None:
        """A CUDA graph repeats the same launches with the same numbers."""
        if new.keys() - (set() if self._is_capturable else {"step"}):
            raise RuntimeError(
                f"{self._step.name(position)} has no state yet, and each replay would reset it; "
                "take a step before capturing"
            )
        if not self._is_capturable and position in self._step.keys:
            raise RuntimeError(
                "rounding='stochastic' draws by the step count, which a CUDA graph would freeze; "
                "use an optimiser with capturable=True"
            )
        if not self._is_capturable and self._recipe != self._method.recipe(
            self._group, self._count + 1
        ):
            raise RuntimeError(
                "this optimiser's rate changes with its step count, which a CUDA graph would "
                "freeze; pass capturable=True, or for Adagrad lr_decay=0"
            )
