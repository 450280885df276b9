"""A model's size, error and time, to set before and after side by side."""

import time
from contextlib import suppress

from leantensor.backends.registry import registered_names
from leantensor.backends.resolution import resolve_backend
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendError
from leantensor.repairer.report.data import Measures
from leantensor.repairer.trials import Trials

_MOST_RUNS, _SECONDS = 25, 0.5


def measure(
    graph: Graph, size: int, trials: Trials, held_out: Trials | None, *, is_strict: bool
) -> Measures:
    """`is_strict` takes the errors in the declared types, and otherwise they are the backend's."""
    error_of = Trials.strict_error if is_strict else Trials.backend_error
    return Measures(
        size=size,
        error=error_of(trials, graph),
        held_out_error=None if held_out is None else error_of(held_out, graph),
        seconds=_seconds(graph, trials),
    )


def _seconds(graph: Graph, trials: Trials) -> float | None:
    """The quickest of some warm runs. A function or a command would load the model in each."""
    runner, limit = trials.backend, trials.clock.limit
    is_late = limit is not None and trials.clock.elapsed > limit
    if is_late or runner.is_costly or runner.name not in registered_names():
        return None
    feeds, times = trials.subject(graph, 0).feeds, list[float]()
    with suppress(BackendError):
        runner.run(graph, feeds)  # Only the runner notices a hang.
        session = resolve_backend(runner.spec, isolated=True).prepare(graph)
        while len(times) < 3 or (len(times) < _MOST_RUNS and sum(times[1:]) < _SECONDS):
            start = time.perf_counter()
            session.run(feeds)
            times.append(time.perf_counter() - start)
    return min(times[1:], default=None)
