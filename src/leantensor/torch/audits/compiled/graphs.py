"""Dynamo's graphs: what each node is, where it comes from, and pieces that run on their own."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, fx

from leantensor.arrays.torch_internals import (
    HigherOrderOperator,
    TorchDispatchMode,
    below_autograd,
    pytree,
)
from leantensor.program.nodes import Node, Place
from leantensor.torch.audits.compiled.compiler import Captured, copied
from leantensor.torch.audits.eager.invocation import Modes
from leantensor.torch.audits.places import Locator, best_source, lines_in
from leantensor.torch.audits.values import Copier, describe_tensor, tensors_in

_SWITCH = re.compile(r"_(enter|exit)_(autocast|inference_mode)|_set_grad_enabled")
_PATH_NOISE = re.compile(r"^(getattr\()*[LG]\[|\._modules|\.__wrapped__|\.cell_contents")


def is_switch(node: fx.Node) -> bool:
    """It turns autocast or gradients on or off, so every piece keeps it."""
    return bool(_SWITCH.fullmatch(getattr(node.target, "__name__", "")))


def name_of(graph: Captured, node: fx.Node) -> str:
    return f"graph{graph.number}/{node.name}" if graph.number else node.name


def plain_type(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def nodes_of(graph: Captured, call: int, locator: Locator) -> list[Node]:
    """Those that do work. The payload is FX's node."""
    found = []
    for node in (
        x for x in graph.module.graph.nodes if x.op.startswith("call_") and not is_switch(x)
    ):
        name, reads = name_of(graph, node), tuple(name_of(graph, x) for x in node.all_input_nodes)
        place = place_of(node, graph.owners[call], locator)
        found.append(Node(name, plain_type(node), reads, (name,), place=place, payload=node))
    return found


def shapes_of(node: fx.Node) -> str:
    def describe(nodes: Sequence[fx.Node]) -> str:
        values = [x.meta.get("example_value") for x in nodes]
        return ", ".join(map(describe_tensor, tensors_in(values)))

    return f"{describe(node.all_input_nodes)} -> {describe([node])}".strip()


def place_of(node: fx.Node, owner: str | None, locator: Locator) -> Place:
    """Dynamo spells a path from a local variable of the frame in which the graph starts."""
    source = best_source(lines_in(node.meta.get("stack_trace") or ""))
    for path, _ in reversed((node.meta.get("nn_module_stack") or {}).values()):
        parts = re.findall(r"\w+", _PATH_NOISE.sub(" ", path))
        for guess in ([owner, *parts[1:]], parts, *(parts[n:] for n in range(1, len(parts)))):
            if (module := ".".join(filter(None, guess))) in locator.modules:
                return Place(module, source)
    return Place(owner, source)


class Observing(fx.Interpreter):
    """Runs a graph on copies of its inputs, and lets `around` run each node."""

    def __init__(self, graph: Captured, around: Callable[[fx.Node, Any, Any], Any]) -> None:
        super().__init__(graph.module)
        self._around, self.extra_traceback = around, False

    def run_node(self, n: fx.Node) -> Any:
        return self._around(n, self.env, super().run_node)

    def observe(self, inputs: list[Any], modes: Modes) -> None:
        with modes.entered():
            self.run(*copied(inputs))


def cut(
    graph: Captured, call: int, nodes: Collection[fx.Node], is_apart: bool
) -> tuple[fx.GraphModule, list[Any]]:
    """A piece with its inputs, which hold what they held when the first of its nodes read them.

    If `is_apart`, each node has inputs of its own, and each result is an output.
    """
    whole, switches = graph.module.graph.nodes, set(filter(is_switch, graph.module.graph.nodes))
    kept = {*nodes, *switches}
    fixed = switches | {x for node in kept for x in node.all_input_nodes if x.op == "get_attr"}
    kept |= fixed
    values: dict[object, Any] = {}
    copier = Copier()

    def key(source: fx.Node, reader: fx.Node) -> object:
        return source if source in fixed or not is_apart else (source, reader)

    def take_inputs(node: fx.Node, known: dict[fx.Node, Any], run: Any) -> Any:
        copy = Copier() if is_apart else copier
        for source in node.all_input_nodes if node in kept else ():
            if key(source, node) not in kept and key(source, node) not in values:
                values[key(source, node)] = pytree.tree_map_only(Tensor, copy, known[source])
        return run(node)

    Observing(graph, take_inputs).observe(*graph.calls[call])
    piece = fx.Graph()
    copies = {source: piece.placeholder(f"input_{at}") for at, source in enumerate(values)}
    for node in (x for x in whole if x in kept):
        copies[node] = piece.node_copy(node, lambda x: copies[key(x, node)])  # noqa: B023
    piece.output(
        tuple(copies[x] for x in whole if x in nodes and (is_apart or not kept >= x.users.keys()))
    )
    return fx.GraphModule(graph.module, piece), list(values.values())


class _Naming(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.called: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.called.append(str(func))
        return func(*args, **kwargs or {})


def aten_types(graph: Captured, call: int, nodes: Sequence[fx.Node]) -> list[str]:
    """The operator that each node ends in, as `torch.export` would name it."""
    found = {node: plain_type(node) for node in nodes}

    def name(node: fx.Node, _: Any, run: Any) -> Any:
        if node not in found or isinstance(node.target, HigherOrderOperator):
            return run(node)
        with below_autograd(), _Naming() as listing:
            result = run(node)
        found[node] = listing.called[-1] if listing.called else found[node]
        return result

    with suppress(RuntimeError):
        Observing(graph, name).observe(*graph.calls[call])
    return list(found.values())
