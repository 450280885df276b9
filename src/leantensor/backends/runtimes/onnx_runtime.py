"""ONNX Runtime as a backend."""

from __future__ import annotations

import ctypes
import json
import os
import re
import tempfile
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from leantensor.backends.protocol import Backend, import_runtime
from leantensor.backends.runtimes import onnx_runtime_plugins as plugins
from leantensor.backends.runtimes import onnx_runtime_settings as settings
from leantensor.graph import wire
from leantensor.graph.cancellation import CANCELLATION
from leantensor.program.errors import BackendError, UnsupportedError, list_names, one_line

if TYPE_CHECKING:
    from leantensor.arrays.dtypes import Array
    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Run

LACKS = re.compile(
    r": NOT_IMPLEMENTED : |is not a registered function/op|only \*guarantees\* support"
    r"|Unsupported model IR version|\(layout == 1\) are not supported"
    r"|does not support double yet|data type is not supported with"
    r"|implemented only on the CUDA|\(CUDA (EP )?only\)|CPU \w+ only supports"
    r"|batch_size must be 1 when sequence_length > 1 and past context is given"
    r"|is too small for sequence_length"
)
_LOG_ONLY_FATAL = 4
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# More threads than cores interrupt each other, so a race shows even when the cores are busy.
_RACING_THREADS = 12
_COMMON_DTYPES = frozenset(map(np.dtype, ("float32", "float16", "int64", "int32", "uint8", "bool")))
_NARROW_NAMES = {number: name for name, (number, _) in wire.NARROW_TYPES.items()}
_NARROW_TENSOR = re.compile(r"tensor\((bfloat16|float[468]e\w+|u?int[24])\)")
_STATUS_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_SOURCE_LOCATION = re.compile(r"\S+\.(?:cc|h):\d+ (?:[^()\n]*\([^()\n]*\)(?: const)? )?")
_OWN_FILE = re.compile(r"Load model from \S*leantensor-\S+ failed:")


def explain(error: Exception) -> str:
    return _OWN_FILE.sub("", _SOURCE_LOCATION.sub("", _STATUS_PREFIX.sub("", str(error))))


class OnnxRuntime(Backend):
    option_values: ClassVar = settings.OPTION_VALUES
    external_data = "links"
    needs_output_types = False
    takes_containers = is_reentrant = True

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self._ort = import_runtime("onnxruntime")
        self.version = str(self._ort.__version__)
        self._providers = settings.providers_of(options)
        if "plugin" in options:
            plugins.register(self._ort, options["plugin"], next(iter(self._providers)))
        others = [name for name in self._providers if name != settings.CPU]
        self._plugged_in = [name for name in others if plugins.device_of(self._ort, name)]
        available = self._ort.get_available_providers()
        for name in self._providers:
            if name not in (*available, *self._plugged_in):
                raise BackendError(
                    f"onnxruntime has no provider {name!r} here; it has {list_names(available)}, "
                    "and plugin=MODULE adds one that ships apart"
                )
        if settings.needs_cuda(self._providers):
            settings.preload_cuda(self._ort)
        try:
            settings.session_options(self._ort, options)
        except Exception as error:
            raise BackendError(
                f"onnxruntime refuses an option: {one_line(explain(error))}"
            ) from error

    def load(self, model: Model) -> Run:
        chosen = self._session_options(model)
        source, held = self._source(model, chosen)
        is_watched = next(iter(self._providers)) != settings.CPU and model.purpose != "serving"
        can_tell = hasattr(self._ort.InferenceSession, "get_provider_graph_assignment_info")
        with ExitStack() as cleanup:
            if is_watched and can_tell:
                chosen.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            elif is_watched:
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="leantensor-"))
                chosen.enable_profiling = True
                chosen.profile_file_prefix = os.path.join(folder, "profile")
            if self._plugged_in:
                plugins.add_chain(self._ort, chosen, self._providers)
            chain = None if self._plugged_in else list(self._providers.items())
            session = self._ort.InferenceSession(
                source, chosen, providers=chain, enable_fallback=False
            )
            # A provider whose libraries fail to load is dropped with no more than a log line.
            for name in self._providers:
                if name not in session.get_providers():
                    raise BackendError(f"it could not start {name}; check its libraries")
            run = _OrtModel(self._ort, session, held).run
            if chosen.enable_profiling:
                return self._noting_providers(run, session, cleanup.pop_all())
        for part in session.get_provider_graph_assignment_info() if is_watched else ():
            self._placed += [(x.name, settings.short_name(part.ep_name)) for x in part.get_nodes()]
        return run

    def lacks(self, error: Exception) -> bool:
        return bool(LACKS.search(str(error)))

    def explain(self, error: Exception) -> str:
        return explain(error)

    def kernels(self) -> Hashable:
        rest = {k: v for k, v in self.options.items() if k not in ("optimize", "threads")}
        chain = [name for name in self._providers if name != settings.CPU]
        return tuple(sorted({**rest, "provider": ",".join(chain)}.items()))

    @classmethod
    def advice(cls, format_name: str) -> str | None:
        if format_name == "tensorfloat32":
            return "set the provider option use_tf32=0 (here: provider.use_tf32=0)"
        return None

    @classmethod
    def reproducer(cls, options: Mapping[str, str]) -> str:
        return settings.reproducer(options)

    def _session_options(self, model: Model) -> Any:
        chosen = self._ort.SessionOptions()
        chosen.log_severity_level = _LOG_ONLY_FATAL
        options = dict(self.options)
        if model.purpose == "racing":
            options.setdefault("threads", str(max(_RACING_THREADS, os.cpu_count() or 1)))
        if model.purpose != "serving":
            chosen.enable_cpu_mem_arena = chosen.enable_mem_pattern = False
            options.setdefault("session.intra_op.allow_spinning", "0")
        return settings.session_options(self._ort, options, chosen)

    def _source(self, model: Model, chosen: Any) -> tuple[str | bytes, dict[str, Any]]:
        """It maps large weights from their own files, or else copies them from our arrays."""
        release = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        parts = model.in_parts(in_place=release >= (1, 22))
        if parts is None or not all(map(self._can_lend, parts[1].values())):
            return str(model.path), {}
        outline, loose, folder = parts
        if folder:
            chosen.add_session_config_entry(_DATA_FOLDER, folder)
        held = {name: _to_ort_value(self._ort, array) for name, array in loose.items()}
        if held:
            chosen.add_external_initializers(list(held), list(held.values()))
        return outline, held

    def _can_lend(self, array: Array) -> bool:
        narrow = wire.NARROW_TYPES.get(wire.name_of(array.dtype))
        return narrow is None or (narrow[1] >= 8 and _takes_narrow_types(self._ort))

    def _noting_providers(self, run: Run, session: Any, cleanup: ExitStack) -> Run:
        """In older releases, only a profile tells which provider ran each kernel."""
        pending = [cleanup]

        def noting(feeds: dict[str, Any]) -> Mapping[str, Any]:
            results = run(feeds)
            if pending:
                with pending.pop(), open(session.end_profiling(), encoding="utf-8") as file:
                    self._placed += [
                        (re.sub("_kernel_time$", "", event["name"]), settings.short_name(provider))
                        for event in json.load(file, strict=False)
                        if (provider := event.get("args", {}).get("provider"))
                    ]
            return results

        return noting


class _OrtModel:
    def __init__(self, ort: Any, session: Any, held: Mapping[str, Any]) -> None:
        self._ort = ort
        self._session = session
        self._held = held  # The session may point into these for as long as it lives.
        self._output_names = [value.name for value in session.get_outputs()]
        self._has_narrow_output = any(
            _NARROW_TENSOR.fullmatch(value.type) for value in session.get_outputs()
        )
        self._run_options = self._new_run_options()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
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

    def _run(self, feeds: Mapping[str, Any], options: Any) -> dict[str, Any]:
        if self._has_narrow_output:
            given = {name: _to_ort_value(self._ort, value) for name, value in feeds.items()}
            held = self._session.run_with_ort_values(self._output_names, given, options)
            values = [_from_ort_value(value) for value in held]
        else:
            given = {name: self._to_feed(value) for name, value in feeds.items()}
            values = self._session.run(self._output_names, given, options)
        results = dict(zip(self._output_names, values))
        # An input or weight that is also an output comes back as a view of the original.
        for name, value in results.items():
            if isinstance(value, np.ndarray) and (name in feeds or name in self._held):
                results[name] = value.copy()
        return results

    def _to_feed(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.dtype in _COMMON_DTYPES and value.flags.carray:
            return value  # The checks below would take as long as a small model does.
        if isinstance(value, list):
            return [_plain(item) for item in value]
        if not isinstance(value, (np.ndarray, np.generic)):
            return value
        if value.dtype.kind in "OUST":
            return np.asarray(value, dtype=object)
        is_narrow = wire.name_of(value.dtype) in wire.NARROW_TYPES
        return _to_ort_value(self._ort, value) if is_narrow else _plain(value)


def _takes_narrow_types(ort: Any) -> bool:
    return hasattr(ort.OrtValue, "ortvalue_from_numpy_with_onnx_type")


def _to_ort_value(ort: Any, value: Any) -> Any:
    if not isinstance(value, (np.ndarray, np.generic)) or value.dtype.kind in "OUST":
        raise UnsupportedError("only numeric inputs can go with a bfloat16, float8 or int4 output")
    array, name = _plain(value), wire.name_of(value.dtype)
    if name not in wire.NARROW_TYPES:
        return ort.OrtValue.ortvalue_from_numpy(array)
    if not _takes_narrow_types(ort):
        raise UnsupportedError(f"this release takes no {name} from Python")
    onnx_type, bits = wire.NARROW_TYPES[name]
    if bits >= 8:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
            array.view(f"u{bits // 8}"), onnx_type
        )
    held = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), onnx_type)
    raw = wire.to_raw(array)
    if not hasattr(held, "tensor_size_in_bytes") or raw.size != held.tensor_size_in_bytes():
        raise UnsupportedError(f"it stores {name} in a layout that we do not know")
    if raw.size:
        ctypes.memmove(held.data_ptr(), raw.ctypes.data, raw.size)
    return held


def _from_ort_value(held: Any) -> Array:
    if not held.is_tensor():
        raise UnsupportedError("only tensor outputs can go with a bfloat16, float8 or int4 output")
    if not _NARROW_TENSOR.fullmatch(held.data_type()):
        return np.array(held.numpy())
    name = _NARROW_NAMES[held.element_type()]
    dtype = wire.dtype_named(name)
    raw = np.empty(wire.raw_size(dtype, held.shape()), np.uint8)
    if raw.size:
        ctypes.memmove(raw.ctypes.data, held.data_ptr(), raw.size)
    return wire.from_raw(raw, dtype, held.shape())


def _plain(array: Array | np.generic) -> Array:
    return np.require(array, requirements=("C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"))
