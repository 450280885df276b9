"""Walk a graph node by node, computing the values that a backend is held to."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from leantensor.auditor.runner import Runner
from leantensor.graph.errors import BackendError, one_line
from leantensor.graph.executor import bind_node, last_uses
from leantensor.graph.operators import Operator, UnsupportedOperatorError
from leantensor.graph.pieces import cut
from leantensor.graph.structure import Graph, Node, Value


@dataclass
class Step:
    """One node with the reference's values around it."""

    node: Node
    operator: Operator | None = None
    operands: list[Value] = field(default_factory=list)
    results: list[Value] | None = None  # None if nothing could compute them
    constants: frozenset[str] = frozenset()  # the operands that a runtime knows before it runs
    doubt: str | None = None  # why a backend cannot be held to the results
    source: str | None = None  # whose implementation computed them

    @property
    def values(self) -> dict[str, Value]:
        return {n: v for n, v in zip(self.node.operands, self.operands, strict=True) if n}

    @property
    def written(self) -> dict[str, Value]:
        pairs = zip(self.node.outputs, self.results or (), strict=False)
        return {name: value for name, value in pairs if name}


class Reference:
    """Computes nodes with `runner`, and those that it cannot with the first of `stand_ins`."""

    def __init__(self, runner: Runner, stand_ins: Sequence[Runner] = ()) -> None:
        self._runner = runner
        self._stand_ins = stand_ins
        self.name = runner.backend.name

    def walk(self, graph: Graph, feeds: Mapping[str, Value]) -> "Walk":
        return Walk(self, graph, feeds)

    def compute(self, graph: Graph, step: Step) -> None:
        """Fill in a step whose operands are known."""
        try:
            step.operator = bind_node(graph, step.node)
        except (UnsupportedOperatorError, ValueError) as error:
            step.doubt = f"the reference lacks this operator ({one_line(error)})"
        if step.operator and step.operator.is_random(step.operands):
            step.doubt = "it is random"
        try:
            if self.name not in ("exact", "numpy"):
                step.results = _run_alone(self._runner, graph, step)
                step.doubt = step.doubt if step.operator else None
                step.source = self.name
            elif step.operator:
                step.source = step.operator.source
                run = step.operator.run_exact if self.name == "exact" else step.operator.run
                # As from a backend, an output that the node leaves unnamed has no value.
                pairs = zip(step.node.outputs, run(step.operands), strict=True)
                step.results = [value if name else None for name, value in pairs]
        except MemoryError:
            raise
        except Exception as error:  # whatever NumPy makes of bad shapes or indices
            step.doubt = f"the reference cannot compute it ({one_line(error)})"
        for runner in self._stand_ins if step.results is None else ():
            try:
                step.results = _run_alone(runner, graph, step)
            except BackendError:
                continue
            step.doubt = f"{step.doubt}; its values come from {runner.backend.name}"
            break


class Walk:
    """Iterates over the steps. Only live tensors are kept, and at the end the graph's outputs."""

    def __init__(self, reference: Reference, graph: Graph, feeds: Mapping[str, Value]) -> None:
        self._reference = reference
        self._graph = graph
        self._constants = set(graph.weights).difference(feeds)
        self.live: dict[str, Value] = {**graph.weights, **feeds}
        # Tensors that depend on a doubtful one, with the node at which the doubt began.
        self.doubtful: dict[str, str] = {}

    def __iter__(self) -> Iterator[Step]:
        nodes = self._graph.nodes
        for node, dead in zip(nodes, last_uses(nodes, self._graph.output_names), strict=True):
            yield self._step(node)
            for name in dead:
                self.live.pop(name, None)

    def _step(self, node: Node) -> Step:
        step = Step(node, constants=frozenset(self._constants.intersection(node.reads)))
        missing = [name for name in node.reads if name not in self.live]
        if missing:
            step.doubt = f"it depends on {self.doubtful[missing[0]]!r}, which nothing could compute"
        else:
            step.operands = [self.live[name] if name else None for name in node.operands]
            self._reference.compute(self._graph, step)
        self.live.update(step.written)
        inherited = [self.doubtful[n] for n in (*missing, *node.reads) if n in self.doubtful]
        if step.doubt or inherited:
            origin = node.name if step.doubt and not missing else inherited[0]
            self.doubtful.update(dict.fromkeys(node.writes, origin))
        elif len(step.constants) == len(node.reads):
            self._constants.update(node.writes)
        return step


def _run_alone(runner: Runner, graph: Graph, step: Step) -> list[Value]:
    values = step.values
    constants = {name: values[name] for name in step.constants if is_array(values[name])}
    results = runner.run(cut(graph, [step.node], values, constants=constants), values)
    return [results[name] if name else None for name in step.node.outputs]


def is_array(value: Value) -> bool:
    return value is not None and not isinstance(value, list | dict)
