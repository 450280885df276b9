"""From a spec such as `openvino:precision=f32` to an engine."""

import importlib.util
from importlib.metadata import entry_points

from leantensor.backends.builtin import BuiltinEngine
from leantensor.backends.engine import Engine
from leantensor.backends.hosted import Choice, LocalEngine
from leantensor.backends.remote import RemoteEngine
from leantensor.backends.specs import name_in, parse_options
from leantensor.backends.targets import load_target
from leantensor.graph.errors import did_you_mean, list_names

BUILT_IN = ("numpy", "exact")
_GROUP = "leantensor.backends"
# Each with its class in `runtimes`, and the package that it needs.
_OURS = {
    "onnxruntime": ("onnx_runtime:OnnxRuntime", "onnxruntime"),
    "openvino": ("open_vino:OpenVino", "openvino"),
    "opencv": ("open_cv:OpenCv", "cv2"),
    "tract": ("tract:Tract", "tract"),
    "onnxruntime-web": ("web:OnnxRuntimeWeb", None),
    "command": ("command:Command", None),
}


def resolve_backend(spec: str, *, isolated: bool = False) -> Engine:
    """The engine for a spec: in a worker process if `isolated`, or if it names another Python.

    Raises ValueError for a bad spec. Then, or when a worker starts, MissingBackendError if the
    runtime is not installed, and BackendError if it lacks the provider or device.
    """
    name = name_in(spec)
    if name in BUILT_IN:
        parse_options(spec, {})
        return BuiltinEngine(name)
    choice = choose(spec)
    return RemoteEngine(choice) if isolated or choice.python else LocalEngine(choice)


def choose(spec: str) -> Choice:
    """Find a runtime's class and check its options. The runtime itself is not imported."""
    name = name_in(spec)
    target = _target_of(name)
    backend = load_target(target)
    options = parse_options(spec, {**backend.option_values, "python": str})
    return Choice(name, backend, options, target)


def registered_names() -> list[str]:
    """Ours, then those of installed packages."""
    return list(dict.fromkeys([*BUILT_IN, *_OURS, *sorted(entry_points(group=_GROUP).names)]))


def is_installed(name: str) -> bool:
    """Whether the backend's Python package is there, if it needs one. It is not imported."""
    if name not in BUILT_IN:
        _target_of(name)
    package = _OURS[name][1] if name in _OURS else None
    return package is None or importlib.util.find_spec(package) is not None


def _target_of(name: str) -> str:
    if name in _OURS:
        return f"{__package__}.runtimes.{_OURS[name][0]}"
    for entry in entry_points(group=_GROUP, name=name):
        return f"{entry.module}:{entry.attr}"
    known = registered_names()
    raise ValueError(
        f"unknown backend {name!r}{did_you_mean(name, known)}; choose from {list_names(known)}"
    )
