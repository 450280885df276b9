"""Run a module or a function once, and collect all that the run gives and changes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from leantensor.arrays.torch_internals import (
    below_autograd,
    devices_with_autocast,
    identity_of,
    outside_modes,
)
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, Value
from leantensor.torch.audits.eager.subject import EagerSubject
from leantensor.torch.audits.eager.tape import Tape, WatchingExits
from leantensor.torch.audits.places import run_users_code
from leantensor.torch.audits.state import State
from leantensor.torch.audits.values import Arguments, is_plain, leaves, sharing, to_array


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: dict[str, str]  # the type on each kind of device

    @classmethod
    def now(cls) -> Self:
        devices = devices_with_autocast()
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


class Gradients(NamedTuple):
    """Which gradients a run gives, where it is not to be all of them, of all outputs."""

    seeds: Mapping[str, int]  # of the random weights of each output that counts
    parts: Mapping[str, tuple[str, Callable[[Tensor], Tensor]]]  # by label: whose, and which part


class Observed(dict[str, Value]):
    """What a run gives and changes. `sharing` has what each output shares memory with."""

    def __init__(self) -> None:
        super().__init__()
        self.sharing: dict[str, list[str]] = {}
        self.plain: set[str] = set()  # the outputs that are no tensors


def of_call(at: int, name: str) -> str:
    return f"{name} in call {at + 1}" if at else name


def stem_of(name: str) -> str:
    return name.partition(" in call ")[0]


@dataclass
class Invocation:
    """Code with its arguments. Every run starts from the same state, and leaves it as it was."""

    target: Callable[..., Any]
    arguments: Arguments
    modes: Modes
    backward: bool | Gradients = False
    with_state: bool = False  # whether numbers, and changed inputs and buffers, are results too
    later: Sequence[Arguments] = ()  # of further calls, which find the state that the last one left
    also: Collection[str] = ()  # without `with_state`, those inputs and buffers that are results
    state: State = field(init=False)

    def __post_init__(self) -> None:
        self.state = State(self.target, self.arguments)

    def run(
        self, function: Callable[..., Any] | None = None, tape: Tape | None = None
    ) -> "Observed":
        """The outputs, then the inputs and buffers as they are afterwards, then the gradients.

        With a `tape`, it is the target that is recorded, or else whatever `function` puts there.
        """
        observed, earlier = Observed(), dict[str, Tensor]()
        with self.modes.entered(), self.state.preserved(), ExitStack() as recording:
            calls = [x.copied() for x in (self.arguments, *self.later)]
            inputs = [_tensors(x.named(self.target)) for x in calls]
            wanted = [self._wanted(x) if self.backward else {} for x in inputs]
            for at, each in enumerate(inputs if tape else ()):
                assert tape
                tape.inputs |= {of_call(at, path): tape.name_of(x) for path, x in each.items()}
            if tape and function is None:
                if not (self.modes.grad or self.with_state):  # then operators arrive whole
                    recording.enter_context(below_autograd())
                recording.enter_context(tape.recording())
            function = self.target if function is None else function
            for at, arguments in enumerate(calls):
                with WatchingExits(tape) if tape and not self.with_state else nullcontext():
                    outputs = dict(leaves(run_users_code(function, *arguments), "output"))
                observed.plain |= outputs.keys() - _tensors(outputs).keys()
                found = outputs = outputs if self.with_state else _tensors(outputs)
                if self.with_state:
                    held = self.held(arguments)
                    found = outputs | held | self._changed_parameters()
                    held |= {f"parameter {n}": x for n, x in self.state.parameters().items()}
                    own = {of_call(at, n): x for n, x in _tensors(outputs).items()}
                    observed.sharing |= sharing(own, held | earlier)
                    # CUDA graphs give the same memory again on purpose.
                    earlier |= {name: x for name, x in own.items() if x.device.type == "cpu"}
                elif self.also:
                    found = found | {
                        n: x for n, x in self.held(arguments).items() if n in self.also
                    }
                with self.modes._replace(autocast={}).entered():  # as users run a backward pass
                    found = found | self._gradients(outputs, wanted[at])
                for name, value in found.items():
                    observed[of_call(at, name)] = _kept(of_call(at, name), value, tape)
        return observed

    def held(self, arguments: Arguments) -> dict[str, Tensor]:
        inputs = {f"input {n}": x for n, x in _tensors(arguments.named(self.target)).items()}
        return inputs | {f"buffer {n}": x for n, x in self.state.buffers().items()}

    def named(self) -> dict[str, Any]:
        return self.arguments.named(self.target)

    def record(self, tape: Tape | None = None) -> "Recording":
        tape = tape or Tape(self.state)
        return Recording(self, tape, self.run(None, tape))

    def _wanted(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """The leaves that need a gradient. If none does, the float inputs get one."""
        own = inputs | self.state.parameters()
        found = {n: _leaf(x) for n, x in own.items() if x.requires_grad}
        if found and not isinstance(self.backward, Gradients):
            return found
        floats = ((n, x) for n, x in inputs.items() if x.is_floating_point() and n not in found)
        return found | {name: x.requires_grad_() for name, x in floats}

    def _changed_parameters(self) -> dict[str, Tensor]:
        return {
            f"parameter {name}": x
            for name, x in self.state.parameters().items()
            if is_plain(x) and identity_of(x.untyped_storage()) in self.state.changed
        }

    def _gradients(self, outputs: dict[str, Any], wanted: dict[str, Tensor]) -> dict[str, Tensor]:
        """Of a fixed random mix of the outputs. A plain sum would hide all behind a softmax."""
        chosen = self.backward if isinstance(self.backward, Gradients) else None
        seeds = chosen.seeds if chosen else {name: at for at, name in enumerate(outputs)}
        roots = {n: outputs[n] for n in seeds if getattr(outputs[n], "requires_grad", False)}
        if not (roots and wanted):
            return {}
        with outside_modes():
            draws = (
                np.random.default_rng(seeds[n]).standard_normal(x.shape) for n, x in roots.items()
            )
            weights = [
                torch.as_tensor(a).to(x.detach())
                for a, x in zip(draws, roots.values(), strict=True)
            ]
        ends = list(roots.values()), list(wanted.values()), weights
        options = {"allow_unused": True, "materialize_grads": not chosen}
        found = dict(zip(wanted, run_users_code(torch.autograd.grad, ends, options), strict=True))
        if not chosen:
            return {f"gradient of {name}": x for name, x in found.items()}
        parts = chosen.parts.items()
        return {label: part(found[x]) for label, (x, part) in parts if found.get(x) is not None}


class Recording(NamedTuple):
    invocation: Invocation
    tape: Tape
    results: Observed

    def subject(
        self,
        outputs: Sequence[str] | None = None,
        *,
        is_exact: bool = False,
        is_pruned: bool = False,
    ) -> EagerSubject:
        """If `is_pruned`, it has only the nodes that lead to its outputs."""
        specs = tuple(map(TensorSpec, self.results if outputs is None else outputs))
        program = Program(tuple(self.tape.nodes), (), specs)
        if is_pruned:
            program = Program(tuple(program.upstream(program.output_names)), (), specs)
        given = {name: to_array(x) for name, x in self.tape.given.items()}
        constants = frozenset(given.keys() - self.tape.inputs.values())
        return EagerSubject(program, given, constants, is_exact)


def _tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: x for name, x in values.items() if torch.is_tensor(x)}


def _leaf(tensor: Tensor) -> Tensor:
    """The copy of a tensor that is no leaf is a clone of one."""
    source: Any = tensor.grad_fn
    return source.next_functions[0][0].variable if source else tensor


def _kept(name: str, value: Any, tape: Tape | None) -> Value:
    if isinstance(value, Tensor) and value.layout not in (torch.strided, torch.jagged):
        value = value.to_dense()
    with outside_modes():
        if not isinstance(value, Tensor):
            value = torch.as_tensor(np.array(value))
        if tape:
            tape.mark(name, value)
        return to_array(value.detach().clone())
