"""Random networks, each in float32, in float16 and in int8."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

TYPES = ("float32", "float16", "int8")
ROWS, WIDTH = 24, 32


class Site(NamedTuple):
    """Two nodes that a runtime might fuse. Only the second reads the first."""

    first: str
    second: str
    in_body: bool


class Network:
    """A seed gives the same network and the same names in each type."""

    def __init__(self, seed: int, kind: str) -> None:
        self._rng, self._kind = np.random.default_rng(seed), kind
        self._dtype = np.float16 if kind == "float16" else np.float32
        self._ranges = Network(seed, "float32")._measure() if kind == "int8" else {}
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[TensorProto] = []
        self._count, self._in_body, self._stored = 0, False, list[str]()
        self.sites: list[Site] = []
        self.feeds = {"x": self._rng.standard_normal((ROWS, WIDTH)).astype(self._dtype)}
        blocks = [self._dense, self._dense, self._gated, self._norm, self._attention, self._body]
        x = self._dense(self._store("x"))
        for at in self._rng.integers(len(blocks), size=self._rng.integers(2, 5)):
            x = blocks[at](x)
        y = self._detector(x) if self._rng.random() < 0.5 else self._store(self._linear(x))
        graph = helper.make_graph(
            self._nodes, "random", [self._spec("x", WIDTH)], [self._spec(y)], self._weights
        )
        self.model = helper.make_model(
            graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)]
        )

    def _measure(self) -> dict[str, Any]:
        values = ReferenceEvaluator(self.model).run(self._stored, self.feeds)
        pairs = zip(self._stored, values, strict=True)
        return {name: (min(x.min(), 0), max(x.max(), 0)) for name, x in pairs}

    def _spec(self, name: str, width: int | None = None) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self._dtype))
        return helper.make_tensor_value_info(name, kind, [ROWS, width])

    def _op(self, op_type: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        """A node and its result have one name."""
        self._count += not name
        name = name or f"{op_type}{self._count}"
        self._nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def _constant(self, value: Any, dtype: Any = None, name: str = "") -> str:
        self._count += not name
        name = name or f"c{self._count}"
        self._weights.append(numpy_helper.from_array(np.asarray(value, dtype or self._dtype), name))
        return name

    def _site(self, first: str, second: str) -> str:
        self.sites.append(Site(first, second, self._in_body))
        return second

    def _store(self, x: str) -> str:
        """In int8, it is rounded to 256 levels."""
        self._stored += [x] * (not self._in_body)
        if x not in self._ranges:
            return x
        low, high = self._ranges[x]
        scale = self._constant((high - low) / 255, name=f"{x}_scale")
        zero = self._constant(round(-low * 255 / (high - low)), np.uint8, f"{x}_zero")
        levels = self._op("QuantizeLinear", x, scale, zero, name=f"{x}_q")
        return self._op("DequantizeLinear", levels, scale, zero, name=f"{x}_dq")

    def _product(self, x: str, columns: int = WIDTH) -> str:
        weight = self._rng.standard_normal((WIDTH, columns)) / WIDTH**0.5
        if self._kind != "int8" or self._in_body:
            return self._op("MatMul", x, self._constant(weight))
        # Seven bits, since a processor without VNNI may saturate on eight.
        step = np.abs(weight).max() / 63
        name = self._constant(np.round(weight / step), np.int8)
        scale = self._constant(step, name=f"{name}_scale")
        return self._op("MatMul", x, self._op("DequantizeLinear", name, scale, name=f"{name}_dq"))

    def _linear(self, x: str, columns: int = WIDTH, shift: float = 0.0) -> str:
        product = self._product(x, columns)
        bias = self._constant(self._rng.standard_normal(columns) / 2 + shift)
        return self._site(product, self._op("Add", product, bias))

    def _dense(self, x: str) -> str:
        activation, total = self._rng.choice(["Relu", "Tanh", "Elu"]), self._linear(x)
        return self._store(self._site(total, self._op(str(activation), total)))

    def _gated(self, x: str) -> str:
        gate = self._op("Sigmoid", self._linear(x))
        return self._store(self._site(gate, self._op("Mul", gate, x)))

    def _norm(self, x: str) -> str:
        total = self._op("Add", x, self._dense(x))
        gain = self._constant(1 + self._rng.standard_normal(WIDTH) / 4)
        return self._store(self._site(total, self._op("LayerNormalization", total, gain)))

    def _attention(self, x: str) -> str:
        hidden = max(self._rng.choice([-1e4, -1e9]), np.finfo(self._dtype).min / 2)
        mask = self._constant(np.triu(np.full((ROWS, ROWS), hidden), 1))
        query, key = self._product(x), self._op("Transpose", self._product(x))
        scores = self._op("MatMul", query, key)
        scaled = self._site(scores, self._op("Mul", scores, self._constant(WIDTH**-0.5)))
        masked = self._op("Add", scaled, mask)
        shares = self._site(masked, self._op("Softmax", masked))
        return self._store(self._op("Add", x, self._op("MatMul", shares, x)))

    def _body(self, x: str) -> str:
        yes = self._constant(True, bool)
        if self._rng.random() < 0.5:
            then = self._graph(lambda: [self._dense(x)], [])
            other = self._graph(lambda: [self._op("Neg", x)], [])
            return self._store(self._op("If", yes, then_branch=then, else_branch=other))
        turn, again, state = (f"{n}{self._count}" for n in ("turn", "again", "state"))
        inputs = [
            helper.make_tensor_value_info(turn, TensorProto.INT64, []),
            helper.make_tensor_value_info(again, TensorProto.BOOL, []),
            self._spec(state, WIDTH),
        ]
        body = self._graph(lambda: [self._dense(state)], inputs)
        body.node.append(helper.make_node("Identity", [again], [f"{again}_on"], f"{again}_on"))
        body.output.insert(0, helper.make_tensor_value_info(f"{again}_on", TensorProto.BOOL, []))
        return self._store(self._op("Loop", self._constant(3, np.int64), yes, x, body=body))

    def _graph(self, build: Callable[[], list[str]], inputs: list[Any]) -> onnx.GraphProto:
        outer, self._nodes, self._in_body = self._nodes, [], True
        outputs = [self._spec(x, WIDTH) for x in build()]
        inner, self._nodes, self._in_body = self._nodes, outer, False
        return helper.make_graph(inner, "body", inputs, outputs)

    def _detector(self, x: str) -> str:
        """Boxes up to 640 beside scores up to 1."""
        boxes = self._op("Mul", self._op("Sigmoid", self._linear(x, 24)), self._constant(640))
        logits = self._linear(x, 8, shift=-1)
        scores = self._site(logits, self._op("Sigmoid", logits))
        return self._op("Concat", self._store(boxes), self._store(scores), axis=1)
