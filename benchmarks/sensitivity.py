"""Find the smallest faults that the audit catches in each family of error model.

Run `python -m benchmarks.sensitivity`. Each operator gets standard normal inputs, and a backend
that is right but for one fault, whose size is bisected.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

import leantensor as lt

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


if __name__ == "__main__":
    for line in table():
        print(line, flush=True)
