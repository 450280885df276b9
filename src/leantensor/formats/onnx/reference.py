"""Compute the values that a backend is held to, for the nodes of an ONNX graph."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from leantensor.auditor.subject import Results, Step, explaining_failure
from leantensor.backends.registry import is_installed
from leantensor.backends.runner import Runner
from leantensor.formats.onnx.places import with_places
from leantensor.graph.executor import bind_node
from leantensor.graph.loader import load_subgraph
from leantensor.graph.structure import Graph
from leantensor.program.errors import (
    BackendCrashError,
    BackendError,
    MissingBackendError,
    one_line,
)
from leantensor.program.nodes import Node
from leantensor.program.operator import Operator, UnsupportedOperatorError

_BUILT_IN = ("exact", "numpy")
_LAST_RESORTS = {"onnxruntime": "onnxruntime", "openvino": "openvino:precision=f32"}


class Reference:
    """Computes with `runner`. Failing that, values come from the backend or another runtime."""

    def __init__(self, runner: Runner, backend: Runner) -> None:
        self._runner, self._backend = runner, backend
        self.name = runner.name
        self.is_built_in = runner.name in _BUILT_IN
        self._operators: dict[Node, Operator | str] = {}
        self._bodies: dict[Node, dict[str, Graph]] = {}
        # A graph is walked many times, and must not wait for the same hang in each walk.
        self._crashes: dict[tuple[str, Node], str] = {}

    def cancel(self) -> None:
        self._runner.cancel()

    def operator(self, graph: Graph, node: Node) -> Operator | None:
        if node not in self._operators:
            try:
                self._operators[node] = bind_node(graph, node)
            except (UnsupportedOperatorError, ValueError) as error:
                self._operators[node] = f"the reference lacks this operator ({one_line(error)})"
        found = self._operators[node]
        return found if isinstance(found, Operator) else None

    def bodies(self, graph: Graph, node: Node) -> Mapping[str, Graph]:
        """Their nodes are named `container/attribute/node`."""
        if node not in self._bodies:
            self._bodies[node] = {
                x.name: with_places(load_subgraph(x.g, node, graph), f"{node.name}/{x.name}/")
                for x in node.payload.attribute
                if x.HasField("g")
            }
        return self._bodies[node]

    def compute(self, step: Step, run_on: Callable[[Runner], Results]) -> None:
        """`run_on` runs the step's node alone."""
        start = time.perf_counter()
        if step.is_random:
            step.doubt = "it is random"
        with explaining_failure(step):
            if not self.is_built_in:
                step.settle(self._unless_it_crashed(self._runner, step, run_on))
                step.source = self.name
            elif step.operator:
                # Where a runtime may round activations to 8 bits, float64 would only cost time.
                is_exact = self.name == "exact" and not step.model.quantises
                run = step.operator.run_exact if is_exact else step.operator.run
                step.settle(run(step.operands))
                step.source = step.operator.source
            else:
                step.doubt = str(self._operators[step.node])
        if step.results is None:
            self._borrow(step, run_on)
        if step.failure is None:
            self._backend.deadline.expect(step.node.name, time.perf_counter() - start)

    def _borrow(self, step: Step, run_on: Callable[[Runner], Results]) -> None:
        """Get values for an unchecked node, so that the nodes after it can be checked."""

        def take_from(runner: Runner) -> None:
            step.results = self._unless_it_crashed(runner, step, run_on)
            step.source = runner.name
            step.doubt = f"{step.doubt}; its values come from {runner.name}"

        try:
            return take_from(self._backend)
        except BackendError as error:
            step.failure = type(error)(str(error))  # without frames and their tensors
        for name, spec in _LAST_RESORTS.items() if step.operator is None else ():
            if name not in (self.name, self._backend.name) and is_installed(name):
                with (
                    suppress(BackendError, MissingBackendError, ChildProcessError),
                    Runner(spec) as runner,
                ):
                    return take_from(runner)
        return None

    def _unless_it_crashed(
        self, runner: Runner, step: Step, run_on: Callable[[Runner], Results]
    ) -> Results:
        key = (runner.spec, step.node)
        if key not in self._crashes:
            try:
                return run_on(runner)
            except BackendCrashError as crash:
                self._crashes[key] = str(crash)
        raise BackendCrashError(self._crashes[key])
