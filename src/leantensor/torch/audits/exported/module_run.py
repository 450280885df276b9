"""The module's own run, which is the original that the graph is held to."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from leantensor.auditor.checks.conversion.original import Original
from leantensor.auditor.walk import downstream, upstream
from leantensor.program.error_models import Arithmetic
from leantensor.torch.audits.eager.subject import EagerSubject
from leantensor.torch.audits.eager.tape import Escape, Operation, Tape, WatchingExits
from leantensor.torch.audits.places import run_users_code
from leantensor.torch.audits.state import State
from leantensor.torch.audits.values import Arguments, leaves, to_array


class ModuleRun:
    def __init__(self, module: torch.nn.Module, arguments: Arguments, state: State) -> None:
        self.module, self.arguments = module, arguments
        self.tape = tape = Tape(state)
        copies = arguments.copied()
        tensors = {n: x for n, x in copies.named(module).items() if isinstance(x, Tensor)}
        # The tape's names, by the path in the arguments and in the result.
        self.inputs = {path: tape.name_of(x) for path, x in tensors.items()}
        # Below autograd, operators arrive whole, as the exporters see them.
        with (
            state.preserved(),
            torch.no_grad(),
            torch._C._AutoDispatchBelowAutograd(),
            tape.recording(),
        ):
            with WatchingExits(tape):
                result = run_users_code(module, *copies)
            results = {n: x for n, x in leaves(result, "output") if isinstance(x, Tensor)}
            self.outputs = {path: tape.name_of(x) for path, x in results.items()}
            with _disable_current_modes():
                self.results = {path: to_array(x.clone()) for path, x in results.items()}
        self.operations = tape.operations
        self.positions = {
            name: at for at, x in enumerate(tape.operations) for name in x.node.writes
        }

    @cached_property
    def subject(self) -> EagerSubject:
        outputs = list(self.outputs.values())
        return EagerSubject.of(self.tape, outputs, self.inputs.values(), is_exact=False)

    @cached_property
    def original(self) -> Original:
        return Original(self.subject)

    @cached_property
    def varying(self) -> set[str]:
        """The tensors that depend on an input."""
        inputs = set(self.inputs.values())
        readers = {x.node.name for x in self.operations if not inputs.isdisjoint(x.node.reads)}
        return inputs | downstream([x.node for x in self.operations], readers)

    @property
    def escapes(self) -> list[Escape]:
        return [x for x in self.tape.escapes if not self.varying.isdisjoint(x.reads)]

    def writer(self, name: str) -> Operation | None:
        return self.operations[self.positions[name]] if name in self.positions else None

    def behind(self, name: str, known: Iterable[str]) -> list[Operation]:
        """The operations that it takes to compute a tensor from those `known`."""
        nodes = upstream(self.subject.nodes, [name], set(known))
        return [self.subject.operations[x] for x in nodes]

    def twins(self, name: str) -> list[str]:
        """All tensors with its values, in running order."""
        value = self.original.value(name)
        near = self.original.nearest(value, 0)
        return [x for x in near if np.array_equal(self.original.value(x), value)]


def does_work(operation: Operation) -> bool:
    """Whether it is more than another view or a copy."""
    call = operation.call
    return bool(call) and (
        operation.operator.arithmetic is not Arithmetic.MOVES
        or not (getattr(call and call.target, "is_view", False) or "clone" in operation.node.name)
    )
