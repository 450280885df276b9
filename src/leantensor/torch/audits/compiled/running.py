"""Run a module or a function once, and collect all that the run gives and changes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from leantensor.program.values import Value
from leantensor.torch.audits.eager.tape import Tape
from leantensor.torch.audits.places import run_users_code
from leantensor.torch.audits.state import State
from leantensor.torch.audits.values import Arguments, is_plain, leaves, to_array


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: dict[str, str]  # the type on each kind of device

    @classmethod
    def now(cls) -> Self:
        devices = filter(torch.is_autocast_enabled, torch._C._autocast_supported_devices())
        types = {x: str(torch.get_autocast_dtype(x)).removeprefix("torch.") for x in devices}
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), types)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device in Modes.now().autocast.keys() - self.autocast.keys():
                stack.enter_context(torch.autocast(device, enabled=False))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, getattr(torch, dtype)))
            yield


class Program:
    """Code with its arguments. Every run starts from the same state, and leaves it as it was."""

    def __init__(
        self, target: Callable[..., Any], arguments: Arguments, modes: Modes, backward: bool
    ) -> None:
        self.target, self.arguments, self.modes, self.backward = target, arguments, modes, backward
        self.state = State(target, arguments)

    def run(self, function: Callable[..., Any], tape: Tape | None = None) -> dict[str, Value]:
        """The outputs, then the inputs and buffers as they are afterwards, then the gradients."""
        with self.modes.entered(), self.state.preserved():
            arguments = self.arguments.copied()
            inputs = {n: x for n, x in arguments.named(self.target).items() if torch.is_tensor(x)}
            wanted = self._wanted(inputs) if self.backward else {}
            recording: AbstractContextManager[None] = tape.recording() if tape else nullcontext()
            with recording:
                outputs = dict(leaves(run_users_code(function, *arguments), "output"))
                after = arguments.named(self.target).items()
                found = outputs | {f"input {n}": x for n, x in after if torch.is_tensor(x)}
                found |= {f"buffer {n}": x for n, x in self.state.buffers().items()}
                found |= self._changed_parameters()
                found |= _gradients(list(outputs.values()), wanted)
                return {name: _kept(name, x, tape) for name, x in found.items()}

    def _wanted(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The leaves that need a gradient. If none does, the float inputs get one."""
        found = {
            n: _leaf(x) for n, x in (inputs | self.state.parameters()).items() if x.requires_grad
        }
        floats = ((n, x) for n, x in inputs.items() if x.is_floating_point())
        return found or {name: x.requires_grad_() for name, x in floats}

    def _changed_parameters(self) -> dict[str, Tensor]:
        return {
            f"parameter {name}": x
            for name, x in self.state.parameters().items()
            if is_plain(x) and x.untyped_storage()._cdata in self.state.changed
        }


def _leaf(tensor: Tensor) -> Tensor:
    """The copy of a tensor that is no leaf is a clone of one."""
    source: Any = tensor.grad_fn
    return source.next_functions[0][0].variable if source else tensor


def _gradients(outputs: list[Any], wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of a fixed random mix of the outputs. A plain sum would hide all behind a softmax."""
    outputs = [x for x in outputs if torch.is_tensor(x) and x.requires_grad]
    if not (outputs and wanted):
        return {}
    rng = np.random.default_rng(0)
    with _disable_current_modes():
        weights = [torch.as_tensor(rng.standard_normal(x.shape)).to(x.detach()) for x in outputs]
    found = torch.autograd.grad(outputs, list(wanted.values()), weights, materialize_grads=True)
    return {f"gradient of {name}": x for name, x in zip(wanted, found, strict=True)}


def _kept(name: str, value: Any, tape: Tape | None) -> Value:
    if isinstance(value, Tensor) and value.layout not in (torch.strided, torch.jagged):
        value = value.to_dense()
    with _disable_current_modes():
        if not isinstance(value, Tensor):
            value = torch.as_tensor(np.asarray(value))
        if tape:
            tape.mark(name, value)
        return to_array(value.detach().clone())
