"""`--version`: the backends and devices that are found here."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial

import leantensor
from leantensor.backends.protocol import import_runtime
from leantensor.backends.registry import BUILT_IN, is_installed, registered_names
from leantensor.backends.runner import Runner
from leantensor.cli.terminal import say
from leantensor.kernels.cpu.base.host import host
from leantensor.program.errors import MissingBackendError, one_line
from leantensor.program.plain_text import count_of


def show_version() -> None:
    say(f"leantensor {leantensor.__version__}")
    probes: dict[str, Callable[[], str]] = {
        "numpy": lambda: f"{importlib.import_module('numpy').__version__}, built in",
        "onnxruntime": _onnx_runtime,
        "openvino": _open_vino,
    }
    others = [name for name in registered_names() if name not in (*probes, *BUILT_IN, "command")]
    probes |= {name: partial(_version_of, name) for name in others}
    probes |= {
        "cpu": lambda: f"{host().cpu}, {count_of(leantensor.get_num_threads(), 'thread')}",
        "gpu": _gpus,
    }
    for name, probe in probes.items():
        kind = "device" if name in ("cpu", "gpu") else "backend"
        try:
            found = probe() if kind == "device" or is_installed(name) else "not installed"
        except Exception as error:  # a broken install is just what this is asked to show
            found = f"broken: {one_line(error)}"
        say((f"{kind:<8}", "dim"), f"{name:<15} {found}")


def _onnx_runtime() -> str:
    runtime = import_runtime("onnxruntime")
    return f"{runtime.__version__}: {', '.join(runtime.get_available_providers())}"


def _open_vino() -> str:
    runtime = import_runtime("openvino")
    return f"{runtime.__version__.partition('-')[0]}: {', '.join(runtime.Core().available_devices)}"


def _version_of(name: str) -> str:
    try:
        with Runner(name) as runner:
            return runner.version or "installed"
    except MissingBackendError as error:
        return "not installed" if "is not installed" in str(error) else one_line(error)


def _gpus() -> str:
    if importlib.util.find_spec("torch") is None:
        return "none: torch is not installed"
    cuda = importlib.import_module("torch").cuda
    names = [cuda.get_device_name(number) for number in range(cuda.device_count())]
    kernels = "Triton" if importlib.util.find_spec("triton") else "plain torch, without Triton"
    return f"{', '.join(names)}: {kernels}" if names else "none"
