"""An exported EmbeddingBag on 1,024 bags of 20 fresh random ids, in turns with ONNX Runtime."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, numpy_helper

import leantensor as lt
from benchmarks.harness import Row, alternate

BAGS, LENGTH, ROWS, WIDTH = 1024, 20, 100_000, 64
EXPORTS = Path(__file__).parents[1] / "tests" / "data" / "embedding-bags"


def widen(graph: GraphProto, rng: np.random.Generator) -> None:
    """Give a small export a full-size table, and a row of zeros to match for its empty bags."""
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for weight in graph.initializer:
        if weight.name == "weight":
            table = rng.standard_normal((ROWS, WIDTH), np.float32)
            weight.CopyFrom(numpy_helper.from_array(table, weight.name))
        elif len(weight.dims) == 2:
            weight.CopyFrom(numpy_helper.from_array(np.zeros((1, WIDTH), np.float32), weight.name))
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                widen(attribute.g, rng)


def race(proto: ModelProto, rng: np.random.Generator) -> list[float]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    model, offsets = lt.GraphModel(proto), np.arange(BAGS) * LENGTH

    def fresh() -> list[dict[str, object]]:
        return [{"input": rng.integers(ROWS, size=BAGS * LENGTH), "offsets": offsets}]

    return alternate(model.execute, lambda feeds: session.run(None, feeds), fresh=fresh, rounds=30)


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for exporter in ("torchscript", "dynamo", "dynamo-2.14"):
        for mode in ("sum", "mean", "max"):
            proto = onnx.load(EXPORTS / f"{exporter}-{mode}.onnx")
            widen(proto.graph, rng)
            work = f"EmbeddingBag {mode}, {exporter} exporter, {ROWS:,} × {WIDTH}"
            ours, theirs = race(proto, rng)
            yield Row(work, "ONNX Runtime", ours, theirs, target=10)
