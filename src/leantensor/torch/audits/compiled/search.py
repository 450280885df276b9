"""Shrink a graph that compiles wrongly to the smallest groups of its nodes that do."""

import ast
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from leantensor.auditor.findings import Checked, Fault, Finding, Progress, Remark
from leantensor.auditor.minimise import minimise
from leantensor.auditor.numerics.deviation import Deviation, worst_of
from leantensor.auditor.report.data import Culprit, NodeResult
from leantensor.program.values import Values
from leantensor.torch.audits.compiled import graphs
from leantensor.torch.audits.compiled.compiler import Captured, Compiler, compiling_afresh
from leantensor.torch.audits.compiled.judging import Standard, wrong_ones
from leantensor.torch.audits.compiled.running import Program
from leantensor.torch.audits.eager.tape import Tape
from leantensor.torch.audits.failures import explain
from leantensor.torch.audits.places import Locator
from leantensor.torch.audits.reproducers import Script, TorchEvidence
from leantensor.torch.audits.state import State
from leantensor.torch.audits.values import Arguments, describe_tensor, tensors_in

Nodes = Sequence[fx.Node]

_MOST_GROUPS = 8


class _Wrong(NamedTuple):
    deviation: Deviation
    text: str
    expected: Values
    got: Values | None


class GraphSearch:
    """In one call of one graph."""

    def __init__(
        self,
        graph: Captured,
        call: int,
        locator: Locator,
        progress: Progress,
        *,
        backward: bool,
        failing_counts: bool,
    ) -> None:
        self._graph, self._call, self._locator, self._progress = graph, call, locator, progress
        self._backward, self._failing_counts = backward, failing_counts
        self._modes = graph.calls[call][1]
        self._tried: dict[tuple[Compiler, frozenset[fx.Node]], _Wrong | None] = {}
        self.random = self._random_nodes()
        self.left = [x for x in graphs.working_nodes(graph) if x not in self.random]

    def groups(self, stages: dict[str, Compiler], is_known_wrong: bool) -> Iterator[Finding]:
        """A stage's faults are looked for with that stage, as earlier ones compile much faster."""
        for node in self.random:
            name, op_type = graphs.name_of(self._graph, node), graphs.plain_type(node)
            yield Checked(
                NodeResult(name=name, op_type=op_type, status="unchecked", reason="it is random")
            )
        found, final = 0, next(reversed(stages.values()), None)
        for stage, compiler in stages.items():

            def fails(nodes: Nodes, compiler: Compiler = compiler) -> _Wrong | None:
                return self._try(nodes, compiler)

            while (is_known_wrong and compiler is final and not found) or fails(self.left):
                group = self._shrink(fails)
                if not (wrong := fails(group)):
                    break
                self.left = [x for x in self.left if x not in group]
                if self._try(
                    group, final or compiler
                ):  # the last stage may not use what went wrong
                    yield self._fault(group, wrong, stage, compiler)
                    found += 1
                if found == _MOST_GROUPS:
                    yield Remark(f"The search of one graph stopped at {_MOST_GROUPS} culprits.")
                    return

    def _shrink(self, fails: Any) -> Nodes:
        """Whole modules go first, since what is fused wrongly mostly lies within one."""
        owner = self._graph.owners[self._call]
        parts: dict[str | None, list[fx.Node]] = {}
        for node in self.left:
            parts.setdefault(graphs.place_of(node, owner, self._locator).module, []).append(node)

        def nodes_of(chosen: Sequence[list[fx.Node]]) -> Nodes:
            members = {node for part in chosen for node in part}
            return [node for node in self.left if node in members]

        guilty = minimise(list(parts.values()), lambda rest: fails(nodes_of(rest)))
        return minimise(nodes_of(guilty), fails)

    def _try(self, nodes: Nodes, compiler: Compiler) -> _Wrong | None:
        key = compiler, frozenset(nodes)
        if nodes and key not in self._tried:
            self._progress("compiling parts of the graph", len(self._tried), len(self._tried) + 1)
            self._tried[key] = self._judge(graphs.cut(self._graph, self._call, key[1]), compiler)
        return self._tried.get(key)

    def _judge(self, piece: graphs.Piece, compiler: Compiler) -> _Wrong | None:
        arguments = Arguments(tuple(piece.inputs), {})
        wants_gradient = any(x.requires_grad for x in tensors_in(piece.inputs))
        program = Program(piece.module, arguments, self._modes, self._backward and wants_gradient)
        try:
            standard = Standard(program)
        except RuntimeError:  # such as a change in place that autograd forbids on an input
            return None
        try:
            with compiling_afresh():
                got = program.run(self._compile(piece.module, compiler))
        except Exception as error:
            failure = _Wrong(
                Deviation(math.inf, mismatch="?"), f"fails: {explain(error)}", {}, None
            )
            return failure if self._failing_counts else None
        if not (wrong := wrong_ones(standard.judge(got))):
            return None
        deviation = worst_of(wrong.values())
        name = next(name for name, x in wrong.items() if x is deviation)
        what = {"output": "it", "input": "changed in place, an input", "gradient": "its gradient"}
        text = f"{what.get(name.replace('.', ' ').split()[0], name)} {deviation.describe()}"
        return _Wrong(deviation, text, {name: standard.expected[name]}, {name: got.get(name)})

    @staticmethod
    def _compile(module: fx.GraphModule, compiler: Compiler) -> Any:
        if any(x.op == "get_attr" for x in module.graph.nodes):  # Dynamo cannot trace these again
            twin = fx.GraphModule(module, module.graph.__deepcopy__())
            return lambda *inputs: compiler.lower(twin, inputs)(*inputs)
        options: dict[str, Any] = {**compiler.options, "fullgraph": False}
        return torch.compile(module, **options)

    def _random_nodes(self) -> list[fx.Node]:
        found: list[fx.Node] = []
        state = State(self._graph.module, Arguments(tuple(self._graph.calls[self._call][0]), {}))
        tape = Tape(state)

        def note(node: fx.Node, _: Any, run: Any) -> Any:
            start, result = len(tape.operations), run(node)
            found.extend([node] * any(x.is_random for x in tape.operations[start:]))
            return result

        with state.preserved(), tape.recording():
            graphs.Observing(self._graph, note).observe(*self._graph.calls[self._call])
        return found

    def _fault(self, group: Nodes, wrong: _Wrong, stage: str, compiler: Compiler) -> Fault:
        graph, piece = self._graph, graphs.cut(self._graph, self._call, group)
        # The node whose result goes wrong is the last. It leads, unless it only stores that.
        place = graphs.place_of(_leading(group), graph.owners[self._call], self._locator)
        results = [x.meta.get("example_value") for x in group[-1:]]
        sides = (", ".join(map(describe_tensor, tensors_in(x))) for x in (piece.inputs, results))
        culprit = Culprit(
            nodes=[graphs.name_of(graph, x) for x in group],
            kind="compile",
            op_types=graphs.aten_types(graph, self._call, group),
            shapes=" -> ".join(filter(None, sides)),
            error=wrong.deviation.error,
            message=f"the fault enters in {stage}: {wrong.text}",
            reference_source="torch",
            module=place.module,
            source=place.source,
        )
        options = {k: x for k, x in compiler.options.items() if _is_literal(x)}
        settings = self._modes._asdict() | {
            "options": options,
            "left_out": sorted(compiler.options.keys() - options.keys()),
            "backward": self._backward,
        }
        script = Script("compile.py.jinja", piece.module.graph, piece.inputs, settings)
        return Fault(culprit, TorchEvidence.of(wrong.expected, wrong.got, script))


def _leading(group: Nodes) -> fx.Node:
    """The last node of the module that has most of them."""

    def module(node: fx.Node) -> object:
        return list(node.meta.get("nn_module_stack") or ())[-1:]

    modules = [module(x) for x in group]
    return max(reversed(group), key=lambda x: modules.count(module(x)))


def _is_literal(value: object) -> bool:
    try:
        return bool(ast.literal_eval(ascii(value)) == value)
    except (ValueError, SyntaxError):
        return False
