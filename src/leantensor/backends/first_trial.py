"""Trivial models, which tell a backend that is set up wrongly from one with a fault."""

from collections.abc import Mapping

import numpy as np
from onnx import helper

from leantensor.arrays.dtypes import FLOAT32
from leantensor.backends.engine import Engine
from leantensor.graph.structure import Graph, node_of
from leantensor.program.errors import BackendError
from leantensor.program.values import TensorSpec, Values, describe_value


def require_working(engine: Engine) -> None:
    """A backend that can run nothing says nothing about the model, so the audit ends."""
    try:
        _run_relus(engine, {"y": (1, 2)})
    except BackendError as error:
        if type(error) is BackendError:
            problem = str(error).partition(" the graph: ")[2]
            raise ChildProcessError(f"{engine.spec} cannot run even a Relu: {problem}") from None


def require_right_wiring(engine: Engine) -> None:
    """A wrapper that mangles its outputs would get every node blamed. Wrong values are a fault."""
    try:  # The names are in no order that sorting would keep.
        expected, got = _run_relus(engine, {"m": (2, 3), "z": (1, 2, 2), "a": (5, 1)})
    except BackendError:
        return
    for name, right in expected.items():
        given = np.asarray(got[name])
        flat = np.sort(given, axis=None)
        source = next((n for n, x in expected.items() if np.array_equal(x.ravel(), flat)), None)
        if source and (given.dtype != right.dtype or not np.array_equal(given, right)):
            problem = f"gives {describe_value(given)} for {describe_value(right)}"
            if source != name:
                problem = f"gives the output {source!r} in the place of {name!r}"
            elif (given.dtype, given.shape) == (right.dtype, right.shape):
                problem = "gives an output's elements in another order"
            raise ChildProcessError(
                f"{engine.spec} {problem} on a model of three Relus; it must write each output "
                "with its own shape and type, in the order of the manifest"
            )


def _run_relus(engine: Engine, shapes: Mapping[str, tuple[int, ...]]) -> tuple[Values, Values]:
    """What each output should be, and what it is."""
    values = {n: np.arange(1, np.prod(x) + 1, dtype=FLOAT32).reshape(x) for n, x in shapes.items()}
    graph = Graph(
        nodes=tuple(node_of(helper.make_node("Relu", [f"{x}0"], [x]), f"relu_{x}") for x in shapes),
        inputs=tuple(TensorSpec(f"{name}0", FLOAT32, x) for name, x in shapes.items()),
        outputs=tuple(TensorSpec(name, FLOAT32, x) for name, x in shapes.items()),
        weights={},
        opsets={"": 13},
        ir_version=7,
    )
    feeds = {f"{name}0": x for name, x in values.items()}
    return values, engine.prepare(graph, purpose="once").run(feeds)
