"""Our own executor as a backend: `numpy`, and `exact`, which computes each node in float64."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np

from leantensor.backends.engine import Engine, Executable
from leantensor.backends.model import Purpose
from leantensor.graph.executor import Plan
from leantensor.graph.protos import with_outputs
from leantensor.graph.recorder import SCOPE
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendError, LimitError, UnsupportedError, one_line
from leantensor.program.values import Value


class BuiltinEngine(Engine):
    records_itself = True

    def __init__(self, name: str) -> None:
        self.name = self.spec = name

    @property
    def version(self) -> str:
        return np.__version__

    @property
    def kernels(self) -> Hashable:
        return self.name

    def narrow(self, graph: Graph, outputs: Sequence[str]) -> Graph:
        return with_outputs(graph, outputs)

    def compile(self, graph: Graph, purpose: Purpose) -> Executable:
        try:
            return _BuiltinProgram(graph, exact=self.name == "exact")
        except (BackendError, LimitError):
            raise
        except Exception as error:  # whatever a malformed attribute leads to
            kind = UnsupportedError if isinstance(error, NotImplementedError) else BackendError
            raise kind(f"{self.name} cannot load the graph: {one_line(error)}") from error


class _BuiltinProgram(Executable):
    def __init__(self, graph: Graph, *, exact: bool) -> None:
        self._plan = Plan(graph, fusing=not exact)
        self._exact = exact

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        plan = self._unfused_plan if self._plan.is_fused and SCOPE.get() else self._plan
        try:
            return plan.run(feeds, exact=self._exact)
        except BackendError as error:
            if isinstance(error.__cause__, NotImplementedError):
                raise UnsupportedError(str(error)) from error.__cause__
            raise

    @cached_property
    def _unfused_plan(self) -> Plan:
        """For dumps, since a fusion hides tensors."""
        return Plan(self._plan.graph)
