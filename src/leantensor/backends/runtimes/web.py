"""onnxruntime-web's WebAssembly build as a backend, under Node, from the user's own install."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from leantensor.backends.exits import describe_exit, is_crash
from leantensor.backends.protocol import Backend, require_plain
from leantensor.backends.runtimes import onnx_runtime
from leantensor.program.errors import BackendCrashError, BackendError, MissingBackendError

if TYPE_CHECKING:
    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Run

_PACKAGE = "onnxruntime-web"
_SERVER = Path(__file__).with_name("web.cjs")
_ANSWER = b"answer: "
_LEVELS = {"off": "disabled", "basic": "basic", "extended": "extended", "all": "all"}
_LACKS = re.compile(
    r"ERROR_CODE: 9,|[Uu]nsupported (data|tensor) type|non-tensor|not a tensor|ARRAYS\[type\]"
)


class OnnxRuntimeWeb(Backend):
    option_values: ClassVar = {"path": str, "node": str, "optimize": tuple(_LEVELS), "threads": int}
    needs_output_types = False

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self._node, self._arguments = _find_node(options), _arguments(options)
        self.version = json.loads(Path(self._arguments[0], "package.json").read_bytes())["version"]
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: object = None  # Node holds one model at a time.
        self._lock = threading.Lock()

    def load(self, model: Model) -> Run:
        token = object()

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            with self._lock, tempfile.TemporaryDirectory(prefix="leantensor-") as folder:
                inputs = []
                for n, (name, array) in enumerate(require_plain(feeds).items()):
                    array.tofile(file := os.path.join(folder, f"input_{n}"))
                    inputs.append(
                        {"name": name, "file": file, "type": array.dtype.name, "dims": array.shape}
                    )
                outputs = [
                    {"name": name, "file": os.path.join(folder, f"output_{n}")}
                    for n, name in enumerate(model.outputs)
                ]
                path = None if self._loaded is token else str(model.path)
                self._loaded = None
                results = self._ask({"model": path, "inputs": inputs, "outputs": outputs})
                self._loaded = token
                return {
                    output["name"]: np.fromfile(output["file"], x["type"]).reshape(x["dims"])
                    for output, x in zip(outputs, results)
                }

        return run

    def lacks(self, error: Exception) -> bool:
        return bool(_LACKS.search(str(error)) or onnx_runtime.LACKS.search(str(error)))

    def explain(self, error: Exception) -> str:
        return onnx_runtime.explain(error).rpartition("ERROR_MESSAGE: ")[2]

    def kernels(self) -> str:
        return self._arguments[0]

    @classmethod
    def reproducer(cls, options: Mapping[str, str]) -> str:
        server = _SERVER.read_text("utf-8")
        return f'SERVER = r"""{server}"""\nARGUMENTS = {_arguments(options)!a}\n{_SCRIPT}'

    def _ask(self, request: object) -> list[Any]:
        if self._process is None:
            self._process = subprocess.Popen(
                [self._node, str(_SERVER), *self._arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            self._end = weakref.finalize(self, _end, self._process)
        process, said = self._process, ""
        assert process.stdin
        assert process.stdout
        with suppress(OSError):  # If it has ended, what it printed says why.
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        for line in process.stdout:
            if line.startswith(_ANSWER):
                return self._results_in(json.loads(line[len(_ANSWER) :]))
            said = line.decode(errors="replace") if b"Error" in line[:80] else said
        status = process.wait()
        self._restart()
        kind = BackendCrashError if is_crash(status) else BackendError
        raise kind(f"node ended with {describe_exit(status)}, and gave no answer. {said}")

    def _results_in(self, reply: Mapping[str, Any]) -> list[Any]:
        if reply.get("crashed"):  # Its memory is in an unknown state.
            self._restart()
            raise BackendCrashError(f"WebAssembly traps: {reply['error']}")
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return list(reply["results"])

    def _restart(self) -> None:
        self._end()
        self._process = None


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(OSError), process:
        pass


def _find_node(options: Mapping[str, str]) -> str:
    name = options.get("node", "node")
    found = shutil.which(os.path.expanduser(name))
    if found is None:
        raise MissingBackendError(f"{_PACKAGE} needs Node.js, and {name!r} was not found")
    return found


def _arguments(options: Mapping[str, str]) -> list[str]:
    level = _LEVELS[options.get("optimize", "all")]
    return [_find_package(options.get("path")), options.get("threads", "1"), level]


def _find_package(given: str | None) -> str:
    """As Node would from that folder, or from the current one."""
    start = Path(given or "").expanduser().absolute()
    folders = [start / _PACKAGE] if given else []
    folders += [x / "node_modules" / _PACKAGE for x in (start, *start.parents) if start.is_dir()]
    if not given:
        folders += [
            Path(x, _PACKAGE) for x in os.environ.get("NODE_PATH", "").split(os.pathsep) if x
        ]
    for folder in [start, *folders] if start.name == _PACKAGE else folders:
        if (folder / "package.json").is_file():
            return str(folder.resolve())
    raise MissingBackendError(
        f"{_PACKAGE} is not installed in {start}; run `npm install {_PACKAGE}` there, "
        f"or name your project's folder as in {_PACKAGE}:path=FOLDER"
    )


_SCRIPT = """\
import json
import subprocess

REPEATS = 1
subprocess.check_call(["node", "--version"])
print("onnxruntime-web", json.loads(Path(ARGUMENTS[0], "package.json").read_bytes())["version"])


def load(path, inputs, outputs):
    def run(feeds):
        with tempfile.TemporaryDirectory() as folder:
            given = [dict(name=x, file=f"{folder}/i{n}") for n, x in enumerate(inputs)]
            wanted = [dict(name=x, file=f"{folder}/o{n}") for n, x in enumerate(outputs)]
            for each in given:
                array = feeds[each["name"]]
                array.tofile(each["file"])
                each.update(type=array.dtype.name, dims=array.shape)
            request = json.dumps(dict(model=path, inputs=given, outputs=wanted))
            command = ["node", "-e", SERVER, *ARGUMENTS]
            printed = subprocess.check_output(command, input=request, text=True)
            reply = json.loads(printed.rpartition("answer: ")[2])
            if "error" in reply:
                raise RuntimeError(reply["error"])
            pairs = zip(wanted, reply["results"])
            return [np.fromfile(at["file"], x["type"]).reshape(x["dims"]) for at, x in pairs]

    return run
"""
