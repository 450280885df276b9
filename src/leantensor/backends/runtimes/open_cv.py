"""OpenCV's `cv2.dnn` as a backend."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from leantensor.backends.protocol import Backend, import_runtime, require_plain
from leantensor.program.errors import BackendError, UnsupportedError

if TYPE_CHECKING:
    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Run

_LACKS = re.compile(
    r"Can't create layer|\(-213:|\(-210:|[Uu]nsupported (data ?)?type|tensor\.has_shape\(\)"
    r"|has_tensor_type\(\)"
)
_SOURCE_LOCATION = re.compile(r"OpenCV\([^)]*\) \S+:\d+: error: | in function '[^']*'|\n>")


class OpenCv(Backend):
    option_values: ClassVar = {"engine": ("auto", "new", "classic"), "threads": int}

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self._cv = import_runtime("cv2", "opencv")
        self.version = str(self._cv.__version__)
        engine = f"ENGINE_{options.get('engine', '').upper()}"
        if "engine" in options and not hasattr(self._cv.dnn, engine):
            raise BackendError(f"OpenCV {self.version} has no engine {options['engine']!r}")
        self._engine = [getattr(self._cv.dnn, engine)] if "engine" in options else []

    def load(self, model: Model) -> Run:
        self._cv.setNumThreads(int(self.options.get("threads", -1)))
        whole = model.in_one_piece()
        source = str(model.path) if whole is None else np.frombuffer(whole, np.uint8)
        net = self._cv.dnn.readNetFromONNX(source, *self._engine)

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            for name, array in require_plain(feeds).items():
                if not array.size:
                    raise UnsupportedError("it takes no empty tensor")
                # A bare array's last axis would be taken for channels.
                net.setInput(self._cv.Mat(array, wrap_channels=False), name)
            results = net.forward(list(model.outputs))
            return {name: _as_declared(x, name, model) for name, x in zip(model.outputs, results)}

        return run

    def lacks(self, error: Exception) -> bool:
        return bool(_LACKS.search(str(error)))

    def explain(self, error: Exception) -> str:
        return _SOURCE_LOCATION.sub("", str(error))

    @classmethod
    def reproducer(cls, options: Mapping[str, str]) -> str:
        engine = f", cv2.dnn.ENGINE_{options['engine'].upper()}" if "engine" in options else ""
        return _SCRIPT.format(threads=int(options.get("threads", -1)), engine=engine)


def _as_declared(array: Any, name: str, model: Model) -> Any:
    if array is None:
        raise UnsupportedError(f"it returns no empty tensor, which {name!r} seems to be")
    # It holds float16 as float32, by design and in every operator.
    is_widened = model.output_types.get(name) == "float16" and array.dtype == np.float32
    with np.errstate(over="ignore"):
        return array.astype(np.float16) if is_widened else array


_SCRIPT = """\
import cv2

print("opencv", cv2.__version__)
cv2.setNumThreads({threads})


def load(path, inputs, outputs):
    net = cv2.dnn.readNetFromONNX(path{engine})

    def run(feeds):
        for name, array in feeds.items():
            net.setInput(cv2.Mat(array, wrap_channels=False), name)
        return net.forward(outputs)

    return run
"""
