"""Repairs of real models, each checked without our own executor.

The float16 result stands beside onnxconverter-common's search, which is given the same bound.
"""

import contextlib
import io
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx.reference import ReferenceEvaluator

import leantensor as lt
from benchmarks.harness import MIB, Row
from benchmarks.models import minilm, resnet18
from benchmarks.zoo import sources
from benchmarks.zoo.cache import cached

Feeds = dict[str, np.ndarray]
_BOUND = 0.01
_PEER_SECONDS = 240


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "repaired.onnx")
        yield from _float16("ResNet-18", resnet18(), sources.cat_image(), output, rounds=5)
        flan, tokens = sources.flan_t5_encoder(), sources.t5_encoder_tokens()
        yield from _float16("FLAN-T5-small encoder", flan, tokens, output)
        yield from _int8(output)
        _check_minilm(output)


def _float16(name: str, source: Path, inputs: Path, output: Path, rounds: int = 1) -> Iterator[Row]:
    feeds = dict(np.load(inputs))
    expected, plain = _by_onnxruntime(source, feeds), _without_casts_to_float(source)
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        lt.repair(source, feeds, output=output, to="float16", max_error=_BOUND).raise_if_failed()
        middle = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            theirs, peer = _by_peer(plain, feeds)
        times.append((middle - start, time.perf_counter() - middle))
    models, work = (onnx.load(output), theirs), f"{name} to float16"
    errors = [100 * _error(_strictly(x, feeds), expected) for x in models]
    sizes = [x.ByteSize() / MIB for x in models]
    assert errors[0] <= 100 * _BOUND
    yield Row(f"{work}, error in `onnx.reference`", peer, *errors, "%")
    yield Row(f"{work}, size", peer, *sizes, "MiB")
    yield Row(f"{work}, size", "float32", sizes[0], source.stat().st_size / MIB, "MiB", 1 / 0.55)
    yield Row(f"{work}, time, ours with its audit", peer, *np.median(times, 0), "s", 1 / 2)


def _by_peer(model: onnx.ModelProto, feeds: Feeds) -> tuple[onnx.ModelProto, str]:
    """Its model and its label. A search that is stopped has no result but the one it began with."""
    from onnxconverter_common import auto_convert_mixed_precision, float16

    name, deadline = "`auto_convert_mixed_precision`", time.perf_counter() + _PEER_SECONDS

    def is_close(expected: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> bool:
        if time.perf_counter() > deadline:
            raise TimeoutError
        return _error(got, expected) <= _BOUND

    try:
        return auto_convert_mixed_precision(model, feeds, is_close, keep_io_types=True), name
    except TimeoutError:
        first = float16.convert_float_to_float16(model, keep_io_types=True)
        return first, f"{name}, stopped unfinished; its first attempt"


def _without_casts_to_float(path: Path) -> onnx.ModelProto:
    """The peer leaves a Cast's target type as it is, which makes its model invalid."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(onnx.load(path)))
    for node in [x for x in model.graph if x.op_type == "Cast"]:
        if node.attributes["to"].value != ir.DataType.FLOAT:
            continue
        if node.inputs[0].dtype == ir.DataType.FLOAT:
            node.outputs[0].replace_all_uses_with(node.inputs[0])
            model.graph.remove(node, safe=True)
        else:
            like = ir.val(f"{node.name}/like", const_value=ir.tensor(np.float32([0])))
            model.graph.register_initializer(like)
            node.op_type = "CastLike"
            node.attributes.clear()
            node.resize_inputs(2)
            node.replace_input_with(1, like)
    return ir.to_proto(model)


def _int8(output: Path) -> Iterator[Row]:
    from onnxruntime.quantization import quantize_dynamic

    source, feeds = sources.t5_encoder(), dict(np.load(sources.t5_encoder_tokens()))
    copy = cached(
        "t5_encoder_int8.onnx", lambda x: quantize_dynamic(source, x, reduce_range=True)
    )()
    expected = _by_onnxruntime(source, feeds)
    before = 100 * _error(_by_onnxruntime(copy, feeds), expected)
    for bound in (0.15, 0.08):
        lt.repair(copy, feeds, output=output, original=source, max_error=bound).raise_if_failed()
        after = 100 * _error(_by_onnxruntime(output, feeds), expected)
        work, peer = f"int8 T5-small encoder, `--max-error {bound}`", "as quantised"
        yield Row(f"{work}, error", peer, after, before, "%", before / (100 * bound))
        yield Row(f"{work}, size", peer, *(x.stat().st_size / MIB for x in (output, copy)), "MiB")


def _check_minilm(output: Path) -> None:
    feeds = dict(np.load(sources.bert_tokens()))
    report = lt.repair(minilm(), feeds, output=output, to="float16")
    report.raise_if_failed()
    model = onnx.load(output)
    assert not [
        x for x in model.graph.node if x.op_type == "MatMul" and x.name in report.block_list
    ]
    assert _error(_strictly(model, feeds), _by_onnxruntime(minilm(), feeds)) <= _BOUND


def _by_onnxruntime(path: Path, feeds: Feeds) -> list[np.ndarray]:
    return onnxruntime.InferenceSession(path).run(None, feeds)


def _strictly(model: onnx.ModelProto, feeds: Feeds) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def _error(got: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """A NaN counts as the error of an output of zeros."""
    pairs = [(np.float64(a), np.float64(b)) for a, b in zip(got, expected, strict=True)]
    return max(np.linalg.norm(np.nan_to_num(a) - b) / np.linalg.norm(b) for a, b in pairs)
