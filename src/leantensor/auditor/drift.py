"""How far each tensor has drifted when the backend runs on its own results, with all exposed."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from leantensor.auditor.numerics.deviation import Allowance, is_float, measure, tensor_pairs
from leantensor.auditor.reference import Step, is_array
from leantensor.auditor.replay import count_bytes
from leantensor.backends.runner import Runner
from leantensor.graph.errors import BackendError
from leantensor.graph.interpreter import last_uses
from leantensor.graph.pieces import cut
from leantensor.graph.structure import Graph, Value

_WINDOW_BYTES = 16 * 2**20
_WINDOW_NODES = 1024


class Drift:
    """The accumulated error is what comparing two dumps would show. It blames nobody."""

    def __init__(self, runner: Runner, graph: Graph) -> None:
        self._runner, self._graph = runner, graph
        self._dead = dict(zip(graph.nodes, last_uses(graph.nodes), strict=True))
        self._theirs: dict[str, Value] = {}
        self.errors: dict[str, float] = {}

    def following(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Pass the steps on, and run them in windows on the way."""
        window: list[Step] = []
        held = 0
        for step in steps:
            yield step
            window.append(step)
            held += count_bytes(step.results)
            if held > _WINDOW_BYTES or len(window) == _WINDOW_NODES:
                self._run(window)
                window, held = [], 0
        self._run(window)

    def _run(self, window: list[Step]) -> None:
        if self._runner.deadline.has_passed:  # not worth waiting for another hang
            return
        steps = [x for x in window if not x.doubt and x.node.op_type != "Constant"]
        values = {name: value for step in steps for name, value in step.values.items()}
        constants = {n: values[n] for step in steps for n in step.constants if is_array(values[n])}
        values |= self._theirs
        try:
            nodes = [step.node for step in steps]
            piece = cut(self._graph, nodes, values, constants=constants)
            got = self._runner.run(piece, values) if nodes else {}
        except BackendError:  # the replay will say why; go on from the reference's values
            got = {}
        for step in steps if got else ():
            self.errors[step.node.name] = _error(got, step.written)
            shaped = (
                n for n, x in step.written.items() if is_array(x) and np.shape(got[n]) == x.shape
            )
            self._theirs.update((name, got[name]) for name in shaped)
        for name in (name for step in window for name in self._dead[step.node]):
            self._theirs.pop(name, None)


def _error(got: Mapping[str, Value], expected: Mapping[str, Value]) -> float:
    pairs = (pair for name in expected for pair in tensor_pairs(got[name], expected[name]))
    return max((_relative_error(*pair) for pair in pairs), default=0.0)


def _relative_error(got: Value, expected: Value) -> float:
    if is_float(got) and is_float(expected) and got.shape == expected.shape and got.itemsize >= 4:
        with np.errstate(all="ignore"):  # BLAS is ten times faster, where nothing overflows
            gap, size = float(np.linalg.norm(got - expected)), float(np.linalg.norm(expected))
        if math.isfinite(gap) and 1e-15 < size < math.inf:
            return gap / size
    return measure(got, expected, Allowance()).severity
