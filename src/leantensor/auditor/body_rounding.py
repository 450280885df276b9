"""Control flow whose sensitivity includes the rounding that builds up inside its bodies.

Perturbing only a loop's inputs says nothing of a thousand roundings on the way. So whenever the
audit runs one on perturbed inputs, each node inside is perturbed too.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, DType
from leantensor.auditor.numerics.deviation import is_float, roundoff
from leantensor.graph.control_flow import bind_control_flow
from leantensor.graph.executor import bind_node
from leantensor.graph.interpreter import last_uses
from leantensor.graph.loading import load_subgraph
from leantensor.graph.operators import Arithmetic, Operator
from leantensor.graph.structure import Graph, Node, Value

_SMALLEST_STEP = 2.0**-40  # the step by which a float64's sensitivity is measured


def load_bodies(graph: Graph, node: Node) -> dict[str, Graph]:
    attributes = (x for x in node.proto.attribute if x.HasField("g"))
    return {x.name: load_subgraph(x.g, node, graph) for x in attributes}


def bind_for_audit(graph: Graph, node: Node) -> Operator:
    noise = _Noise()
    operator = _bind(graph, node, noise)
    return _Container(operator, noise) if noise.has_bodies else operator


class _Noise:
    def __init__(self) -> None:
        self.has_bodies = False
        self.rng: np.random.Generator | None = None
        self._quiet_passes = self._passes = 0

    def start(self, seed: int | None) -> None:
        self.rng = None if seed is None else np.random.default_rng(seed)
        self._passes = 0

    def count_pass(self) -> None:
        self._passes += 1
        if self.rng is None:
            self._quiet_passes = max(self._quiet_passes, self._passes)
        elif self._passes > 2 * self._quiet_passes + 16:
            raise ValueError("with noise, the loop does not converge")

    def add_to(self, value: Value) -> Value:
        if self.rng is None or not is_float(value):
            return value
        size = max(2 * roundoff(value.dtype), _SMALLEST_STEP)
        wide = value.astype(FLOAT64)
        noisy = np.asarray(wide * self.rng.choice([1 - size, 1 + size], value.shape))
        # Counters and masks are exact on every backend.
        is_exact = (np.abs(wide) < 2**12) & (np.floor(wide) == wide)
        return np.where(is_exact, value, noisy.astype(value.dtype))


def _bind(graph: Graph, node: Node, noise: _Noise) -> Operator:
    bodies = {name: _Body(body, noise) for name, body in load_bodies(graph, node).items()}
    return bind_control_flow(node, bodies, graph.opsets) if bodies else bind_node(graph, node)


class _Body:
    def __init__(self, graph: Graph, noise: _Noise) -> None:
        noise.has_bodies = True
        self.graph, self._noise = graph, noise
        nodes = graph.nodes_for(graph.output_names)
        self.operators = tuple(_bind(graph, node, noise) for node in nodes)
        dead = last_uses(nodes, graph.output_names)
        self._steps = list(zip(nodes, self.operators, dead, strict=True))

    def evaluate(self, feeds: Mapping[str, Value], exact: bool) -> list[Value]:
        self._noise.count_pass()
        live = {**self.graph.weights, **feeds}
        for node, operator, dead in self._steps:
            operands = [live[name] if name else None for name in node.operands]
            results = operator.run_exact(operands) if exact else operator.run(operands)
            if operator.arithmetic is Arithmetic.ROUNDS:
                results = list(map(self._noise.add_to, results))
            live.update(zip(node.outputs, results, strict=True))
            for name in dead:
                del live[name]
        return [live[name] for name in self.graph.output_names]


class _Container(Operator):
    def __init__(self, inner: Operator, noise: _Noise) -> None:
        super().__init__(inner.op_type, inner.error_model)
        self.source = inner.source
        self._inner, self._noise = inner, noise
        self._seed = 0

    def _run(self, inputs: Sequence[Value]) -> list[Value]:
        self._noise.start(None)
        return self._inner.run(inputs)

    def _run_wide(
        self, inputs: Sequence[Value], like: Sequence[Value]
    ) -> tuple[list[Value], list[DType | None]]:
        if inputs is like:
            self._noise.start(None)
        else:  # repeatable, yet different for each perturbation
            sample = b"".join(x.flat[:64].tobytes() for x in inputs if is_float(x))
            self._seed = zlib.crc32(sample, self._seed + 1)
            self._noise.start(self._seed)
        return self._inner.run_wide(inputs, like=like)
