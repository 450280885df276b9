"""The steps inside a control-flow node, for a sample of its iterations."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from leantensor.auditor.body_rounding import load_bodies
from leantensor.auditor.reference import Reference, Step, Walk
from leantensor.graph.control_flow import bind_control_flow
from leantensor.graph.errors import BackendError
from leantensor.graph.executor import Plan
from leantensor.graph.operators import Operator
from leantensor.graph.structure import Graph, Value

# Where a runtime has to supply values, each iteration costs it a compilation.
_MOST_BORROWED_ITERATIONS = 256
_FAILURES = (BackendError, NotImplementedError, LookupError, ValueError, TypeError, AttributeError)


def inner_steps(
    reference: Reference, graph: Graph, step: Step, most_iterations: int
) -> Iterator[tuple[Graph, Iterator[Step]]]:
    """Each body with its steps, whose nodes are named `container/attribute/node`."""
    bodies = {
        name: _SampledBody(reference, _scoped(body, f"{step.node.name}/{name}"), most_iterations)
        for name, body in load_bodies(graph, step.node).items()
    }
    with suppress(*_FAILURES):  # the iterations before a failure can still be checked
        bind_control_flow(step.node, bodies, graph.opsets).run(step.operands)
    for body in bodies.values():
        yield body.graph, body.steps(step.constants.intersection(step.node.captured))


def _scoped(body: Graph, scope: str) -> Graph:
    return replace(body, nodes=tuple(replace(x, name=f"{scope}/{x.name}") for x in body.nodes))


class _SampledBody:
    """Keeps the inputs of evenly spaced iterations, the first and last among them."""

    operators: tuple[Operator, ...] = ()

    def __init__(self, reference: Reference, graph: Graph, most: int) -> None:
        self.graph = graph
        self._reference, self._most = reference, most
        self._samples: list[Mapping[str, Value]] = []
        self._last: list[Mapping[str, Value]] = []
        self._count, self._stride = 0, 1
        self._plan: Plan | None = None
        with suppress(NotImplementedError, ValueError):
            self._plan = Plan(graph)

    def evaluate(self, feeds: Mapping[str, Value], exact: bool) -> list[Value]:
        self._keep(feeds)
        if self._plan:
            return self._plan.evaluate(feeds, exact=self._reference.name != "numpy")
        if self._count == _MOST_BORROWED_ITERATIONS:
            raise ValueError("enough iterations")
        walk = self._reference.walk(self.graph, feeds)
        for _ in walk:
            pass
        return [walk.live[name] for name in self.graph.output_names]

    def steps(self, constants: frozenset[str]) -> Iterator[Step]:
        constants = constants.difference(spec.name for spec in self.graph.inputs)
        for feeds in self._samples + self._last:
            yield from Walk(self._reference, self.graph, feeds, constants)

    def _keep(self, feeds: Mapping[str, Value]) -> None:
        if self._count % self._stride == 0 and len(self._samples) == self._most:
            self._samples, self._stride = self._samples[::2], self._stride * 2
        if self._count % self._stride == 0:
            self._samples.append(feeds)
            self._last = []
        else:
            self._last = [feeds]
        self._count += 1
