"""The runtimes of phones. Each request brings a whole file, and the kernels to run it with."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from leantensor.backends.protocol import Backend, import_runtime

if TYPE_CHECKING:
    from leantensor.arrays.dtypes import Array
    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Run

_LITERT_KERNELS = {
    "reference": "BUILTIN_REF",
    "plain": "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    "xnnpack": "BUILTIN",
}


class PhoneBackend(Backend):
    option_values: ClassVar = {"xnnpack": ("on", "off")}
    is_reentrant = True

    def load(self, model: Model) -> Run:
        return lambda feeds: {"answer": {"is": self.answer(**feeds)}}

    def answer(self, content: bytes, inputs: Sequence[Array], kernels: str, taps: bool) -> Any:
        """The outputs in order. With `taps`, every tensor by its number."""
        raise NotImplementedError


class ExecuTorch(PhoneBackend):
    """Its file says which parts go to XNNPACK."""

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self._torch = import_runtime("torch", "executorch")
        import_runtime("executorch")
        self._runtime = import_runtime("executorch.runtime", "executorch").Runtime.get()
        self.version = metadata.version("executorch")

    def answer(self, content: bytes, inputs: Sequence[Array], kernels: str, taps: bool) -> Any:
        program = self._runtime.load_program(bytes(content))
        names = sorted(program.method_names, key=lambda x: x != "forward")
        results = program.load_method(names[0]).execute([self._torch.tensor(x) for x in inputs])
        return [np.array(x.numpy() if self._torch.is_tensor(x) else x) for x in results]


class LiteRt(PhoneBackend):
    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        import_runtime("ai_edge_litert", "litert")
        self._module = import_runtime("ai_edge_litert.interpreter", "litert")
        self.version = metadata.version("ai-edge-litert")

    def answer(self, content: bytes, inputs: Sequence[Array], kernels: str, taps: bool) -> Any:
        interpreter = self._module.Interpreter(
            model_content=bytes(content),
            experimental_op_resolver_type=self._module.OpResolverType[_LITERT_KERNELS[kernels]],
            experimental_preserve_all_tensors=taps,
        )
        given, wanted = interpreter.get_input_details(), interpreter.get_output_details()
        for name in interpreter.get_signature_list():
            runner = interpreter.get_signature_runner(name)
            if runner._subgraph_index == 0:  # which `invoke` runs
                ends = runner.get_input_details(), runner.get_output_details()
                given, wanted = map(_in_order, ends)
            del runner  # The interpreter refuses to run while one is alive.
        for spec, x in zip(given, inputs):
            if tuple(spec["shape"]) != x.shape and len(spec["shape"]) == x.ndim:
                interpreter.resize_tensor_input(spec["index"], x.shape)
        interpreter.allocate_tensors()
        for spec, x in zip(given, inputs):  # Its converter narrows 64 bits to 32.
            interpreter.set_tensor(spec["index"], x.astype(spec["dtype"]))
        interpreter.invoke()
        if not taps:
            return [interpreter.get_tensor(x["index"]) for x in wanted]
        written = {x for node in interpreter._get_ops_details() for x in node["outputs"]}
        return {int(x): interpreter.get_tensor(x) for x in written | {x["index"] for x in given}}


def signature_order(name: str) -> list[Any]:
    """So that args_10 follows args_9."""
    return [int(x) if x.isdecimal() else x for x in re.split(r"(\d+)", name)]


def _in_order(specs: Mapping[str, Any]) -> list[Any]:
    return [specs[x] for x in sorted(specs, key=signature_order)]
