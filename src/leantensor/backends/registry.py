"""Which backends there are. This imports none of them, and nothing else that is slow."""

import importlib.util
from importlib.metadata import entry_points

from leantensor.program.errors import did_you_mean, list_names

BUILT_IN = ("numpy", "exact")
PHONE_FILES = {".pte": "executorch", ".tflite": "litert"}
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


def registered_names() -> list[str]:
    """Ours, then those of installed packages."""
    return list(dict.fromkeys([*BUILT_IN, *_OURS, *sorted(entry_points(group=_GROUP).names)]))


def is_installed(name: str) -> bool:
    """Whether the backend's Python package is there, if it needs one. It is not imported."""
    if name not in BUILT_IN:
        target_of(name)
    package = _OURS[name][1] if name in _OURS else None
    return package is None or importlib.util.find_spec(package) is not None


def target_of(name: str) -> str:
    if name in _OURS:
        return f"{__package__}.runtimes.{_OURS[name][0]}"
    for entry in entry_points(group=_GROUP, name=name):
        return f"{entry.module}:{entry.attr}"
    if name == "llama.cpp":
        raise ValueError(
            "the backend llama.cpp runs only GGUF files, and only in an audit or a repair"
        )
    if name in PHONE_FILES.values():
        raise ValueError(f"the backend {name} runs no ONNX; audit a module, or a file of its own")
    known = registered_names()
    raise ValueError(
        f"unknown backend {name!r}{did_you_mean(name, known)}; choose from {list_names(known)}"
    )
