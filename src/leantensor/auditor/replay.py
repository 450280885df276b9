"""Run nodes on a backend, each on the reference's inputs, so that no error reaches another."""

from collections.abc import Iterable, Iterator, Sequence

from leantensor.auditor.reference import Step, is_array
from leantensor.auditor.runner import Runner
from leantensor.graph.errors import BackendError
from leantensor.graph.pieces import cut, rename_node
from leantensor.graph.structure import Graph, Value

# Many disconnected nodes share one model, because compiling one costs a runtime up to 30 ms.
_WINDOW_BYTES = 48 * 2**20
_WINDOW_NODES = 256

Outcome = list[Value] | BackendError | None


def replay(runner: Runner, graph: Graph, steps: Iterable[Step]) -> Iterator[tuple[Step, Outcome]]:
    """Each step with the backend's results or its error; None for a step that is in doubt."""
    window: list[Step] = []
    held = 0
    for step in steps:
        if step.doubt:
            yield step, None
            continue
        size = count_bytes(step.operands) + 2 * count_bytes(step.results)
        if window and (held + size > _WINDOW_BYTES or len(window) == _WINDOW_NODES):
            yield from _replay_window(runner, graph, window)
            window, held = [], 0
        window.append(step)
        held += size
    if window:
        yield from _replay_window(runner, graph, window)


def count_bytes(value: Value) -> int:
    if isinstance(value, list):
        return sum(map(count_bytes, value))
    return int(getattr(value, "nbytes", 0))


def _replay_window(
    runner: Runner, graph: Graph, window: Sequence[Step]
) -> Iterator[tuple[Step, Outcome]]:
    try:
        outcomes = run_side_by_side(runner, graph, window)
    except BackendError as error:
        if len(window) == 1:
            yield window[0], error
            return
    else:
        yield from zip(window, outcomes, strict=True)
        return
    # One node that the backend refuses must not cost the others their check.
    yield from _replay_window(runner, graph, window[: len(window) // 2])
    yield from _replay_window(runner, graph, window[len(window) // 2 :])


def run_side_by_side(runner: Runner, graph: Graph, steps: Sequence[Step]) -> list[list[Value]]:
    """Run the steps as one model in which no two share a tensor."""
    nodes, values, constants = [], {}, {}
    for position, step in enumerate(steps):
        names = {name: f"{position}/{name}" for name in step.node.reads + step.node.writes}
        nodes.append(rename_node(step.node, reads=names, writes=names))
        for name, value in step.values.items():
            values[names[name]] = value
            # As inputs, weights would take a runtime down other paths, with other numerics.
            if name in step.constants and is_array(value):
                constants[names[name]] = value
    results = runner.run(cut(graph, nodes, values, constants=constants), values)
    return [[results[name] if name else None for name in node.outputs] for node in nodes]
