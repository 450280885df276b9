"""An ONNX graph as the subject of an audit."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leantensor.auditor.report.data import Culprit, ReportData
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.subject import Results, Rule, Step, Subject, explaining_failure
from leantensor.auditor.walk import outputs_of
from leantensor.backends.runner import Runner
from leantensor.formats.onnx.bodies import SampledBody
from leantensor.formats.onnx.reference import Reference
from leantensor.graph import declarations
from leantensor.graph.control_flow import bind_control_flow
from leantensor.graph.executor import Plan
from leantensor.graph.iterations import limiting_iterations
from leantensor.graph.pieces import cut, rename_node
from leantensor.graph.structure import Graph
from leantensor.graph.weights import release_pages
from leantensor.program.errors import BackendError, LimitError
from leantensor.program.nodes import Node
from leantensor.program.values import TensorSpec, Value, Values, count_bytes

# Where a runtime has to supply values, each iteration costs it a compilation.
_MOST_BORROWED_ITERATIONS = 256


@dataclass(frozen=True)
class OnnxEvidence(Evidence):
    piece: Graph  # only the culprit's nodes
    feeds: Values
    backend: str  # the spec on which the piece gives `got`

    @property
    def size(self) -> int:
        return super().size + 2 * count_bytes(list(self.feeds.values()))

    def files(self, culprit: Culprit, report: ReportData) -> Iterator[tuple[str, bytes]]:
        from leantensor.formats.onnx.reproducers import files_of  # slow to import

        return files_of(self, culprit, report)


@dataclass(eq=False)
class OnnxSubject(Subject):
    offers, has_names = "pieces", True

    graph: Graph
    feeds: Values
    reference: Reference
    runner: Runner
    captured_constants: frozenset[str] = frozenset()
    declared: Mapping[str, TensorSpec] = field(default_factory=dict)  # what its pieces declare
    whole: Graph | None = None  # the untouched model, if `graph` is only the branch that it takes

    def __post_init__(self) -> None:
        self.program = self.graph
        self.given = {**self.graph.weights, **self.feeds}
        self.constants = self.captured_constants.union(self.graph.weights.keys() - self.feeds)

    def start(self, node: Node, operands: list[Value], constants: frozenset[str]) -> Step:
        operator = self.reference.operator(self.graph, node)
        has_bodies = bool(self.reference.bodies(self.graph, node))
        return Step(node, operator, operands, constants, has_bodies)

    def compute(self, step: Step, inside: Rule | None = None) -> None:
        def run_on(runner: Runner) -> Results:
            return replace(self, runner=runner, declared={}).run_apart([step])[0][0]

        if not step.has_bodies:
            return self.reference.compute(step, run_on)
        with limiting_iterations():
            if inside and step.operator:
                with explaining_failure(step), suppress(LimitError):  # noise may not converge
                    step.settle(self._drive(step, lambda body: self._walker(body, step, inside))[0])
                    return None
            return self.reference.compute(step, run_on)

    def piece(
        self,
        nodes: Sequence[Node],
        values: Values,
        constants: Collection[str],
        outputs: Sequence[str] | None = None,
    ) -> "OnnxSubject":
        # As inputs, weights would take a runtime down other paths, with other numerics.
        weights = {n: values[n] for n in constants if isinstance(values.get(n), np.ndarray)}
        graph = cut(self.graph, nodes, values, outputs, constants=weights, declared=self.declared)
        feeds = {spec.name: values[spec.name] for spec in graph.inputs}
        return OnnxSubject(graph, feeds, self.reference, self.runner, declared=self.declared)

    def run(self, watched: Collection[str] = (), seconds: float = 0.0) -> list[dict[str, Value]]:
        release_pages(self.graph.weights.values())  # the runtime is about to load its own copy
        graph = self.whole or self.graph
        if watched and seconds:
            return self.runner.run_repeatedly(graph, self.feeds, watched, seconds)
        return [self.runner.run(graph, self.feeds)]

    def run_apart(self, steps: Sequence[Step], seconds: float = 0.0) -> list[list[Results]]:
        """They share one model, because compiling one costs a runtime up to 30 ms."""
        nodes, constants = [], []
        values, declared = dict[str, Value](), dict[str, TensorSpec]()
        taken: set[str] = set()  # a node in a loop comes once for each iteration
        for position, step in enumerate(steps):
            names = {name: f"{position}/{name}" for name in step.node.reads + step.node.writes}
            label = f"{step.node.name}#{position}" if step.node.name in taken else step.node.name
            taken.add(label)
            nodes.append(rename_node(step.node, reads=names, writes=names, name=label))
            values.update((names[name], value) for name, value in step.values.items())
            constants += [names[name] for name in step.constants]
            declared.update((names[n], self.declared[n]) for n in names if n in self.declared)
        piece = replace(self, declared=declared).piece(nodes, values, constants)
        return [
            [[run[name] if name else None for name in node.outputs] for node in nodes]
            for run in piece.run(piece.outputs, seconds)
        ]

    def evidence(
        self, expected: Values, got: Values | None, *, strictly: bool = False
    ) -> OnnxEvidence:
        backend = "exact" if strictly else self.runner.spec
        return OnnxEvidence(expected, got, self.graph, self.feeds, backend)

    def bodies(self, step: Step, most: int) -> Iterator[tuple[Sequence[Subject], int]]:
        with limiting_iterations():
            _, bodies = self._drive(step, lambda body: self._sampler(body, step), most)
        for body in (x for x in bodies if x.samples):
            yield [self._inside(body.graph, step, feeds) for feeds in body.samples], body.count

    def levels(self) -> Iterator[tuple[str, Subject]]:
        return ((level, replace(self, runner=runner)) for level, runner in self.runner.levels())

    def as_declared(self) -> Subject:
        return replace(self, declared=declarations.declared_types(self.graph))

    def contradictions(self, step: Step, sizes: dict[Any, int]) -> dict[str, str]:
        found = (
            (name, declarations.contradiction(self.graph.value_types[name], value, sizes))
            for name, value in (step.values | step.written).items()
            if name in self.graph.value_types and name not in self.constants
        )
        return {name: text for name, text in found if text and name in step.written}

    def undeclaring(self, names: Collection[str]) -> Subject:
        return replace(self, graph=declarations.without(self.graph, names), whole=None)

    def objection(self, step: Step) -> str | None:
        piece = self.piece([step.node], step.values, step.constants)
        return declarations.objection(piece.graph)

    def advice(self, format_name: str) -> str | None:
        usual = "on CUDA, use_tf32=0 switches that off" if format_name == "tensorfloat32" else None
        return self.runner.advice(format_name) or usual

    @property
    def is_costly(self) -> bool:
        return self.runner.is_costly

    @property
    def width(self) -> int:
        return self.runner.width

    def cancel(self) -> None:
        self.runner.cancel()
        self.reference.cancel()

    @property
    def has_hung(self) -> bool:
        return self.runner.deadline.has_passed

    def _drive(
        self, step: Step, runner_of: Callable[[Graph], Callable[[Values], Results]], most: int = 0
    ) -> tuple[Results, list[SampledBody]]:
        """Run a container on other bodies. If they are sampled, a failure only ends the run."""
        graphs = self.reference.bodies(self.graph, step.node)
        bodies = {name: SampledBody(x, runner_of(x), most or 2) for name, x in graphs.items()}
        results: Results = []
        failures = (BackendError, NotImplementedError, LookupError, ValueError, TypeError)
        with suppress(*failures if most else ()):
            results = bind_control_flow(step.node, bodies, self.graph.opsets).run(step.operands)
        return results, list(bodies.values())

    def _inside(self, body: Graph, step: Step, feeds: Values) -> "OnnxSubject":
        own = (spec.name for spec in body.inputs)
        constants = step.constants.intersection(step.node.captured).difference(own)
        return OnnxSubject(body, feeds, self.reference, self.runner, constants)

    def _walker(self, body: Graph, step: Step, rule: Rule | None) -> Callable[[Values], Results]:
        def run(feeds: Values) -> Results:
            outputs = outputs_of(self._inside(body, step, feeds), rule)
            return [outputs[name] for name in body.output_names]

        return run

    def _sampler(self, body: Graph, step: Step) -> Callable[[Values], Results]:
        with suppress(NotImplementedError, ValueError):
            plan = Plan(body)
            return lambda feeds: plan.evaluate(feeds, exact=self.reference.name != "numpy")
        walk, iterations = self._walker(body, step, None), itertools.count(1)

        def run(feeds: Values) -> Results:
            if next(iterations) == _MOST_BORROWED_ITERATIONS:
                raise ValueError("enough iterations")
            return walk(feeds)

        return run
