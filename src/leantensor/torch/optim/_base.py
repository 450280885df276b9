"""Fits the shared step and saved state to `torch.optim.Optimizer`."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ClassVar, overload

import torch
from torch.optim.optimizer import ParamsT

from leantensor.arrays.torch_internals import has_step_hooks, is_profiling, set_grad_enabled
from leantensor.dispatch.devices import on_host
from leantensor.dispatch.torch_errors import RUNTIME, also, raising_also
from leantensor.optim._forms import StepOperands
from leantensor.optim._methods import Method, without_default_rounding
from leantensor.optim._saved_state import FORMAT_KEY, check_format, format_of, restore
from leantensor.optim._step import State, take_step
from leantensor.torch.optim._tensors import TENSORS

# These say how a step is computed, not what: saved state does not bring them along.
_IMPLEMENTATIONS = ("foreach", "fused", "capturable")
_take_step, _restore = raising_also(RUNTIME, take_step), raising_also(RUNTIME, restore)


def _is_recorded() -> bool:
    return torch.compiler.is_compiling() or bool(is_profiling())


def _refuse_unsupported(options: Mapping[str, Any]) -> None:
    if options.get("differentiable"):
        raise ValueError(
            f"differentiable={options['differentiable']!r} is not supported by leantensor's "
            "optimisers; leave it out or pass False"
        )
    if options.get("capturable") and any(map(on_host, options.get("params", ()))):
        fault = ValueError("capturable=True is for CUDA graphs, but a parameter is on the CPU")
        raise also(AssertionError, fault)


class Optimizer(torch.optim.Optimizer):
    _method: ClassVar[Method]

    def __init__(self, params: ParamsT, **defaults: Any) -> None:
        self._check_options(defaults)
        super().__init__(params, without_default_rounding(defaults))

    def _check_options(self, options: Mapping[str, Any]) -> None:
        _refuse_unsupported(options)
        self._method.recipe({**options, "capturable": False}, 1)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with options of their own, which are checked first."""
        super().add_param_group(param_group)
        added = self.param_groups.pop()
        self._check_options(added)
        self._adopt_group(added)
        self.param_groups.append(added)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """As torch's, whose wrapper costs a tenth of a small step. It runs if anyone is looking."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Any, *arguments: Any, **options: Any) -> Any:
            is_observed = has_step_hooks(self) or _is_recorded()
            return (observed if is_observed else func)(self, *arguments, **options)

        return step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's."""
        if not set_to_none or _is_recorded():
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def _adopt_group(self, group: dict[str, Any]) -> None:
        """Complete a new group, or raise."""

    def _adopt_loaded_group(self, group: dict[str, Any], number: int) -> None:
        """Complete the group that is to replace the one with this number, or raise."""

    def _before_update(
        self, parameters: list[Any], gradients: list[Any]
    ) -> Callable[[StepOperands], StepOperands] | None:
        """Gives `take_step`'s `refine`."""
        return None

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update the parameters that have a gradient: all of them or, for a bad input, none."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self) -> None:
        for group in self.param_groups:
            _refuse_unsupported(group)
        parameters = self._parameters()
        gradients = [parameter.grad for parameter in parameters]
        # `torch.no_grad` is Python, and an interrupt inside it would leave gradients off.
        was_enabled = torch.is_grad_enabled()
        try:
            set_grad_enabled(False)
            _take_step(
                TENSORS, self._method, self.param_groups, gradients,
                lambda number: self.state.get(parameters[number], {}),
                lambda number, new: self.state[parameters[number]].update(new),
                self._before_update(parameters, gradients),
            )  # fmt: skip
        finally:
            set_grad_enabled(was_enabled)

    def state_dict(self) -> dict[str, Any]:
        """The options and the state, which torch's optimiser of the same name can load."""
        return {**super().state_dict(), FORMAT_KEY: format_of(self.param_groups)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the options and a copy of the state. If it raises, nothing has changed."""
        states: dict[int, State] = {}

        # torch would round the state to the parameter's dtype. So it is taken out after the
        # caller's pre-hooks, and put in before the caller's post-hooks.
        def take_out(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups, copies = _restore(TENSORS, self._method, self.param_groups, saved)
            for number, (group, stored) in enumerate(
                zip(groups, saved["param_groups"], strict=True)
            ):
                own = self.param_groups[number]
                group.update({key: own.get(key) for key in _IMPLEMENTATIONS if key in group})
                _refuse_unsupported(group)
                self._adopt_loaded_group(group, number)
                group["params"] = stored["params"]
            states.update(copies)
            return {"state": {}, "param_groups": groups}

        def put_in(_: Any) -> None:
            parameters = self._parameters()
            self.state.update({parameters[number]: state for number, state in states.items()})

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), FORMAT_KEY: format_of(self.param_groups)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(state)
        super().__setstate__({key: x for key, x in state.items() if key != FORMAT_KEY})
