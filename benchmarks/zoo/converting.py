"""Copies made by ONNX Runtime's optimiser, converter and quantisers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from benchmarks.zoo.cache import File, cached
from benchmarks.zoo.samples import calibration_photographs


def _copy(name: str, source: File, convert: Callable[[Path], onnx.ModelProto]) -> File:
    return cached(f"{name}.onnx", lambda path: onnx.save(convert(source()), path))


def float16(name: str, source: File) -> File:
    def convert(path: Path) -> onnx.ModelProto:
        from onnxruntime.transformers.onnx_model import OnnxModel

        model = OnnxModel(onnx.load(path))
        model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        model.topological_sort()
        return model.model

    return _copy(name, source, convert)


def optimised(name: str, source: File, model_type: str, heads: int, width: int) -> File:
    def convert(path: Path) -> onnx.ModelProto:
        from onnxruntime.transformers.optimizer import optimize_model

        model = optimize_model(str(path), model_type, heads, width)
        model.topological_sort()
        return model.model

    return _copy(name, source, convert)


def fused_by_a_session(name: str, source: File) -> File:
    def write(path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(source(), options)

    return cached(f"{name}.onnx", write)


def four_bit(name: str, source: File, accuracy_level: int | None = None) -> File:
    def convert(path: Path) -> onnx.ModelProto:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        # The quantiser declares opset 21 without converting the nodes, which breaks older ones.
        model = onnx.load(path)
        if next(x.version for x in model.opset_import if not x.domain) < 21:
            model = onnx.version_converter.convert_version(model, 21)
        quantiser = MatMulNBitsQuantizer(
            model,
            block_size=32,
            accuracy_level=accuracy_level,
            op_types_to_quantize=("MatMul", "Gather"),
        )
        quantiser.process()
        quantiser.model.topological_sort()
        return quantiser.model.model

    return _copy(name, source, convert)


def dynamic_int8(name: str, source: File) -> File:
    def write(path: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(source(), path, per_channel=True, reduce_range=True, extra_options=options)

    return cached(f"{name}.onnx", write)


def static_int8(name: str, source: File, form: str, reduce_range: bool = False) -> File:
    """Of an image model. `form` is "QDQ" or "QOperator"."""

    def write(path: Path) -> None:
        from onnxruntime import quantization

        class Photographs(quantization.CalibrationDataReader):
            feeds = iter([{"image": x} for x in calibration_photographs()])

            def get_next(self) -> dict[str, Any] | None:
                return next(self.feeds, None)

        quantization.quantize_static(
            source(),
            path,
            Photographs(),
            quantization.QuantFormat[form],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            reduce_range=reduce_range,
        )

    return cached(f"{name}.onnx", write)
