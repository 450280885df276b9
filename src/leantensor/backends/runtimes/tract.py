"""Sonos's tract as a backend."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from leantensor.backends.protocol import Backend, import_runtime, require_plain

if TYPE_CHECKING:
    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Run

_LACKS = re.compile(
    r"Unimplemented\(|Unknown DatumType|Unsupported DatumType|[Uu]nsupported (mode|type)"
)


class Tract(Backend):
    external_data = "files"
    needs_output_types = False
    needs_constant_sizes = True

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        os.environ.setdefault("RUST_LIB_BACKTRACE", "0")  # One for each error would be slow.
        self._tract = import_runtime("tract")
        self.version = str(self._tract.version())

    def load(self, model: Model) -> Run:
        compiled: dict[object, tuple[Any, list[str], list[bool]]] = {}

        def run(feeds: dict[str, Any]) -> dict[str, Any]:
            arrays = require_plain(feeds)
            shapes = tuple(array.shape for array in arrays.values())
            if shapes not in compiled:
                compiled.clear()
                compiled[shapes] = self._compile(model, arrays)
            runnable, inputs, are_sizes = compiled[shapes]
            results = runnable.run([arrays[name] for name in inputs])
            # Its type for sizes, which stands for int64, has no NumPy form.
            int64 = self._tract.DatumType.I64
            plain = [x.convert_to(int64) if size else x for x, size in zip(results, are_sizes)]
            return {name: x.to_numpy() for name, x in zip(model.outputs, plain)}

        return run

    def lacks(self, error: Exception) -> bool:
        return bool(_LACKS.search(str(error)))

    def explain(self, error: Exception) -> str:
        return str(error).partition("Stack backtrace:")[0]

    @classmethod
    def reproducer(cls, options: Mapping[str, str]) -> str:
        return _SCRIPT

    def _compile(
        self, model: Model, arrays: Mapping[str, Any]
    ) -> tuple[Any, list[str], list[bool]]:
        """For these very shapes, as its users do: it cannot analyse most models with open sizes."""
        read = self._tract.onnx().load(str(model.path))
        inputs = [read.input_name(n) for n in range(read.input_count())]
        for n, array in enumerate(arrays[name] for name in inputs):
            kind = "bool" if array.dtype == bool else f"{array.dtype.kind}{8 * array.itemsize}"
            read.set_input_fact(n, ",".join([*map(str, array.shape), kind]))
        for n in range(read.output_count()):
            read.set_output_fact(n, None)
        typed = read.into_model()
        facts = [str(typed.output_fact(n)).lower() for n in range(typed.output_count())]
        return typed.into_runnable(), inputs, ["tdim" in fact for fact in facts]


_SCRIPT = """\
import tract

print("tract", tract.version())


def load(path, inputs, outputs):
    def run(feeds):
        read = tract.onnx().load(path)
        arrays = [feeds[read.input_name(n)] for n in range(read.input_count())]
        for n, array in enumerate(arrays):
            kind = "bool" if array.dtype == bool else f"{array.dtype.kind}{8 * array.itemsize}"
            read.set_input_fact(n, ",".join([*map(str, array.shape), kind]))
        for n in range(len(outputs)):
            read.set_output_fact(n, None)
        typed = read.into_model()
        sizes = ["tdim" in str(typed.output_fact(n)).lower() for n in range(len(outputs))]
        pairs = zip(typed.into_runnable().run(arrays), sizes)
        return [(x.convert_to(tract.DatumType.I64) if tdim else x).to_numpy() for x, tdim in pairs]

    return run
"""
