"""`torch.compile`, stage by stage, with the graphs that Dynamo hands over."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import convert_frame, eval_frame, pgo
from torch._dynamo.backends import registry
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from leantensor.torch.audits.eager.invocation import Modes
from leantensor.torch.audits.places import Locator
from leantensor.torch.audits.values import Copier

DYNAMO = "Dynamo"
_AOT = "AOTAutograd and its decompositions"
_BACKENDS_OPTIONS = ("backend", "mode", "options")
_MOST_KEPT_CALLS = 2  # of one graph, which may serve many layers or turns of a loop


@dataclass(eq=False)
class Captured:
    """A graph, as it was before any backend changed it."""

    module: GraphModule
    number: int
    owners: list[str | None] = field(default_factory=list)  # the module that was running
    calls: list[tuple[list[Any], Modes]] = field(default_factory=list)


class Compiler:
    def __init__(self, options: dict[str, Any]) -> None:
        allowed = list(inspect.signature(torch.compile).parameters)[1:]
        if unknown := sorted(options.keys() - allowed):
            raise TypeError(
                f"torch.compile has no option {unknown[0]!r}; it has {', '.join(allowed)}"
            )
        torch.compile(lambda: None, **copy.copy(options))  # bad options are no finding
        self.options = options
        self.backend = options.get("backend") or registry.get_default_backend()
        self.name = getattr(self.backend, "__name__", str(self.backend))

    def stages(self) -> dict[str, "Compiler"]:
        """Each includes those before it, and the last is this compiler."""
        rest = {k: x for k, x in self.options.items() if k not in _BACKENDS_OPTIONS}
        if self.backend == "eager":
            return {DYNAMO: self}
        stages = {DYNAMO: Compiler(rest | {"backend": "eager"})}
        if self.backend == "inductor":
            decomposing = Compiler(rest | {"backend": "aot_eager_decomp_partition"})
            return stages | {_AOT: decomposing, "Inductor": self}
        if isinstance(self.backend, str) and self.backend.startswith("aot_eager"):
            return stages | {_AOT: self}
        return stages | {f"the backend {self.name!r}": self}

    def compile(
        self,
        target: Callable[..., Any],
        graphs: list[Captured],
        locator: Locator,
        lower: Callable[[Captured], Any] | None = None,
    ) -> Callable[..., Any]:
        """`graphs` grows as the result runs. Each keeps the inputs of its first calls."""

        def capture(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
            graph = Captured(GraphModule(module, copy.deepcopy(module.graph)), len(graphs))
            graphs.append(graph)
            compiled = lower(graph) if lower else self.lower(module, example_inputs)

            def run(*inputs: Any) -> Any:
                if len(graph.owners) < _MOST_KEPT_CALLS:
                    graph.owners.append(locator.here().module)
                    copies = pytree.tree_map_only(Tensor, Copier(), list(inputs))
                    graph.calls.append((copies, Modes.now()))
                return compiled(*inputs)

            return run

        rest = {k: x for k, x in self.options.items() if k not in _BACKENDS_OPTIONS}
        return torch.compile(target, backend=capture, **rest)

    def lower(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        """Call the backend as `torch.compile` does."""
        mode, options, dynamic = map(self.options.get, ("mode", "options", "dynamic"))
        mode = "default" if mode is None and options is None else mode
        if self.backend == "inductor":
            wrapper: Any = torch._TorchCompileInductorWrapper(mode, options, dynamic)
        else:
            wrapper = torch._TorchCompileWrapper(self.backend, mode, options, dynamic)
        return wrapper(module, example_inputs)


@contextmanager
def compiling_afresh() -> Iterator[None]:
    """Dynamo neither falls back to eager in silence, nor remembers these runs afterwards."""

    def seen() -> list[Any]:
        return [code for x in convert_frame.input_codes.seen if (code := x())]

    in_use = {id(x) for x in seen() if eval_frame._debug_get_cache_entry_list(x)}
    sizes_seen = pgo._CODE_STATE
    pgo._CODE_STATE = None
    limits = {"recompile_limit": 2**10, "accumulated_recompile_limit": 2**12}
    try:
        with torch._dynamo.config.patch({"suppress_errors": False, **limits}):
            yield
    finally:
        pgo._CODE_STATE = sizes_seen
        for code in (x for x in seen() if id(x) not in in_use):
            torch._C._dynamo.eval_frame.reset_code(code)
