"""Any program as a backend: `PROGRAM MODEL INPUT_FOLDER OUTPUT_FOLDER`."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from leantensor.backends.exits import describe_exit, is_crash
from leantensor.backends.protocol import Backend, require_plain
from leantensor.backends.shell import words_of
from leantensor.program.errors import (
    BackendCrashError,
    BackendError,
    MissingBackendError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from leantensor.arrays.dtypes import Array
    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Run

_UNSUPPORTED_STATUS = 3
_TAIL_BYTES = 4096


class Command(Backend):
    option_values: ClassVar = {"run": str}
    is_costly = True

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self._command = _command_in(options)

    def load(self, model: Model) -> Run:
        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            with tempfile.TemporaryDirectory(prefix="leantensor-") as folder:
                given, written = Path(folder, "inputs"), Path(folder, "outputs")
                given.mkdir()
                written.mkdir()
                _write_inputs(given, model, require_plain(feeds))
                self._call([str(model.path), str(given), str(written)], Path(folder, "log"))
                return {
                    name: _read_output(written / f"output_{n}.npy", name)
                    for n, name in enumerate(model.outputs)
                }

        return run

    @classmethod
    def reproducer(cls, options: Mapping[str, str]) -> str:
        return _SCRIPT.replace("WORDS", ascii(_command_in(options)), 1)

    def _call(self, arguments: list[str], log: Path) -> None:
        # A file, since a server that it leaves running, as adb does, would hold a pipe open.
        with log.open("w+b") as file:
            status = subprocess.call(
                [*self._command, *arguments], stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = file.read().decode(errors="replace").strip().splitlines()
        if status:
            kind = UnsupportedError if status == _UNSUPPORTED_STATUS else BackendError
            said = "".join(x if x.isprintable() else "?" for x in f": {lines[-1]}") if lines else ""
            raise (BackendCrashError if is_crash(status) else kind)(
                f"it ended with {describe_exit(status)}{said}"
            )


def _command_in(options: Mapping[str, str]) -> list[str]:
    if "run" not in options:
        raise BackendError("the backend 'command' needs a program, as in command:run=./my_runtime")
    text = options["run"]
    try:
        words = [text] if os.path.isfile(text) else words_of(text) or [text]
    except ValueError:
        raise BackendError(f"the command {text!r} opens a quote and does not close it") from None
    program = shutil.which(os.path.expanduser(words[0]))
    if program is None and os.path.isfile(words[0]):
        program = shutil.which(os.path.abspath(words[0]))
    if program is None:
        problem = "is not executable" if os.path.exists(words[0]) else "was not found"
        raise MissingBackendError(f"the program {words[0]!r} {problem}")
    return [os.path.abspath(program), *words[1:]]


def _write_inputs(folder: Path, model: Model, feeds: Mapping[str, Array]) -> None:
    inputs = []
    for n, name in enumerate(model.inputs):
        path, array = folder / f"input_{n}.npy", feeds[name]
        np.save(path, array)
        offset = path.stat().st_size - array.nbytes
        layout = {"dtype": array.dtype.name, "shape": array.shape, "offset": offset}
        inputs.append({"name": name, "file": path.name, **layout})
    outputs = [{"name": name, "file": f"output_{n}.npy"} for n, name in enumerate(model.outputs)]
    (folder / "manifest.json").write_text(json.dumps({"inputs": inputs, "outputs": outputs}))


def _read_output(path: Path, name: str) -> Array:
    if not path.is_file():
        raise BackendError(f"it wrote no {path.name}, for the output {name!r}")
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # Its parser has many ways to fail.
        raise BackendError(f"its {path.name} is not a whole .npy file") from error
    if array.dtype.kind not in "biufcU":
        raise BackendError(f"its {path.name} holds {array.dtype}, not numbers")
    return np.asarray(array)


_SCRIPT = """\
import json
import subprocess

COMMAND = WORDS
REPEATS = 1
os.stat(COMMAND[0])  # It is there.


def load(path, inputs, outputs):
    def run(feeds):
        with tempfile.TemporaryDirectory() as given, tempfile.TemporaryDirectory() as written:
            manifest = {"inputs": [], "outputs": []}
            for n, name in enumerate(inputs):
                file, array = Path(given, f"input_{n}.npy"), feeds[name]
                np.save(file, array)
                offset = file.stat().st_size - array.nbytes
                about = dict(dtype=array.dtype.name, shape=array.shape, offset=offset)
                manifest["inputs"].append(dict(name=name, file=file.name, **about))
            for n, name in enumerate(outputs):
                manifest["outputs"].append(dict(name=name, file=f"output_{n}.npy"))
            Path(given, "manifest.json").write_text(json.dumps(manifest))
            subprocess.check_call([*COMMAND, path, given, written])
            return [np.load(Path(written, x["file"])) for x in manifest["outputs"]]

    return run
"""
