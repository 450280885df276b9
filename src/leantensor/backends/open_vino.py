"""OpenVINO as a backend."""

import functools
import re
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from leantensor.arrays.dtypes import Array
from leantensor.backends.interface import Backend, Program, Purpose, import_runtime
from leantensor.graph.cancelling import CANCELLATION
from leantensor.graph.encoding import from_raw, is_numpy_number, onnx_type_of, to_raw
from leantensor.graph.errors import BackendError, list_names, one_line
from leantensor.graph.serializing import to_bytes
from leantensor.graph.structure import Graph, Value

_NON_NUMPY_TYPES: dict[str, int] = {
    "bf16": TensorProto.BFLOAT16,
    "f8e4m3": TensorProto.FLOAT8E4M3FN,
    "f8e5m2": TensorProto.FLOAT8E5M2,
    "f8e8m0": TensorProto.FLOAT8E8M0,
    "f4e2m1": TensorProto.FLOAT4E2M1,
    "i4": TensorProto.INT4,
    "u4": TensorProto.UINT4,
}
_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:?")
_UNSUPPORTED_OPERATORS = re.compile(r"No conversion rule found for operations: .*")
_LACKS = re.compile(
    r"No conversion rule found|Unsupported (type|operation of type|padding mode|value of attribute)"
    r"|(mode|input) is not supported|is only supported for|Bad format for f8 conversion"
)


class OpenVinoBackend(Backend):
    option_values: ClassVar = {"precision": ("f32", "bf16", "f16"), "device": str, "threads": int}

    def __init__(self, name: str, options: Mapping[str, str]) -> None:
        super().__init__(name, options)
        self._ov = import_runtime("openvino")
        self._device = options.get("device", "CPU")
        if "device" in options:
            _check_device(self._device)

    @property
    def version(self) -> str:
        return str(self._ov.__version__).partition("-")[0]

    def compile(self, graph: Graph, purpose: Purpose) -> Program:
        config: dict[str, Any] = {}
        if "precision" in self.options:
            config["INFERENCE_PRECISION_HINT"] = self.options["precision"]
        if "threads" in self.options:
            config["INFERENCE_NUM_THREADS"] = int(self.options["threads"])
        model = _read_model(graph)
        _refuse_string_passthrough(model)
        positions = _input_positions(graph, model)
        compiled = _core().compile_model(model, self._device, config)
        self._check_precision(compiled)
        return _OpenVinoProgram(self._ov, compiled, positions, graph.output_names)

    def _check_precision(self, compiled: Any) -> None:
        """The precision is only a hint: a device without the type silently takes another."""
        key = "INFERENCE_PRECISION_HINT"
        if "precision" in self.options and key in compiled.get_property("SUPPORTED_PROPERTIES"):
            used = compiled.get_property(key).get_type_name()
            if used != self.options["precision"]:
                self.ignored["precision"] = used

    def lacks(self, error: Exception) -> bool:
        return bool(_LACKS.search(str(error)))

    def advice(self, format_name: str) -> str | None:
        if format_name in ("bfloat16", "float16"):
            return "set INFERENCE_PRECISION_HINT to f32 (here: precision=f32)"
        return None

    def explain(self, error: Exception) -> str:
        unsupported = _UNSUPPORTED_OPERATORS.search(str(error))
        return one_line(unsupported[0] if unsupported else _SOURCE_LOCATION.sub("", str(error)))


class _OpenVinoProgram:
    def __init__(
        self, ov: Any, compiled: Any, positions: Mapping[str, int], outputs: tuple[str, ...]
    ) -> None:
        if len(compiled.outputs) != len(outputs):
            raise ValueError(f"it made {len(compiled.outputs)} outputs out of {len(outputs)}")
        self.input_names = positions.keys()
        self._ov = ov
        self._compiled = compiled
        self._positions = positions
        self._outputs = outputs
        self._has_string_output = any(map(_holds_strings, compiled.outputs))

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        # A request holds the buffers of one run, so it cannot be shared between threads.
        request = self._compiled.create_infer_request()
        for name, position in self._positions.items():
            request.set_input_tensor(position, self._to_tensor(name, feeds[name], position))
        cancellation = CANCELLATION.get()
        with cancellation.interrupting(request.cancel) if cancellation else nullcontext():
            request.infer(share_outputs=not self._has_string_output)  # Sharing strings warns.
        # By position: outputs that it finds to be equal lose or swap their names.
        return {
            name: _to_array(request.get_output_tensor(position))
            for position, name in enumerate(self._outputs)
        }

    def _to_tensor(self, name: str, value: Value, position: int) -> Any:
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"input {name!r} is not a tensor, and it takes nothing else")
        array = np.asarray(value)
        if onnx_type_of(array.dtype) == TensorProto.STRING:
            return self._ov.Tensor(array.astype(str))
        # Filled by us, since it refuses int64 with dtype char "q" and read-only 0-d arrays.
        element_type = self._compiled.input(position).get_element_type()
        tensor = self._ov.Tensor(element_type, self._ov.Shape(list(array.shape)))
        if array.size and is_numpy_number(array.dtype):
            np.copyto(tensor.data, array, casting="safe")
        elif array.size:
            tensor.data.reshape(-1).view(np.uint8)[:] = to_raw(array)
        return tensor


def _read_model(graph: Graph) -> Any:
    if graph.path is not None:
        try:
            return _core().read_model(str(graph.path))
        except RuntimeError as error:
            # It does not follow a Hugging Face cache's links, which our loader has checked.
            if "outside the base directory" not in str(error):
                raise
    return _core().read_model(to_bytes(graph))


def _refuse_string_passthrough(model: Any) -> None:
    """OpenVINO 2026.5 aborts the process when it frees strings that it did not have to copy."""
    for port in filter(_holds_strings, model.outputs):
        source = port.get_node()
        while source.get_type_name() in ("Result", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            source = source.input_value(0).get_node()
        if source.get_type_name() == "Parameter":
            raise ValueError("it crashes on a string input that passes straight to an output")


def _holds_strings(port: Any) -> bool:
    return bool(port.get_element_type().get_type_name() == "string")


def _to_array(tensor: Any) -> Array:
    """A copy: the tensor's memory belongs to the request, or even to an input or a weight."""
    type_name = tensor.element_type.get_type_name()
    shape = tuple(tensor.shape)
    if type_name == "string":
        return np.array(tensor.str_data, dtype=object).reshape(shape)
    data = np.array(tensor.data)
    if type_name in _NON_NUMPY_TYPES:
        return from_raw(to_raw(data), _NON_NUMPY_TYPES[type_name], shape)
    return from_raw(to_raw(data), onnx_type_of(data.dtype), shape)


def _input_positions(graph: Graph, model: Any) -> dict[str, int]:
    """Where each input went. It drops unused ones, and renames one that passes to an output."""
    names = [spec.name for spec in graph.inputs]
    if len(names) != len(model.inputs):
        used = {name for node in graph.nodes_for(graph.output_names) for name in node.reads}
        used.update(graph.output_names)
        known = set(names)
        found = [
            known & {port.get_node().get_friendly_name(), *port.get_names()}
            for port in model.inputs
        ]
        if all(len(candidates) == 1 for candidates in found):
            names = [candidates.pop() for candidates in found]
        else:
            names = [name for name in names if name in used]
    if len(names) != len(model.inputs):
        raise ValueError("its inputs cannot be matched with the model's")
    return {name: position for position, name in enumerate(names)}


def _check_device(device: str) -> None:
    available = _core().available_devices
    families = {name.partition(".")[0] for name in available}
    if re.split("[.:]", device)[0] not in {*families, "AUTO", "HETERO", "MULTI"}:
        raise BackendError(
            f"openvino has no device {device!r} here; it has {list_names(available)}"
        )


@functools.cache
def _core() -> Any:
    return import_runtime("openvino").Core()
