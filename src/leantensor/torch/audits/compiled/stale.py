"""Find the operation that goes on using what it was given in an earlier call."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import fx

from leantensor.auditor.findings import Fault, culprit_of
from leantensor.auditor.numerics.deviation import furthest
from leantensor.program.nodes import Node
from leantensor.torch.audits.compiled import graphs
from leantensor.torch.audits.compiled.compiler import Captured, Compiler, compiling_afresh, copied
from leantensor.torch.audits.eager.invocation import Invocation, Modes
from leantensor.torch.audits.values import tensors_in, to_array

_MOST_TRIALS, _GAIN = 256, 16


class _GraphRun(NamedTuple):
    graph: Captured
    inputs: list[Any]
    modes: Modes
    got: list[Any]

    def error(self, around: Callable[..., Any] = lambda node, _, run: run(node)) -> float:
        """Of the compiled results, against the graph's own when `around` runs each node."""
        try:
            with self.modes.entered():
                right = graphs.Observing(self.graph, around).run(*copied(self.inputs))
        except RuntimeError:
            return math.inf
        return furthest(self.got, _arrays(right)).error


def blame_earlier_call(invocation: Invocation, compiler: Compiler, text: str) -> Fault | None:
    """For graphs that are right when compiled afresh. `text` says what goes wrong."""
    runs, locator = list[_GraphRun](), invocation.state.locator

    def lower(graph: Captured, usual: Callable[[], Any]) -> Any:
        def run(compiled: Any, *inputs: Any) -> Any:
            before, result = copied(inputs), compiled(*inputs)
            runs.append(_GraphRun(graph, before, Modes.now(), _arrays(result)))
            return result

        return partial(run, usual())

    with compiling_afresh():
        invocation.run(compiler.compile(invocation.target, [], locator, lower))
    # Dynamo may trace the same graph again, and get the earlier kernel from a cache.
    firsts = {x.graph.module.code: x for x in reversed(runs)}
    later = [x for x in runs if x is not firsts[x.graph.module.code]]
    with invocation.state.preserved():
        errors = [x.error() for x in later]
        if not any(errors):
            return None
        worst = later[errors.index(max(errors))]
        nodes = graphs.nodes_of(worst.graph, 0, locator)
        stale = _stale_node(worst, firsts[worst.graph.module.code], nodes, max(errors))
    how = "goes on using a value from an earlier call" if stale else "is right only at first"
    culprit = culprit_of(
        [stale] if stale else nodes,
        "compile",
        "stale_value",
        shapes=graphs.shapes_of((stale or nodes[0]).payload),
        error=max(errors),
        message=f"once compiled, it {how}: {text}",
    )
    types = graphs.aten_types(worst.graph, 0, [x.payload for x in ([stale] if stale else nodes)])
    return Fault(replace(culprit, op_types=types), None)


def _stale_node(run: _GraphRun, earlier: _GraphRun, nodes: list[Node], error: float) -> Node | None:
    """The last one that gives the compiled results if an operand keeps its earlier value."""
    first: dict[str, Any] = {}

    def keep(node: fx.Node, _: Any, compute: Any) -> Any:
        result = compute(node)
        if node.op == "placeholder" or isinstance(result, int | float):
            first[node.name] = copied([result])[0]
        return result

    def frozen(reader: fx.Node, source: fx.Node, node: fx.Node, known: Any, compute: Any) -> Any:
        if node is not reader:
            return compute(node)
        now, known[source] = known[source], copied([first[source.name]])[0]
        result, known[source] = compute(node), now
        return result

    graphs.Observing(earlier.graph, keep).observe(earlier.inputs, earlier.modes)
    varying = {name for name, x in first.items() if not isinstance(x, torch.nn.Parameter)}
    operands = ((x, y) for x in reversed(nodes) for y in x.payload.all_input_nodes)
    for node, source in islice((x for x in operands if x[1].name in varying), _MOST_TRIALS):
        if run.error(partial(frozen, node.payload, source)) < min(error, 1) / _GAIN:
            return node
    return None


def _arrays(results: Any) -> list[Any]:
    return [to_array(x.detach().clone()) for x in tensors_in(results)]
