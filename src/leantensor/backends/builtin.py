"""Our own executor as a backend: `numpy`, and `exact`, which computes each node in float64."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from leantensor.backends.interface import Backend, Program, Purpose
from leantensor.graph.executor import Plan
from leantensor.graph.recording import SCOPE
from leantensor.graph.serializing import with_outputs
from leantensor.graph.structure import Graph, Value


class BuiltinBackend(Backend):
    records_itself = True

    @property
    def version(self) -> str:
        return np.__version__

    def narrow(self, graph: Graph, outputs: Sequence[str]) -> Graph:
        return with_outputs(graph, outputs)

    def compile(self, graph: Graph, purpose: Purpose) -> Program:
        return _BuiltinProgram(graph, exact=self.name == "exact")


class _BuiltinProgram:
    def __init__(self, graph: Graph, *, exact: bool) -> None:
        self.input_names = {spec.name for spec in graph.inputs + graph.optional_inputs}
        self._plan = Plan(graph, fusing=not exact)
        self._exact = exact

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        plan = self._unfused_plan if self._plan.is_fused and SCOPE.get() else self._plan
        return plan.run(feeds, exact=self._exact)

    @cached_property
    def _unfused_plan(self) -> Plan:
        """For dumps, since a fusion hides tensors."""
        return Plan(self._plan.graph)
