"""Run nodes on a backend, each on the reference's inputs, so that no error reaches another."""

from collections.abc import Iterable, Iterator, Sequence

from leantensor.auditor.reference import Step, is_array
from leantensor.backends.runner import BackendCrashError, Runner, count_bytes
from leantensor.graph.errors import BackendError
from leantensor.graph.pieces import cut, rename_node
from leantensor.graph.structure import Graph, Value

__all__ = ["Outcome", "count_bytes", "replay", "run_side_by_side"]

# Many disconnected nodes share one model, because compiling one costs a runtime up to 30 ms.
_WINDOW_BYTES = 48 * 2**20
_WINDOW_NODES = 256

Outcome = list[Value] | BackendError | None


def replay(
    runner: Runner, graph: Graph, steps: Iterable[Step], crashed: set[str] | None = None
) -> Iterator[tuple[Step, Outcome]]:
    """Each step with the backend's results or its error; None for a step that is in doubt.

    The names of nodes that crash are added to `crashed`, and their later steps are skipped.
    """
    crashed = set() if crashed is None else crashed
    window: list[Step] = []
    held = 0
    for step in steps:
        runner.deadline.expect(step.node.name, step.seconds)
        if step.node.name in crashed:
            continue
        if step.doubt:
            crash = step.crash or _crash_on(runner, graph, step)
            crashed.update([step.node.name] if crash else [])
            yield step, crash
            continue
        size = count_bytes(step.operands) + 2 * count_bytes(step.results)
        if window and (held + size > _WINDOW_BYTES or len(window) == _WINDOW_NODES):
            yield from _replay_window(runner, graph, window, crashed)
            window, held = [], 0
        window.append(step)
        held += size
    yield from _replay_window(runner, graph, window, crashed)


def _crash_on(runner: Runner, graph: Graph, step: Step) -> BackendCrashError | None:
    """A random node's results prove nothing, but a crash does."""
    if step.results is None or step.source == runner.name:
        return None
    try:
        run_side_by_side(runner, graph, [step])
    except BackendError as error:
        return error if isinstance(error, BackendCrashError) else None
    return None


def _replay_window(
    runner: Runner, graph: Graph, window: Sequence[Step], crashed: set[str]
) -> Iterator[tuple[Step, Outcome]]:
    window = [step for step in window if step.node.name not in crashed]
    if not window:
        return
    try:
        outcomes = run_side_by_side(runner, graph, window)
    except BackendError as error:
        is_crash = isinstance(error, BackendCrashError)
        if len(window) == 1:
            crashed.update([window[0].node.name] if is_crash else [])
            yield window[0], error
            return
    else:
        yield from zip(window, outcomes, strict=True)
        return
    # One node that the backend refuses must not cost the others their check. Halving would pay
    # for a crash or a hang at every level, so then each node runs alone.
    size = 1 if is_crash else (len(window) + 1) // 2
    for start in range(0, len(window), size):
        yield from _replay_window(runner, graph, window[start : start + size], crashed)


def run_side_by_side(runner: Runner, graph: Graph, steps: Sequence[Step]) -> list[list[Value]]:
    """Run the steps as one model in which no two share a tensor."""
    nodes, values, constants = [], {}, {}
    taken: set[str] = set()  # a node in a loop comes once for each iteration
    for position, step in enumerate(steps):
        names = {name: f"{position}/{name}" for name in step.node.reads + step.node.writes}
        label = f"{step.node.name}#{position}" if step.node.name in taken else step.node.name
        taken.add(label)
        nodes.append(rename_node(step.node, reads=names, writes=names, name=label))
        for name, value in step.values.items():
            values[names[name]] = value
            # As inputs, weights would take a runtime down other paths, with other numerics.
            if name in step.constants and is_array(value):
                constants[names[name]] = value
    results = runner.run(cut(graph, nodes, values, constants=constants), values)
    return [[results[name] if name else None for name in node.outputs] for node in nodes]
