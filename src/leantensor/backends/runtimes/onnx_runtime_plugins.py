"""Providers that ship apart from ONNX Runtime, as a library that it loads."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from typing import Any

from leantensor.program.errors import BackendError, MissingBackendError, one_line

_registered: set[tuple[str, str]] = set()  # ONNX Runtime refuses to be told twice


def register(ort: Any, plugin: str, provider: str) -> None:
    """`plugin` is the library's path, or a module whose `get_library_path()` gives that."""
    if not hasattr(ort, "register_execution_provider_library"):
        raise BackendError(
            f"plugin={plugin} needs onnxruntime 1.23 or later, and this is {ort.__version__}"
        )
    path = _library_of(plugin)
    if (provider, path) not in _registered:
        try:
            ort.register_execution_provider_library(provider, path)
        except Exception as error:
            raise BackendError(f"plugin={plugin} does not load: {one_line(error)}") from error
        _registered.add((provider, path))
    if not device_of(ort, provider):
        offered = sorted({x.ep_name for x in ort.get_ep_devices() if _is_plugged_in(x)})
        raise BackendError(
            f"plugin={plugin} finds no device for {provider}"
            + f"; plug-ins offer {', '.join(offered)}" * bool(offered)
        )


def device_of(ort: Any, provider: str) -> Any:
    """The first that a plug-in offers under this name, or None."""
    devices = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else ()
    return next((x for x in devices if x.ep_name == provider and _is_plugged_in(x)), None)


def add_chain(ort: Any, chosen: Any, providers: Mapping[str, dict[str, str]]) -> None:
    """A session's `providers` argument silently drops a plug-in."""
    for name, options in providers.items():
        if device := device_of(ort, name):
            chosen.add_provider_for_devices([device], options)
        elif name != "CPUExecutionProvider":  # which always comes last
            chosen.add_provider(name, options)


def source_of_library(plugin: str) -> str:
    """A Python expression for a reproducer."""
    path = os.path.expanduser(plugin)
    if os.path.isfile(path):
        return ascii(os.path.abspath(path))
    return f"__import__('importlib').import_module({plugin!a}).get_library_path()"


def _is_plugged_in(device: Any) -> bool:
    return "library_path" in device.ep_metadata or any(x == device.ep_name for x, _ in _registered)


def _library_of(plugin: str) -> str:
    if os.path.isfile(path := os.path.expanduser(plugin)):
        return os.path.abspath(path)
    try:
        return str(importlib.import_module(plugin).get_library_path())
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise MissingBackendError(
            f"plugin={plugin} is neither a library's file nor a module that has "
            f"get_library_path(), such as onnxruntime_qnn: {one_line(error)}"
        ) from error
