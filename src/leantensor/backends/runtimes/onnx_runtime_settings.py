"""What a spec's options mean to ONNX Runtime: applied to a session, or written as a script."""

from __future__ import annotations

import ctypes
import glob
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from leantensor.backends.runtimes.onnx_runtime_plugins import source_of_library
from leantensor.program.errors import BackendError

CPU = "CPUExecutionProvider"
_SUFFIX = "ExecutionProvider"
_LEVELS = {
    "off": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
# The first words of the keys in onnxruntime_session_options_config_keys.h.
_FAMILIES = ("session", "optimization", "mlas", "ep")
# Settings that are attributes of SessionOptions, where a config entry would be ignored.
_ATTRIBUTES = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_mem_reuse",
    "use_deterministic_compute",
    "inter_op_num_threads",
    "intra_op_num_threads",
)
_MODES = {"sequential": "ORT_SEQUENTIAL", "parallel": "ORT_PARALLEL"}
OPTION_VALUES: dict[str, tuple[str, ...] | type[int] | type[str]] = {
    "provider": str,
    "plugin": str,
    "optimize": tuple(_LEVELS),
    "threads": int,
    "library": str,
    "provider.*": str,
    "session.execution_mode": tuple(_MODES),
    **{f"session.{x}": int if "threads" in x else ("0", "1") for x in _ATTRIBUTES},
    **{f"{family}.*": str for family in _FAMILIES},
}
# In an order in which each finds those that it needs.
_CUDA_LIBRARIES = ("nvJitLink", "cudart", "nvrtc", "cublasLt", "cublas", "curand", "cufft", "cudnn")


def providers_of(options: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """The chain, with each one's options. `provider.KEY` is the first's; or `provider.NAME.KEY`."""
    if "plugin" in options and "provider" not in options:
        raise BackendError(f"plugin={options['plugin']} needs its provider, as in provider=QNN")
    names = re.split(r"\s*[,+]\s*", options.get("provider", CPU))
    providers: dict[str, dict[str, str]] = {_full_name(name): {} for name in names}
    for key, value in options.items():
        family, _, rest = key.partition(".")
        if family == "provider" and rest:
            owner, _, own_key = rest.partition(".")
            if own_key and _full_name(owner) in providers:
                providers[_full_name(owner)][own_key] = value
            elif own_key and owner.endswith(_SUFFIX):
                raise BackendError(f"{key} is for {owner}, which is not among the providers")
            else:
                providers[_full_name(names[0])][rest] = value
    return providers


def session_options(ort: Any, options: Mapping[str, str], chosen: Any = None) -> Any:
    chosen = chosen or ort.SessionOptions()
    for name, (enum, member) in _enums(options).items():
        setattr(chosen, name, getattr(getattr(ort, enum), member))
    for name, number in _numbers(options).items():
        setattr(chosen, name, number)
    for key, value in _entries(options).items():
        chosen.add_session_config_entry(key, value)
    for path in _libraries(options):
        chosen.register_custom_ops_library(path)
    return chosen


def needs_cuda(providers: Iterable[str]) -> bool:
    return any(re.match("cuda|(nv)?tensorrt", name.lower()) for name in providers)


def preload_cuda(ort: Any) -> None:
    """The system's loader does not look in the folders where pip puts CUDA and cuDNN."""
    if hasattr(ort, "preload_dlls"):  # since 1.21
        ort.preload_dlls()
        return
    for name in _CUDA_LIBRARIES:
        for folder in sys.path:
            for path in glob.glob(f"{glob.escape(folder)}/nvidia/*/lib/lib{name}.so.*"):
                with suppress(OSError):
                    ctypes.CDLL(path)


def reproducer(options: Mapping[str, str]) -> str:
    providers = providers_of(options)
    lines = ["options = ort.SessionOptions()"]
    lines += [f"options.{k} = ort.{enum}.{member}" for k, (enum, member) in _enums(options).items()]
    lines += [f"options.{name} = {number}" for name, number in _numbers(options).items()]
    lines += [f"options.add_session_config_entry{entry!a}" for entry in _entries(options).items()]
    lines += [f"options.register_custom_ops_library({path!a})" for path in _libraries(options)]
    lines.append(f"providers = {providers!a}")
    lines.append("chain = list(providers.items())")
    if "plugin" in options:
        lines.append(_PLUGGING_IN.replace("LIBRARY", source_of_library(options["plugin"]), 1))
    if needs_cuda(providers):
        lines.append('getattr(ort, "preload_dlls", lambda: None)()')
    return _SCRIPT.replace("SETTINGS", "\n".join(lines), 1)


def short_name(name: str) -> str:
    return name[: -len(_SUFFIX)] if name.endswith(_SUFFIX) else name


def _full_name(name: str) -> str:
    return name if name.endswith(_SUFFIX) else name + _SUFFIX


def _enums(options: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    enums = {}
    if "optimize" in options:
        enums["graph_optimization_level"] = "GraphOptimizationLevel", _LEVELS[options["optimize"]]
    if "session.execution_mode" in options:
        enums["execution_mode"] = "ExecutionMode", _MODES[options["session.execution_mode"]]
    return enums


def _numbers(options: Mapping[str, str]) -> dict[str, int]:
    numbers = {"intra_op_num_threads": int(options["threads"])} if "threads" in options else {}
    for name in _ATTRIBUTES:
        if f"session.{name}" in options:
            number = int(options[f"session.{name}"])
            numbers[name] = number if "threads" in name else bool(number)
    return numbers


def _entries(options: Mapping[str, str]) -> dict[str, str]:
    """`session.mlas.KEY` is taken for `mlas.KEY`, as ONNX Runtime spells it."""
    entries = {}
    for key, value in options.items():
        family, _, rest = key.partition(".")
        if family in _FAMILIES and rest not in (*_ATTRIBUTES, "execution_mode"):
            is_nested = family == "session" and rest.partition(".")[0] in _FAMILIES
            entries[rest if is_nested else key] = value
    return entries


def _libraries(options: Mapping[str, str]) -> list[str]:
    given = options.get("library", "")
    paths = [given] if os.path.isfile(given) else filter(None, given.split(","))
    return [os.path.abspath(os.path.expanduser(path)) for path in paths]


_PLUGGING_IN = """\
(first, own), *others = chain
ort.register_execution_provider_library(first, LIBRARY)
options.add_provider_for_devices([x for x in ort.get_ep_devices() if x.ep_name == first][:1], own)
for other in (x for x in others if x[0] != "CPUExecutionProvider"):
    options.add_provider(*other)
chain = None"""
_SCRIPT = """\
import ctypes
import onnxruntime as ort

print("onnxruntime", ort.__version__)
SETTINGS
if not set(providers) <= set(ort.get_available_providers()):
    raise RuntimeError(f"it needs {list(providers)}")


def load(path, inputs, outputs):
    session = ort.InferenceSession(path, options, providers=chain)
    if not set(providers) <= set(session.get_providers()):
        give_up(f"could not start {list(providers)}")
    if not HAS_NARROW_TYPES:
        return lambda feeds: session.run(outputs, feeds)

    def run(feeds):  # It takes types that NumPy lacks only as raw memory.
        held = {}
        for name, array in feeds.items():
            tensor = numpy_helper.from_array(array)
            held[name] = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
            ctypes.memmove(held[name].data_ptr(), tensor.raw_data, len(tensor.raw_data))
        results = session.run_with_ort_values(outputs, held)
        raw = [ctypes.string_at(x.data_ptr(), x.tensor_size_in_bytes()) for x in results]
        return [from_bytes(data, x.element_type(), x.shape()) for data, x in zip(raw, results)]

    return run
"""
