"""`torch.compile`, stage by stage, with the graphs that Dynamo hands over."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from leantensor.arrays.torch_internals import (
    backend_wrapper,
    default_backend,
    forgotten_by_dynamo,
    lowering_backward_at_once,
    never_falling_back,
    pytree,
)
from leantensor.torch.audits.compiled.safety import guarding_memory, try_in_a_child
from leantensor.torch.audits.eager.invocation import Modes
from leantensor.torch.audits.places import Locator
from leantensor.torch.audits.values import Copier, tensors_in

DYNAMO = "Dynamo"
_AOT = "AOTAutograd's decompositions or partitions"
_BACKENDS_OPTIONS = ("backend", "mode", "options")
_MOST_KEPT_CALLS = 2  # of one graph, which may serve many layers or turns of a loop


@dataclass(eq=False)
class Captured:
    """A graph, as it was before any backend changed it."""

    module: GraphModule
    number: int
    owners: list[str | None] = field(default_factory=list)  # the module that was running
    calls: list[tuple[list[Any], Modes]] = field(default_factory=list)


# From a graph, and a function that compiles it as usual, to what runs in its place.
Lowering = Callable[[Captured, Callable[[], Any]], Any]


class Compiler:
    def __init__(self, options: dict[str, Any], backward: bool = False) -> None:
        allowed = list(inspect.signature(torch.compile).parameters)[1:]
        if unknown := sorted(options.keys() - allowed):
            raise TypeError(
                f"torch.compile has no option {unknown[0]!r}; it has {', '.join(allowed)}"
            )
        torch.compile(lambda: None, **copy.copy(options))  # bad options are no finding
        self.options, self._backward = options, backward
        self.backend = options.get("backend") or default_backend()
        self._wrap = backend_wrapper(self.backend)
        self.name = getattr(self.backend, "__name__", str(self.backend))

    def stages(self) -> dict[str, "Compiler"]:
        """Each includes those before it, and the last is this compiler."""
        rest = {k: x for k, x in self.options.items() if k not in _BACKENDS_OPTIONS}
        if self.backend == "eager":
            return {DYNAMO: self}
        stages = {DYNAMO: Compiler(rest | {"backend": "eager"})}
        if self.backend == "inductor":
            decomposing = Compiler(rest | {"backend": "aot_eager_decomp_partition"})
            plain = Compiler(rest | {"backend": "aot_eager"})
            return stages | {"AOTAutograd": plain, _AOT: decomposing, "Inductor": self}
        if isinstance(self.backend, str) and self.backend.startswith("aot_eager"):
            return stages | {"AOTAutograd" if self.backend == "aot_eager" else _AOT: self}
        return stages | {f"the backend {self.name!r}": self}

    def compile(
        self,
        target: Callable[..., Any],
        graphs: list[Captured],
        locator: Locator,
        lower: Lowering | None = None,
    ) -> Callable[..., Any]:
        """`graphs` grows as the result runs. Each keeps the inputs of its first calls."""

        def capture(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            graph = Captured(GraphModule(module, copy.deepcopy(module.graph)), len(graphs))
            graphs.append(graph)
            usual = partial(self.lower, module, example_inputs)
            compiled = lower(graph, usual) if lower else usual()

            def run(*inputs: Any) -> Any:
                if len(graph.owners) < _MOST_KEPT_CALLS:
                    graph.owners.append(locator.here().module)
                    graph.calls.append((copied(inputs), Modes.now()))
                return compiled(*inputs)

            return run

        rest = {k: x for k, x in self.options.items() if k not in _BACKENDS_OPTIONS}
        return torch.compile(target, backend=capture, **rest)

    def compile_piece(self, module: GraphModule) -> Callable[..., Any]:
        if any(x.op == "get_attr" for x in module.graph.nodes):  # Dynamo cannot trace these again
            twin = GraphModule(module, module.graph.__deepcopy__())
            return lambda *inputs: self.lower(twin, inputs)(*inputs)
        return torch.compile(module, backend=self.lower, dynamic=self.options.get("dynamic"))

    def lower(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        """Call the backend as `torch.compile` does."""
        mode, options, dynamic = map(self.options.get, ("mode", "options", "dynamic"))
        mode = "default" if mode is None and options is None else mode
        wrapper = self._wrap(mode, options, dynamic)
        # The child below has no threads to compile a backward pass with.
        with lowering_backward_at_once() if self._backward else nullcontext():
            compiled, is_new = wrapper(module, example_inputs), True
        if isinstance(self.backend, str) and "eager" in self.backend:
            return compiled

        def run(*inputs: Any) -> Any:
            nonlocal is_new
            if is_new and all(x.device.type == "cpu" for x in tensors_in(inputs)):
                is_new = False
                try_in_a_child(partial(self._exercise, compiled, inputs, Modes.now()))
            return compiled(*inputs)

        return run

    def _exercise(self, compiled: Callable[..., Any], inputs: Sequence[Any], modes: Modes) -> None:
        with modes.entered():
            results = [x for x in tensors_in(compiled(*copied(inputs))) if x.requires_grad]
        if self._backward and results:
            torch.autograd.backward(results, list(map(torch.ones_like, results)))


def copied(inputs: Sequence[Any]) -> list[Any]:
    return list(pytree.tree_map_only(Tensor, Copier(), list(inputs)))


@contextmanager
def compiling_afresh() -> Iterator[None]:
    """Dynamo neither falls back to eager in silence, nor remembers these runs afterwards."""
    with forgotten_by_dynamo(), never_falling_back(), guarding_memory():
        yield
