"""Find the smallest faults that the audit catches in each family of error model, and in wholes.

Run `python -m benchmarks.sensitivity`. Each operator gets standard normal inputs, and a backend
that is right but for one fault, whose size is bisected.
"""

import copy
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper
from onnx.numpy_helper import from_array

import leantensor as lt
from benchmarks.planted.faults import append, fused
from benchmarks.planted.graphs import TYPES, Site

Array = np.ndarray[Any, Any]
Fault = Callable[[Array, float], Array]

SMALLEST, LARGEST = 1e-8, 1.0
BISECTIONS = 8  # they leave a bracket of 8%


class Family(NamedTuple):
    name: str
    op_type: str
    shapes: list[tuple[int, ...]]
    attributes: dict[str, Any] = {}  # noqa: RUF012  never changed


ROWS = (16, 256)
FAMILIES = [
    Family("Exact", "Transpose", [ROWS]),
    Family("Basic arithmetic", "Add", [ROWS, ROWS]),
    Family("Approximated", "Exp", [ROWS]),
    Family("Approximated, through 1", "Tanh", [ROWS]),
    Family("Sum of 256 terms", "MatMul", [ROWS, (256, 64)]),
    Family("Sum of 4,096 terms", "MatMul", [(16, 4096), (4096, 16)]),
    Family("Convolution of 144 terms", "Conv", [(1, 16, 12, 12), (16, 16, 3, 3)]),
    Family("Normalisation of 256", "LayerNormalization", [ROWS, (256,)]),
    Family("Softmax of 256", "Softmax", [ROWS]),
    Family("Interpolation", "GridSample", [(1, 4, 16, 16), (1, 16, 16, 2)]),
    Family("Recurrence of 8 steps", "GRU", [(8, 4, 4), (1, 12, 4), (1, 12, 4)], {"hidden_size": 4}),
]


def wrong_scale(y: Array, size: float) -> Array:
    return y * (1 + size)


def wrong_element(y: Array, size: float) -> Array:
    """The element of median magnitude is off by this share of itself."""
    places = np.flatnonzero(y)
    y.flat[places[np.argsort(np.abs(y.flat[places]))[len(places) // 2]]] *= 1 + size
    return y


def one_node(family: Family, dtype: type) -> tuple[onnx.ModelProto, dict[str, Array]]:
    rng, kind = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    feeds: dict[str, Array] = {
        f"x{at}": rng.standard_normal(shape).astype(dtype) for at, shape in enumerate(family.shapes)
    }
    graph = helper.make_graph(
        [helper.make_node(family.op_type, list(feeds), ["y"], **family.attributes)],
        family.op_type,
        [helper.make_tensor_value_info(name, kind, x.shape) for name, x in feeds.items()],
        [helper.make_tensor_value_info("y", kind, None)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)]), feeds


def smallest_caught(family: Family, dtype: type, fault: Fault) -> float:
    model, feeds = one_node(family, dtype)
    right = lt.GraphModel(model, backend="exact").execute(feeds)["y"]

    def is_caught(size: float) -> bool:
        wrong = fault(right.astype(np.float64), size).astype(dtype)

        def backend(path: Path, _: dict[str, Any]) -> dict[str, Array]:
            return {onnx.load(path).graph.output[0].name: wrong}

        return lt.audit(model, feeds, backend=backend).verdict == "faulty"

    return bisect(is_caught)


def dense_layer(kind: str) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A product of 256 terms and a bias, stored in this type, and then a layer that dilutes it."""
    rng, dtype = np.random.default_rng(0), np.float16 if kind == "float16" else np.float32
    stored = "[round] q = QuantizeLinear(s, step, zero) t = DequantizeLinear(q, step, zero)"
    name = "float16" if kind == "float16" else "float"
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 19]>
        g ({name}[16, 256] x) => ({name}[16, 256] y) <float step = {{0.045}}, int8 zero = {{0}}> {{
            [product] p = MatMul(x, w) [sum] s = Add(p, b)
            {stored if kind == "int8" else "t = Identity(s)"} u = Tanh(t) y = MatMul(u, w) }}""")
    weights = {"w": rng.standard_normal((256, 256)) / 16, "b": rng.standard_normal(256) / 2}
    model.graph.initializer.extend(from_array(x.astype(dtype), n) for n, x in weights.items())
    return model, {"x": rng.standard_normal(ROWS).astype(dtype)}


def smallest_in_a_whole(kind: str, fault: Fault, is_region: bool) -> float:
    """Where the bias is fused with the product or the rounding to int8, or was converted."""
    (model, feeds), original = dense_layer(kind), dense_layer("float32")[0]
    right = lt.GraphModel(model).execute(feeds, ["s"])["s"]

    def is_caught(size: float) -> bool:
        def plant(graph: onnx.GraphProto, _: object = None) -> None:
            node = next(x for x in graph.node if x.name == "sum")
            offsets = fault(right.astype(np.float64), size) - right
            append(graph, node, ("Add", offsets.astype(right.dtype), {}))

        if not is_region:
            pair = ("sum", "round") if kind == "int8" else ("product", "sum")
            backend = fused(Site(*pair, False), plant)
            return lt.audit(model, feeds, backend=backend).verdict == "faulty"
        plant((copied := copy.deepcopy(model)).graph)
        return lt.audit(copied, feeds, original=original, backend="numpy").verdict == "faulty"

    return bisect(is_caught)


def bisect(is_caught: Callable[[float], bool]) -> float:
    missed, caught = SMALLEST, LARGEST
    for _ in range(BISECTIONS):
        size = math.sqrt(missed * caught)
        missed, caught = (missed, size) if is_caught(size) else (size, caught)
    return caught if caught < LARGEST else math.inf


def table() -> Iterator[str]:
    types, faults = (np.float32, np.float16), {"scale": wrong_scale, "element": wrong_element}
    columns = [f"{dtype.__name__} {name}" for dtype in types for name in faults]
    yield f"| Family | Operator | {' | '.join(columns)} |"
    yield "|---" * (2 + len(columns)) + "|"
    for family in FAMILIES:
        sizes = (smallest_caught(family, x, fault) for x in types for fault in faults.values())
        yield f"| {family.name} | {family.op_type} | {' | '.join(f'{x:.1e}' for x in sizes)} |"
    columns = [f"{kind} {name}" for kind in TYPES for name in faults]
    yield f"\n| Whole | {' | '.join(columns)} |"
    yield "|---" * (1 + len(columns)) + "|"
    for name, is_region in (("A fused group", False), ("A converted region", True)):
        sizes = (smallest_in_a_whole(x, y, is_region) for x in TYPES for y in faults.values())
        yield f"| {name} | {' | '.join(f'{x:.1e}' for x in sizes)} |"


if __name__ == "__main__":
    for line in table():
        print(line, flush=True)
