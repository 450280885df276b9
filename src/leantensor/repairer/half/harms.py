"""Which nodes' rounding reaches the outputs most."""

import heapq
import math
from collections.abc import Collection, Sequence

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, DType
from leantensor.auditor.numerics.deviation import is_float, output_error
from leantensor.auditor.subject import Step, Subject
from leantensor.auditor.walk import outputs_of
from leantensor.graph.structure import Graph
from leantensor.program.error_models import Arithmetic
from leantensor.program.values import Value
from leantensor.repairer.trials import Trials

_MOST_RUNS = 240
_RUINED = 1e3  # stands for an infinite error


def harm_of_each(
    graph: Graph, names: Sequence[str], dtype: DType, negligible: float, trials: Trials, at: int
) -> dict[str, float]:
    """The squared error that each node causes if it alone is narrow, on one set of inputs.

    The most harmful run of nodes is halved again and again, so that a few harmful nodes among
    thousands take few runs to find. Nodes that were never told apart share their run's harm.
    """
    subject = trials.subject(graph, at)
    expected = outputs_of(subject)

    def entry(start: int, stop: int) -> tuple[float, int, int]:
        got = outputs_of(subject, _Rounding(subject, set(names[start:stop]), dtype))
        error = output_error(got, expected)
        return -((error if math.isfinite(error) else _RUINED) ** 2), start, stop

    pending, settled = [entry(0, len(names))], []
    for runs in range(0, _MOST_RUNS, 2):
        while pending and pending[0][2] - pending[0][1] == 1:
            settled.append(heapq.heappop(pending))
        if -sum(x[0] for x in pending) <= negligible**2 or trials.clock.has_used(0.5):
            break
        trials.progress("ranking the nodes", runs, _MOST_RUNS)
        _, start, stop = heapq.heappop(pending)
        for part in ((start, (start + stop) // 2), ((start + stop) // 2, stop)):
            heapq.heappush(pending, entry(*part))
    return {
        name: -harm / (stop - start)
        for harm, start, stop in settled + pending
        for name in names[start:stop]
    }


class _Rounding:
    """A rule for a float32 model, under which some nodes read and write a narrower type."""

    def __init__(self, subject: Subject, names: Collection[str], dtype: DType) -> None:
        self._subject, self._names, self._dtype = subject, names, dtype

    def __call__(self, step: Step) -> None:
        is_narrow = step.node.name in self._names
        if is_narrow and step.model.arithmetic is not Arithmetic.MOVES:
            step.operands = [
                x if at in step.model.settings else self._round(x)
                for at, x in enumerate(step.operands)
            ]
        self._subject.compute(step, inside=self)
        if is_narrow and step.results is not None:
            step.results = list(map(self._round, step.results))

    def _round(self, value: Value) -> Value:
        if not is_float(value) or value.dtype != FLOAT32:
            return value
        with np.errstate(all="ignore"):
            return value.astype(self._dtype).astype(FLOAT32)
