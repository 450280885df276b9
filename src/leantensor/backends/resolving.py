"""From a spec such as `openvino:precision=f32` to a backend."""

import importlib.util

from leantensor.backends.builtin import BuiltinBackend
from leantensor.backends.interface import Backend
from leantensor.backends.onnx_runtime import OnnxRuntimeBackend
from leantensor.backends.open_vino import OpenVinoBackend
from leantensor.graph.errors import did_you_mean, list_names

_BACKENDS: dict[str, type[Backend]] = {
    "numpy": BuiltinBackend,
    "exact": BuiltinBackend,
    "onnxruntime": OnnxRuntimeBackend,
    "openvino": OpenVinoBackend,
}
_LARGEST_COUNT = 4096


def resolve_backend(spec: str) -> Backend:
    """Parse `name[:key=value,...]`.

    Raises ValueError for a bad spec, MissingBackendError if the runtime is not installed, and
    BackendError if it lacks the provider or device.
    """
    if not isinstance(spec, str):
        raise TypeError(f"a backend is a string such as 'onnxruntime', not {type(spec).__name__}")
    name, _, settings = (part.strip() for part in spec.partition(":"))
    backend = _look_up(name)
    options: dict[str, str] = {}
    for setting in settings.split(",") if settings else ():
        key, _, value = (part.strip() for part in setting.partition("="))
        _check_option(name, key, value)
        if key in options:
            raise ValueError(f"backend option {key!r} is given twice")
        options[key] = value
    return backend(name, options)


def is_installed(name: str) -> bool:
    """Whether the backend's package is there. It is not imported."""
    return _look_up(name) is BuiltinBackend or importlib.util.find_spec(name) is not None


def _look_up(name: str) -> type[Backend]:
    if name not in _BACKENDS:
        raise ValueError(
            f"unknown backend {name!r}{did_you_mean(name, _BACKENDS)}; "
            f"choose from {list_names(_BACKENDS)}"
        )
    return _BACKENDS[name]


def _check_option(name: str, key: str, value: str) -> None:
    known = _BACKENDS[name].option_values
    if key not in known:
        raise ValueError(
            f"backend {name!r} has no option {key!r}{did_you_mean(key, known)}; "
            f"it takes {list_names(known)}"
        )
    allowed = known[key]
    if not value:
        raise ValueError(f"backend option {key!r} needs a value, as in {name}:{key}=VALUE")
    if allowed is int and not (value.isdecimal() and 1 <= int(value) <= _LARGEST_COUNT):
        raise ValueError(f"backend option {key!r} must be 1 to {_LARGEST_COUNT}, not {value!r}")
    if isinstance(allowed, tuple) and value not in allowed:
        raise ValueError(
            f"backend option {key!r} must be one of {list_names(allowed)}, not {value!r}"
        )
