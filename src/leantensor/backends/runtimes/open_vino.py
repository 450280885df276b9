"""OpenVINO as a backend."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from leantensor.backends.protocol import Backend, import_runtime
from leantensor.graph import wire
from leantensor.graph.cancellation import CANCELLATION
from leantensor.program.errors import BackendError, UnsupportedError, list_names

if TYPE_CHECKING:
    from leantensor.arrays.dtypes import Array
    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Run

_PRECISION, _THREADS = "INFERENCE_PRECISION_HINT", "INFERENCE_NUM_THREADS"
_NARROW_NAMES = {
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn",
    "i4": "int4",
    "u4": "uint4",
}
_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:?")
_UNSUPPORTED_OPERATORS = re.compile(r"No conversion rule found for operations: .*")
_LACKS = re.compile(
    r"No conversion rule found|Unsupported (type|operation of type|padding mode|value of attribute)"
    r"|(mode|input) is not supported|is only supported for|Bad format for f8 conversion"
    r"|does not support the following ONNX operations|unsupported element type"
)


class OpenVino(Backend):
    option_values: ClassVar = {
        "precision": ("f32", "bf16", "f16"),
        "device": str,
        "threads": int,
        "[A-Z]*": str,  # its properties, by their own names
    }
    external_data = "files"
    needs_output_types = False
    is_reentrant = True

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self._ov = import_runtime("openvino")
        self.version = str(self._ov.__version__).partition("-")[0]
        self._device = options.get("device", "CPU")
        self._config = _config(options)
        if "device" in options:
            _check_device(self._device)

    def load(self, model: Model) -> Run:
        read = _core().read_model(model.in_one_piece() or str(model.path))
        _refuse_string_passthrough(read)
        positions = _input_positions(model, read)
        compiled = _core().compile_model(read, self._device, self._config)
        self._note_precision(compiled)
        self._note_fallbacks(read, compiled)
        return _Compiled(self._ov, compiled, positions, model.outputs).run

    def lacks(self, error: Exception) -> bool:
        return bool(_LACKS.search(str(error)))

    def explain(self, error: Exception) -> str:
        unsupported = _UNSUPPORTED_OPERATORS.search(str(error))
        return unsupported[0] if unsupported else _SOURCE_LOCATION.sub("", str(error))

    def kernels(self) -> Hashable:
        config = {key: value for key, value in self._config.items() if key != _THREADS}
        with suppress(RuntimeError):  # Not every device has one.
            default = _core().get_property(self._device, _PRECISION).get_type_name()
            config.setdefault(_PRECISION, default)
        return self._device, tuple(sorted(config.items()))

    @classmethod
    def advice(cls, format_name: str) -> str | None:
        if format_name in ("bfloat16", "float16"):
            return f"set {_PRECISION} to f32 (here: precision=f32)"
        return None

    @classmethod
    def reproducer(cls, options: Mapping[str, str]) -> str:
        settings = f"device, config = {options.get('device', 'CPU')!a}, {_config(options)!a}"
        return _SCRIPT.replace("SETTINGS", settings, 1)

    def _note_precision(self, compiled: Any) -> None:
        """The precision is only a hint: a device without the type silently takes another."""
        asked = self._config.get(_PRECISION)
        if asked and _PRECISION in compiled.get_property("SUPPORTED_PROPERTIES"):
            used = compiled.get_property(_PRECISION).get_type_name()
            note = f"precision={asked} was not tested: on this device openvino uses {used}."
            if used != asked and note not in self.notes:
                self.notes.append(note)

    def _note_fallbacks(self, read: Any, compiled: Any) -> None:
        mode, _, chain = self._device.partition(":")
        if mode == "HETERO" and "CPU" in chain.split(",")[1:]:
            placed = _core().query_model(read, self._device, self._config)
            for operation in read.get_ops():
                if placed.get(operation.get_friendly_name()) == "CPU":
                    self.fallen_back.add(operation.get_friendly_name())
                    self.fallen_back.update(*(x.get_names() for x in operation.outputs()))
        elif mode == "AUTO" and compiled.get_property("EXECUTION_DEVICES") in (["CPU"], "CPU"):
            note = f"{self._device} chose the CPU."
            self.notes.extend({note}.difference(self.notes))


class _Compiled:
    def __init__(
        self, ov: Any, compiled: Any, positions: Mapping[str, int], outputs: Sequence[str]
    ) -> None:
        if len(compiled.outputs) != len(outputs):
            raise BackendError(f"it made {len(compiled.outputs)} outputs out of {len(outputs)}")
        self._ov = ov
        self._compiled = compiled
        self._positions = positions
        self._outputs = outputs
        self._has_string_output = any(map(_holds_strings, compiled.outputs))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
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

    def _to_tensor(self, name: str, value: Any, position: int) -> Any:
        if not isinstance(value, (np.ndarray, np.generic)):
            raise UnsupportedError(f"input {name!r} is not a tensor, and it takes nothing else")
        array = np.asarray(value)
        if array.dtype.kind in "OUST":
            return self._ov.Tensor(array.astype(str))
        # Filled by us, since it refuses int64 with dtype char "q" and read-only 0-d arrays.
        element_type = self._compiled.input(position).get_element_type()
        tensor = self._ov.Tensor(element_type, self._ov.Shape(list(array.shape)))
        if array.size and wire.name_of(array.dtype) in wire.NARROW_TYPES:
            tensor.data.reshape(-1).view(np.uint8)[:] = wire.to_raw(array)
        elif array.size:
            np.copyto(tensor.data, array, casting="safe")
        return tensor


def _config(options: Mapping[str, str]) -> dict[str, Any]:
    config: dict[str, Any] = {key: value for key, value in options.items() if key[0].isupper()}
    for short, key in (("precision", _PRECISION), ("threads", _THREADS)):
        if short in options and config.setdefault(key, options[short]) != options[short]:
            raise BackendError(f"{short} and {key} are one setting, and they disagree")
    return config


def _refuse_string_passthrough(read: Any) -> None:
    """OpenVINO 2026.5 aborts the process when it frees strings that it did not have to copy."""
    for port in filter(_holds_strings, read.outputs):
        source = port.get_node()
        while source.get_type_name() in ("Result", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            source = source.input_value(0).get_node()
        if source.get_type_name() == "Parameter":
            raise UnsupportedError("it crashes on a string input that passes straight to an output")


def _holds_strings(port: Any) -> bool:
    return bool(port.get_element_type().get_type_name() == "string")


def _to_array(tensor: Any) -> Array:
    """A copy: the tensor's memory belongs to the request, or even to an input or a weight."""
    type_name = tensor.element_type.get_type_name()
    shape = tuple(tensor.shape)
    if type_name == "string":
        return np.array(tensor.str_data, dtype=object).reshape(shape)
    data = np.array(tensor.data)
    dtype = wire.dtype_named(_NARROW_NAMES.get(type_name, data.dtype.name))
    return wire.from_raw(wire.bytes_of(data), dtype, shape)


def _input_positions(model: Model, read: Any) -> dict[str, int]:
    """Where each input went. It drops unused ones, and renames one that passes to an output."""
    names = list(model.inputs)
    if len(names) != len(read.inputs):
        known = set(names)
        found = [
            known & {port.get_node().get_friendly_name(), *port.get_names()} for port in read.inputs
        ]
        if all(len(candidates) == 1 for candidates in found):
            names = [candidates.pop() for candidates in found]
        else:
            names = [name for name in names if name not in model.unused_inputs]
    if len(names) != len(read.inputs):
        raise BackendError("its inputs cannot be matched with the model's")
    return {name: position for position, name in enumerate(names)}


def _check_device(device: str) -> None:
    available = _core().available_devices
    mode, _, chain = device.partition(":")
    known = {*available, *(name.partition(".")[0] for name in available)}
    is_virtual = mode in ("AUTO", "HETERO", "MULTI", "BATCH")
    for name in filter(None, chain.split(",")) if is_virtual else [device]:
        plain = re.sub(r"^-|\(\d+\)$|\.0$", "", name)
        if plain not in known:
            raise BackendError(
                f"openvino has no device {name!r} here; it has {list_names(available)}"
            )


@functools.lru_cache(maxsize=None)
def _core() -> Any:
    return import_runtime("openvino").Core()


_SCRIPT = """\
import openvino as ov

print("openvino", ov.__version__)
SETTINGS
core = ov.Core()
core.get_property(device.split(":")[-1].split(",")[0], "SUPPORTED_PROPERTIES")  # It is there.


def load(path, inputs, outputs):
    read = core.read_model(path)
    if len(inputs) != len(read.inputs):  # It drops inputs that it does not need.
        inputs = [port.get_node().get_friendly_name() for port in read.inputs]
    compiled = core.compile_model(read, device, config)

    def run(feeds):
        request = compiled.create_infer_request()
        for n, array in enumerate(map(feeds.get, inputs)):
            if array.dtype == object:
                tensor = ov.Tensor(array.astype(str))
            else:
                tensor = ov.Tensor(compiled.input(n).get_element_type(), ov.Shape(array.shape))
                raw = array.tobytes()
                raw = numpy_helper.from_array(array).raw_data if HAS_NARROW_TYPES else raw
                tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(raw, np.uint8)
            request.set_input_tensor(n, tensor)
        request.infer()
        return [to_array(request.get_output_tensor(n)) for n in range(len(outputs))]

    return run


def to_array(tensor):
    name = tensor.element_type.get_type_name()
    narrow = dict(bf16=16, f8e4m3=17, f8e5m2=19, u4=21, i4=22, f4e2m1=23, f8e8m0=24)
    if name in narrow:
        return from_bytes(tensor.data.tobytes(), narrow[name], list(tensor.shape))
    return np.array(tensor.str_data if name == "string" else tensor.data)
"""
