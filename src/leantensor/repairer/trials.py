"""Run candidate models on the user's inputs, and keep the time."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from leantensor.auditor.align.ends import pair_outputs
from leantensor.auditor.findings import Progress
from leantensor.auditor.gate import Gate
from leantensor.auditor.time_limit import finishes_by
from leantensor.auditor.walk import outputs_of
from leantensor.backends.registry import registered_names
from leantensor.backends.runner import BackendFunction, Runner
from leantensor.formats.onnx.inputs import feeds_for, paired_inputs
from leantensor.formats.onnx.reference import Reference
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendError
from leantensor.program.values import Value, Values
from leantensor.repairer.budget import Budget, Reading

MANY_SETS = 8
_MOST_RUNS, _TIMING_SECONDS, _SECONDS_TO_DECIDE = 25, 0.08, 0.25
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

    @property
    def is_over(self) -> bool:
        return self.limit is not None and self.elapsed > self.limit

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
    budget: Budget = field(default_factory=lambda: Budget(Gate()))
    seeks_speed: bool = False  # or else times are only reported
    _expected: dict[int, Values] = field(default_factory=dict)
    _outputs: dict[str, str] = field(default_factory=dict)

    def subject(self, graph: Graph, at: int, reference: str = "numpy") -> OnnxSubject:
        """On "numpy", each result is rounded to its declared type, as on a GPU."""
        judge = Reference(Runner(reference), self.backend)
        return OnnxSubject(graph, self._feeds(graph, at), judge, self.backend)

    def only(self, *some: int) -> "Trials":
        known = {new: self._expected[at] for new, at in enumerate(some) if at in self._expected}
        return replace(self, sets=[self.sets[at] for at in some], _expected=known)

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

    def strictly(self, graph: Graph) -> Reading:
        return self.read(lambda at: outputs_of(self.subject(graph, at)))

    def on_backend(self, graph: Graph) -> Reading:
        try:
            return self.read(lambda at: self.backend.serve(graph, self._feeds(graph, at)))
        except BackendError:
            return Reading()

    def read(self, run: Callable[[int], Values]) -> Reading:
        runs = ((run(at), self.expected(at)) for at in range(len(self.sets)))
        return self.budget.read(runs, self.model)

    def seconds(self, graph: Graph) -> float | None:
        """The quickest of some warm runs. A function or a command would load the model in each."""
        runner, times = self.backend, list[float]()
        if self.clock.is_over or runner.is_costly or runner.name not in registered_names():
            return None
        feeds = self._feeds(graph, 0)
        enough = _SECONDS_TO_DECIDE if self.seeks_speed else _TIMING_SECONDS
        with suppress(BackendError):
            while len(times) < 3 or (len(times) < _MOST_RUNS and sum(times[1:]) < enough):
                start = time.perf_counter()
                runner.serve(graph, feeds)
                times.append(time.perf_counter() - start)
        return min(times[1:], default=None)

    def _right_outputs(self, at: int) -> Values:
        if at not in self._expected:  # Over many sets, float64 would take most of the time.
            reference = "exact" if len(self.sets) <= MANY_SETS else "numpy"
            self._expected[at] = outputs_of(self.subject(self.right, at, reference))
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
