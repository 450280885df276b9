"""Walk a graph node by node, computing the values that a backend is held to."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from leantensor.auditor.body_rounding import bind_for_audit
from leantensor.backends import MissingBackendError, is_installed
from leantensor.backends.runner import BackendCrashError, Runner
from leantensor.graph.errors import BackendError, one_line
from leantensor.graph.interpreter import last_uses
from leantensor.graph.operators import Operator, UnsupportedOperatorError
from leantensor.graph.pieces import cut
from leantensor.graph.structure import Graph, Node, Value

_LAST_RESORTS = {"onnxruntime": "onnxruntime", "openvino": "openvino:precision=f32"}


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
    seconds: float = 0.0  # how long that took
    crash: BackendCrashError | None = None  # of a stand-in that was asked for them

    @property
    def values(self) -> dict[str, Value]:
        return {n: v for n, v in zip(self.node.operands, self.operands, strict=True) if n}

    @property
    def written(self) -> dict[str, Value]:
        pairs = zip(self.node.outputs, self.results or (), strict=False)
        return {name: value for name, value in pairs if name}


class Reference:
    """Computes nodes with `runner`, or else with `stand_ins`, or else with any installed runtime.

    The stand-ins are the backends under test.
    """

    def __init__(self, runner: Runner, stand_ins: Sequence[Runner] = ()) -> None:
        self._runner = runner
        self._stand_ins = stand_ins
        self.name = runner.name
        self._tested = {each.name for each in stand_ins}
        # A graph is walked many times, and must not wait for the same hang in each walk.
        self._crashes: dict[tuple[str, str], BackendCrashError] = {}

    def walk(self, graph: Graph, feeds: Mapping[str, Value]) -> "Walk":
        return Walk(self, graph, feeds)

    def compute(self, graph: Graph, step: Step) -> None:
        """Fill in a step whose operands are known."""
        start = time.perf_counter()
        self._compute(graph, step)
        if step.results is None:
            self._borrow(graph, step)
        step.seconds = 0.0 if step.crash else time.perf_counter() - start

    def _compute(self, graph: Graph, step: Step) -> None:
        try:
            step.operator = bind_for_audit(graph, step.node)
        except (UnsupportedOperatorError, ValueError) as error:
            step.doubt = f"the reference lacks this operator ({one_line(error)})"
        if step.operator and step.operator.is_random(step.operands):
            step.doubt = "it is random"
        try:
            if self.name not in ("exact", "numpy"):
                step.results = self._run_unless_it_crashed(self._runner, graph, step)
                if not step.operator:  # a runtime that agrees with itself proves nothing
                    is_tested = self.name in self._tested
                    step.doubt = f"only {self.name} itself computes it" if is_tested else None
                step.source = self.name
            elif step.operator:
                step.source = step.operator.source
                run = step.operator.run_exact if self.name == "exact" else step.operator.run
                # As from a backend, an output that the node leaves unnamed has no value.
                pairs = zip(step.node.outputs, run(step.operands), strict=True)
                step.results = [value if name else None for name, value in pairs]
        except (MemoryError, ChildProcessError):
            raise
        except Exception as error:  # whatever NumPy makes of bad shapes or indices
            step.doubt = f"the reference cannot compute it ({one_line(error)})"

    def _borrow(self, graph: Graph, step: Step) -> None:
        """Get values for an unchecked node, so that the nodes after it can be checked."""
        for runner in self._stand_ins:
            try:
                return self._borrow_from(runner, graph, step)
            except BackendCrashError as crash:
                step.crash = crash
            except BackendError:
                continue
        for name, spec in _LAST_RESORTS.items() if step.operator is None else ():
            if name not in (self.name, *self._tested) and is_installed(name):
                with (
                    suppress(BackendError, MissingBackendError, ChildProcessError),
                    Runner(spec) as runner,
                ):
                    return self._borrow_from(runner, graph, step)
        return None

    def _borrow_from(self, runner: Runner, graph: Graph, step: Step) -> None:
        step.results = self._run_unless_it_crashed(runner, graph, step)
        step.source = runner.name
        step.doubt = f"{step.doubt}; its values come from {runner.name}"

    def _run_unless_it_crashed(self, runner: Runner, graph: Graph, step: Step) -> list[Value]:
        key = (runner.spec, step.node.name)
        if key not in self._crashes:
            try:
                return _run_alone(runner, graph, step)
            except BackendCrashError as crash:
                self._crashes[key] = BackendCrashError(str(crash))  # without frames and tensors
        raise BackendCrashError(str(self._crashes[key]))


class Walk:
    """Iterates over the steps. Only live tensors are kept, and at the end the graph's outputs."""

    def __init__(
        self,
        reference: Reference,
        graph: Graph,
        feeds: Mapping[str, Value],
        constants: Iterable[str] = (),
    ) -> None:
        self._reference = reference
        self._graph = graph
        self._constants = set(graph.weights).difference(feeds).union(constants)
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
