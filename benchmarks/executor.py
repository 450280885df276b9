"""The executor against `onnx.reference` and ONNX Runtime."""

import tracemalloc
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnxruntime
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import leantensor as lt
from benchmarks import models
from benchmarks.harness import MIB, Row, alternate

LIVE_SET_MIB = 54  # of MiniLM at 8 × 256: the most that its tensors hold at once


def run_chain(length: int) -> None:
    nodes = [helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(length)]
    ends = [[helper.make_tensor_value_info(f"t{i}", TensorProto.FLOAT, [4])] for i in (0, length)]
    model = helper.make_model(helper.make_graph(nodes, "chain", *ends))
    lt.GraphModel(model).execute({"t0": np.ones(4, np.float32)})


def rows() -> Iterator[Row]:
    image = {"image": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}
    for name, path, inputs in (
        ("MiniLM 4 × 128", models.minilm(), models.token_inputs(4, 128)),
        ("ResNet-18", models.resnet18(), image),
    ):
        peer = partial(ReferenceEvaluator(str(path)).run, None, inputs)
        times = alternate(partial(lt.GraphModel(path).execute, inputs), peer, rounds=3)
        yield Row(f"`numpy` backend, {name}", "`onnx.reference`", *times, target=3)

    # One thread each: two sessions' spinning threads would otherwise fight over the cores.
    options, inputs = onnxruntime.SessionOptions(), models.token_inputs(2, 19)
    options.intra_op_num_threads = 1
    direct = onnxruntime.InferenceSession(str(models.minilm()), options)
    ours = lt.GraphModel(models.minilm(), "onnxruntime:threads=1")
    times = alternate(partial(ours.execute, inputs), partial(direct.run, None, inputs), rounds=50)
    yield Row(
        "`onnxruntime` backend, MiniLM 2 × 19", "ONNX Runtime directly", *times, target=1 / 1.1
    )

    model = lt.GraphModel(models.minilm())
    model.execute(inputs)
    tracemalloc.start()
    model.execute(models.token_inputs(8, 256))
    peak = tracemalloc.get_traced_memory()[1] / MIB
    tracemalloc.stop()
    work = "`numpy` backend, MiniLM 8 × 256, peak activations"
    yield Row(work, "the live set", peak, LIVE_SET_MIB, "MiB", target=0.5)

    large, small = alternate(partial(run_chain, 100_000), partial(run_chain, 10_000), rounds=1)
    yield Row("load, plan and run 100,000 nodes", "10 × ours on 10,000", large, 10 * small)
