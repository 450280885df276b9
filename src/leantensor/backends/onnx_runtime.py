"""ONNX Runtime as a backend."""

import ctypes
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from leantensor.arrays.dtypes import Array
from leantensor.backends.interface import Backend, Program, Purpose, import_runtime
from leantensor.graph.cancelling import CANCELLATION
from leantensor.graph.encoding import (
    from_raw,
    is_numpy_number,
    onnx_type_of,
    to_raw,
)
from leantensor.graph.errors import BackendError, list_names, one_line
from leantensor.graph.serializing import to_bytes
from leantensor.graph.structure import Graph, TensorSpec, Value

_OPTIMIZATION_LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
_LOG_ONLY_FATAL = 4
# More threads than cores interrupt each other, so a race shows even when the cores are busy.
_RACING_THREADS = 12
_COMMON_DTYPES = frozenset(map(np.dtype, ("float32", "float16", "int64", "int32", "uint8", "bool")))
# Smaller weights stay inside the model, where shape inference can read them.
_SMALLEST_DETACHED_BYTES = 64 * 1024
_NON_NUMPY_TENSOR = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")
_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_LOCATION = re.compile(r"\S+\.(?:cc|h):\d+ (?:[^()\n]*\([^()\n]*\)(?: const)? )?")
_LACKS = re.compile(
    r": NOT_IMPLEMENTED : |is not a registered function/op|only \*guarantees\* support"
    r"|Unsupported model IR version|\(layout == 1\) are not supported"
)


class OnnxRuntimeBackend(Backend):
    option_values: ClassVar = {
        "provider": str,
        "optimize": tuple(_OPTIMIZATION_LEVELS),
        "threads": int,
    }

    def __init__(self, name: str, options: Mapping[str, str]) -> None:
        super().__init__(name, options)
        self._ort = import_runtime("onnxruntime")
        self._provider = options.get("provider", "CPUExecutionProvider")
        available = self._ort.get_available_providers()
        if self._provider not in available:
            raise BackendError(
                f"onnxruntime has no provider {self._provider!r} here; "
                f"it has {list_names(available)}"
            )

    @property
    def version(self) -> str:
        return str(self._ort.__version__)

    def compile(self, graph: Graph, purpose: Purpose) -> Program:
        settings = self._session_options(purpose)
        detached = {}
        if graph.path is None:
            detached = {
                name: self._ort.OrtValue.ortvalue_from_numpy(_plain(graph.weights[name]))
                for name in _detachable_weights(graph)
            }
            if detached:
                settings.add_external_initializers(list(detached), list(detached.values()))
        session = self._ort.InferenceSession(
            to_bytes(graph, detached=detached) if graph.path is None else str(graph.path),
            settings,
            providers=[self._provider],
            enable_fallback=False,
        )
        # A provider whose libraries fail to load is dropped with no more than a log line.
        if self._provider not in session.get_providers():
            raise BackendError(f"onnxruntime could not start {self._provider}; check its libraries")
        return _OnnxRuntimeProgram(self._ort, session, detached)

    def exposable(self, wanted: Sequence[TensorSpec], boundary: Sequence[TensorSpec]) -> list[str]:
        # No call of its API carries both the types that NumPy lacks, and strings or sequences.
        if not all(spec.is_numeric_tensor for spec in boundary):
            return [spec.name for spec in wanted if not _is_non_numpy(spec)]
        if any(map(_is_non_numpy, (*wanted, *boundary))):
            return super().exposable(wanted, boundary)
        return [spec.name for spec in wanted]

    def explain(self, error: Exception) -> str:
        return one_line(_SOURCE_LOCATION.sub("", _STATUS_PREFIX.sub("", str(error))))

    def lacks(self, error: Exception) -> bool:
        return bool(_LACKS.search(str(error)))

    def advice(self, format_name: str) -> str | None:
        if format_name == "tensorfloat32":
            return "set the provider option use_tf32=0 (here: provider.use_tf32=0)"
        return None

    @property
    def kernels(self) -> Hashable:
        return self.name, self._provider

    def _session_options(self, purpose: Purpose) -> Any:
        settings = self._ort.SessionOptions()
        settings.log_severity_level = _LOG_ONLY_FATAL
        if "optimize" in self.options:
            level = _OPTIMIZATION_LEVELS[self.options["optimize"]]
            settings.graph_optimization_level = getattr(self._ort.GraphOptimizationLevel, level)
        if "threads" in self.options:
            settings.intra_op_num_threads = int(self.options["threads"])
        elif purpose == "racing":
            settings.intra_op_num_threads = max(_RACING_THREADS, os.cpu_count() or 1)
        if purpose != "serving":
            settings.enable_cpu_mem_arena = False
            settings.enable_mem_pattern = False
            settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return settings


class _OnnxRuntimeProgram:
    def __init__(self, ort: Any, session: Any, detached: Mapping[str, Any]) -> None:
        self._ort = ort
        self._session = session
        self._detached = detached  # The session may point into these for as long as it lives.
        inputs = session.get_inputs() + session.get_overridable_initializers()
        self.input_names = {value.name for value in inputs}
        self._output_names = [value.name for value in session.get_outputs()]
        self._has_non_numpy_output = any(
            _NON_NUMPY_TENSOR.fullmatch(value.type) for value in session.get_outputs()
        )
        self._run_options = self._new_run_options()

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        cancellation = CANCELLATION.get()
        if cancellation is None:
            return self._run(feeds, self._run_options)
        options = self._new_run_options()  # The shared ones would stop every run.
        with cancellation.interrupting(lambda: setattr(options, "terminate", True)):
            return self._run(feeds, options)

    def _new_run_options(self) -> Any:
        options = self._ort.RunOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        return options

    def _run(self, feeds: Mapping[str, Value], options: Any) -> dict[str, Value]:
        if self._has_non_numpy_output:
            given = {name: self._to_ort_value(value) for name, value in feeds.items()}
            held = self._session.run_with_ort_values(self._output_names, given, options)
            values = [_from_ort_value(value) for value in held]
        else:
            given = {name: self._to_feed(value) for name, value in feeds.items()}
            values = self._session.run(self._output_names, given, options)
        results = dict(zip(self._output_names, values, strict=True))
        # An input or weight that is also an output comes back as a view of the original.
        for name, value in results.items():
            if isinstance(value, np.ndarray) and (name in feeds or name in self._detached):
                results[name] = value.copy()
        return results

    def _to_feed(self, value: Value) -> Any:
        if type(value) is np.ndarray and value.dtype in _COMMON_DTYPES and value.flags.carray:
            return value  # The checks below would take as long as a small model does.
        if isinstance(value, list):
            return [_plain(item) for item in value]
        if not isinstance(value, np.ndarray | np.generic):
            return value
        if onnx_type_of(value.dtype) == TensorProto.STRING:
            return np.asarray(value, dtype=object)
        return _plain(value) if is_numpy_number(value.dtype) else self._to_ort_value(value)

    def _to_ort_value(self, value: Value) -> Any:
        if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OUST":
            raise TypeError("only numeric inputs can go with a bfloat16, float8 or int4 output")
        if is_numpy_number(value.dtype):
            return self._ort.OrtValue.ortvalue_from_numpy(_plain(value))
        held = self._ort.OrtValue.ortvalue_from_shape_and_type(
            list(value.shape), onnx_type_of(value.dtype)
        )
        raw = to_raw(np.asarray(value))
        if raw.size != held.tensor_size_in_bytes():
            raise TypeError(f"it stores {value.dtype} in a layout that we do not know")
        if raw.size:
            ctypes.memmove(held.data_ptr(), raw.ctypes.data, raw.size)
        return held


def _is_non_numpy(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind != "O" and not is_numpy_number(spec.dtype)


def _from_ort_value(held: Any) -> Array:
    if not held.is_tensor():
        raise TypeError("only tensor outputs can go with a bfloat16, float8 or int4 output")
    if not _NON_NUMPY_TENSOR.fullmatch(held.data_type()):
        return np.asarray(held.numpy())
    raw = np.empty(held.tensor_size_in_bytes(), np.uint8)
    if raw.size:
        ctypes.memmove(raw.ctypes.data, held.data_ptr(), raw.size)
    return from_raw(raw, held.element_type(), held.shape())


def _detachable_weights(graph: Graph) -> list[str]:
    """The weights to hand over as arrays, which saves copies and has no 2 GiB limit."""
    # It drops unread weights first, and then refuses data for them.
    read = {name for node in graph.nodes for name in node.reads}
    return [
        name
        for name, array in graph.weights.items()
        if name in read
        and is_numpy_number(array.dtype)
        and array.nbytes >= _SMALLEST_DETACHED_BYTES
    ]


def _plain(array: Array | np.generic) -> Array:
    return np.require(array, requirements=("C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"))
