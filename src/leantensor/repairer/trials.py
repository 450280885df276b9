"""Run candidate models on the user's inputs, and keep the time."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from leantensor.auditor.align.ends import pair_outputs
from leantensor.auditor.findings import Progress
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.time_limit import finishes_by
from leantensor.auditor.walk import outputs_of
from leantensor.backends.runner import BackendFunction, Runner
from leantensor.formats.onnx.inputs import feeds_for, paired_inputs
from leantensor.formats.onnx.reference import Reference
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendError
from leantensor.program.values import Value, Values

MARGIN = 0.9
"""A search aims this far under the bound, since other inputs and devices round otherwise."""


@dataclass
class Clock:
    limit: float | None
    start: float = field(default_factory=time.monotonic)
    cut_short: bool = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def left(self) -> float | None:
        """How long one more step may take. The last ones get their turn even after the limit."""
        return self.limit and max(self.limit - self.elapsed, self.limit / 5)

    def has_used(self, share: float) -> bool:
        """Whether a search that may take this share of the limit has to stop."""
        is_over = self.limit is not None and self.elapsed > share * self.limit
        self.cut_short |= is_over
        return is_over


class TimedRunner(Runner):
    """It waits for no run beyond the time limit, and after one such run for none at all."""

    def __init__(self, backend: str | BackendFunction, clock: Clock) -> None:
        super().__init__(backend)
        self._clock, self._is_stuck = clock, False

    def _guarded(
        self, graph: Graph, run: Callable[[], list[dict[str, Value]]]
    ) -> list[dict[str, Value]]:
        results, left, guarded = list[dict[str, Value]](), self._clock.left, super()._guarded
        deadline = left and time.monotonic() + left
        if self._is_stuck or not finishes_by(
            deadline, lambda: results.extend(guarded(graph, run)), self.cancel
        ):
            self._is_stuck = self._clock.cut_short = True
            raise BackendError("the time ran out")
        return results


@dataclass
class Trials:
    """`right` is the model whose outputs count as right; the inputs go by the names of `model`."""

    model: Graph
    right: Graph
    sets: Sequence[Values]
    backend: Runner
    clock: Clock
    progress: Progress
    _expected: dict[int, Values] = field(default_factory=dict)
    _outputs: dict[str, str] = field(default_factory=dict)

    def subject(self, graph: Graph, at: int, reference: str = "numpy") -> OnnxSubject:
        """On "numpy", each result is rounded to its declared type, as on a GPU."""
        judge = Reference(Runner(reference), self.backend)
        return OnnxSubject(graph, self._feeds(graph, at), judge, self.backend)

    def only(self, at: int) -> "Trials":
        return replace(self, sets=[self.sets[at]], _expected={0: self._right_outputs(at)})

    @contextmanager
    def on(self, spec: str) -> Iterator["Trials"]:
        with TimedRunner(spec, self.clock) as runner:
            yield replace(self, backend=runner)

    def against(self, right: Graph) -> "Trials":
        return replace(self, right=right, _expected={}, _outputs={})

    def outputs(self) -> dict[str, str]:
        """The name in `right` for each output of `model`."""

        def values() -> tuple[Values, Values]:
            return outputs_of(self.subject(self.model, 0)), self._right_outputs(0)

        if not self._outputs:
            self._outputs |= pair_outputs(self.model.output_names, self.right.output_names, values)
        return self._outputs

    def expected(self, at: int) -> Values:
        """By the output names of `model`."""
        found = self._right_outputs(at)
        return {a: found[b] for a, b in self.outputs().items() if b in found}

    def strict_error(self, graph: Graph) -> float:
        return self.worst(lambda at: outputs_of(self.subject(graph, at)))

    def backend_error(self, graph: Graph) -> float:
        try:
            return self.worst(lambda at: self.backend.run(graph, self._feeds(graph, at)))
        except BackendError:
            return math.inf

    def worst(self, run: Callable[[int], Values]) -> float:
        errors = [output_error(run(at), self.expected(at)) for at in range(len(self.sets))]
        return max(math.inf if math.isnan(x) else x for x in errors)

    def _right_outputs(self, at: int) -> Values:
        if at not in self._expected:
            self._expected[at] = outputs_of(self.subject(self.right, at, "exact"))
        return self._expected[at]

    def _feeds(self, graph: Graph, at: int) -> Mapping[str, object]:
        names = paired_inputs(self.model, graph)
        return feeds_for(graph, {names[n]: x for n, x in self.sets[at].items() if n in names})


def shortest_prefix(length: int, is_enough: Callable[[int], bool], clock: Clock) -> int:
    """How many of some steps to take, if all are enough and none is not. Few are tried first."""
    low, high = 0, length
    while high - low > 1 and not clock.has_used(0.7):
        middle = min(max(4 * low, 4), (low + high) // 2)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
