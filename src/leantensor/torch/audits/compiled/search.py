"""Compile parts of a graph: groups of its nodes, or each node on inputs of its own."""

import ast
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import fx

from leantensor.auditor.checks.groups import GroupSearch, Nodes
from leantensor.auditor.findings import Checked, Fault, Finding, Progress, culprit_of
from leantensor.auditor.numerics.deviation import Deviation, worst_of
from leantensor.auditor.report.data import Cause, NodeResult
from leantensor.program.nodes import Node
from leantensor.program.values import Values
from leantensor.torch.audits.compiled import graphs
from leantensor.torch.audits.compiled.compiler import Captured, Compiler, compiling_afresh
from leantensor.torch.audits.compiled.safety import KernelCrashError
from leantensor.torch.audits.compiled.yardstick import Yardstick, wrong_ones
from leantensor.torch.audits.eager.invocation import Invocation
from leantensor.torch.audits.eager.tape import Tape
from leantensor.torch.audits.failures import explain
from leantensor.torch.audits.reproducers import Excerpt, Script
from leantensor.torch.audits.state import State
from leantensor.torch.audits.values import Arguments, describe_tensor, tensors_in

_WINDOW_BYTES = 256 * 2**20


class _Wrong(NamedTuple):
    deviation: Deviation
    text: str
    expected: Values
    got: Values | None  # None if compiling fails
    cause: Cause = "wrong_result"


@dataclass
class GraphCall:
    """One call of one graph."""

    graph: Captured
    call: int
    nodes: list[Node]
    stages: dict[str, Compiler]  # the last is the compiler under test
    progress: Progress
    backward: bool
    failing_counts: bool
    sharing_counts: bool  # A piece has results that the whole keeps to itself.
    left_out: set[Node] = field(default_factory=set)  # random ones, and the culprits so far
    _tried: dict[object, _Wrong | str | None] = field(default_factory=dict)

    def unchecked(self) -> Iterator[Finding]:
        """Random nodes are left out of all that follows."""
        state = State(self.graph.module, Arguments(tuple(self.graph.calls[self.call][0]), {}))
        tape, random = Tape(state), set[fx.Node]()

        def note(node: fx.Node, _: Any, run: Any) -> Any:
            start, result = len(tape.nodes), run(node)
            random.update([node] * any(x.payload.operator.random for x in tape.nodes[start:]))
            return result

        with state.preserved(), tape.recording():
            graphs.Observing(self.graph, note).observe(*self.graph.calls[self.call])
        self.left_out.update(found := [x for x in self.nodes if x.payload in random])
        return (_checked(x, "unchecked", "it is random") for x in found)

    def groups(self, nodes: Nodes, is_apart: bool, is_known_wrong: bool) -> Iterator[Finding]:
        """A stage's faults are looked for with that stage, as earlier ones compile much faster."""
        count = len(self.left_out)
        for at, stage in enumerate(self.stages, start=1):
            search = _StageSearch(
                self, [x for x in nodes if x not in self.left_out], stage, is_apart
            )
            is_last = at == len(self.stages) and len(self.left_out) == count
            yield from search.groups(is_known_wrong=is_known_wrong and is_last)

    def each_node(self) -> Iterator[Finding]:
        """The outputs may hide a node's error, as an argmax does."""
        window, held = list[Node](), 0
        for node in (x for x in self.nodes if x not in self.left_out):
            if "empty" in node.op_type:  # any values are right
                yield _checked(node, "ok")
                continue
            around = (
                x.meta.get("example_value") for x in (node.payload, *node.payload.all_input_nodes)
            )
            size = sum(_hint(x.numel()) * x.itemsize for x in tensors_in(list(around)))
            if window and held + size > _WINDOW_BYTES:
                yield from self._apart(window)
                window, held = [], 0
            window, held = [*window, node], held + size
        yield from self._apart(window)

    def tried(self, nodes: Nodes, stage: str | None, is_apart: bool) -> _Wrong | str | None:
        """How they go wrong, or why they cannot be judged. By default on the last stage."""
        stage = stage or list(self.stages)[-1]
        key = stage, is_apart, frozenset(nodes)
        if nodes and key not in self._tried:
            self.progress("compiling parts of the graph", len(self._tried), len(self._tried) + 1)
            self._tried[key] = self._judge(*self.cut(nodes, is_apart), self.stages[stage], is_apart)
        return self._tried.get(key)

    def cut(self, nodes: Nodes, is_apart: bool) -> tuple[fx.GraphModule, list[Any]]:
        return graphs.cut(self.graph, self.call, {x.payload for x in nodes}, is_apart)

    def _apart(self, nodes: Nodes) -> Iterator[Finding]:
        if isinstance(self.tried(nodes, None, True), _Wrong):
            yield from self.groups(nodes, True, is_known_wrong=True)
            nodes = [x for x in nodes if x not in self.left_out]
        if (found := self.tried(nodes, None, True)) is None:
            yield from (_checked(x, "ok") for x in nodes)
        elif isinstance(found, str) and len(nodes) == 1:
            yield _checked(nodes[0], "unchecked", found)
        elif isinstance(found, str):
            for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
                yield from self._apart(half)

    def _judge(
        self, module: fx.GraphModule, inputs: list[Any], compiler: Compiler, is_apart: bool
    ) -> _Wrong | str | None:
        backward = self.backward and any(x.requires_grad for x in tensors_in(inputs))
        modes = self.graph.calls[self.call][1]
        invocation = Invocation(
            module, Arguments(tuple(inputs), {}), modes, backward, with_state=True
        )
        try:
            yardstick = Yardstick(invocation)
        except RuntimeError as error:  # such as a change in place that autograd forbids on an input
            return f"it does not run on its own: {explain(error)}"
        try:
            with compiling_afresh():
                got = invocation.run(compiler.compile_piece(module))
        except Exception as error:
            crashes = isinstance(error, KernelCrashError)
            text = str(error) if crashes else f"fails: {explain(error)}"
            cause: Cause = "crash" if crashes else "failure"
            failure = _Wrong(Deviation(math.inf, mismatch="?"), text, {}, None, cause)
            return failure if self.failing_counts else f"on its own, when compiled: {text}"
        outcomes = yardstick.judge(got, self.sharing_counts and not is_apart)
        if not (wrong := wrong_ones(outcomes)):
            return next(
                (
                    x.reason
                    for n, x in outcomes.items()
                    if x.status == "unchecked" and n.startswith("output")
                ),
                None,
            )
        deviation = worst_of(wrong.values())
        name = next(name for name, x in wrong.items() if x is deviation)
        what = {"output": "it", "input": "changed in place, an input", "gradient": "its gradient"}
        text = f"{what.get(name.replace('.', ' ').split()[0], name)} {deviation.describe()}"
        cause = "shared_memory" if name in yardstick.wrongly_shared(got) else "wrong_result"
        expected = {name: yardstick.expected.get(name)}
        return _Wrong(deviation, text, expected, {name: got.get(name)}, cause)


class _StageSearch(GroupSearch[_Wrong]):
    first_window, most_groups = 2**31, 8

    def __init__(self, owner: GraphCall, nodes: Nodes, stage: str, is_apart: bool) -> None:
        super().__init__(nodes, lambda _: True)
        self._owner, self._stage, self._is_apart = owner, stage, is_apart

    def attempt(self, nodes: Nodes, most_runs: int) -> _Wrong | None:
        found = self._owner.tried(nodes, self._stage, self._is_apart)
        return found if isinstance(found, _Wrong) else None

    def fault(self, nodes: Nodes, shown: _Wrong) -> Fault | None:
        owner, compiler = self._owner, self._owner.stages[self._stage]
        if not isinstance(owner.tried(nodes, None, self._is_apart), _Wrong):
            return None  # The last stage does not use what went wrong.
        owner.left_out.update(nodes)
        module, inputs = owner.cut(nodes, self._is_apart)
        results = [nodes[-1].payload.meta.get("example_value")]
        sides = (", ".join(map(describe_tensor, tensors_in(x))) for x in (inputs, results))
        # The node whose result goes wrong is the last. It leads, unless it only stores that.
        modules = [x.place.module for x in nodes]
        lead = max(reversed(nodes), key=lambda x: modules.count(x.place.module))
        culprit = culprit_of(
            nodes,
            "compile",
            shown.cause,
            shapes=" -> ".join(filter(None, sides)),
            error=shown.deviation.error,
            message=f"the fault enters in {self._stage}: {shown.text}",
            reference_source="torch",
            **lead.place._asdict(),
        )
        types = graphs.aten_types(owner.graph, owner.call, [x.payload for x in nodes])
        options = {k: x for k, x in compiler.options.items() if _is_literal(x)}
        settings = owner.graph.calls[owner.call][1]._asdict() | {
            "options": options,
            "left_out": sorted(compiler.options.keys() - options.keys()),
            "backward": owner.backward,
            "sharing": shown.cause == "shared_memory",
        }
        functions = {"inputs": Excerpt(module.graph, inputs)}
        script = Script(shown.expected, shown.got, "compile.py.jinja", functions.copy, settings)
        return Fault(replace(culprit, op_types=types), script)


def _checked(node: Node, status: str, reason: str | None = None) -> Checked:
    shapes = graphs.shapes_of(node.payload)
    return Checked(
        NodeResult(
            name=node.name, op_type=node.op_type, status=status, shapes=shapes, reason=reason
        )
    )


def _hint(size: Any) -> int:
    """Asking a symbolic size for its value would add a guard, or fail."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def _is_literal(value: object) -> bool:
    try:
        return bool(ast.literal_eval(ascii(value)) == value)
    except (ValueError, SyntaxError):
        return False
