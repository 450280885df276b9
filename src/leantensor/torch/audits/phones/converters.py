"""Each vendor's own converter. The reproducers hold the same few calls."""

import gc
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from leantensor.backends.phone import Kernels, Phone
from leantensor.program.errors import BackendError, MissingBackendError
from leantensor.program.values import Value
from leantensor.torch.audits.exported.exporter import silenced
from leantensor.torch.audits.failures import explain
from leantensor.torch.audits.values import to_array

_PACKAGES = {"executorch": "executorch", "litert": "litert_torch"}


class ConversionError(BackendError):
    """Its cause is the vendor's own error."""


def require_converter(name: str) -> None:
    if importlib.util.find_spec(_PACKAGES[name]) is None:
        raise MissingBackendError(
            f"{_PACKAGES[name]} is not installed; install it with: pip install 'leantensor[{name}]'"
        )


class Converted:
    """A module with inputs of fixed shapes. It is converted when it is first run."""

    def __init__(self, phone: Phone, module: torch.nn.Module, example: Sequence[Tensor]) -> None:
        self._phone, self._module, self._example = phone, module, tuple(example)
        self._made: dict[str, Any] = {}

    def run(self, inputs: Sequence[Value], kernels: Kernels) -> list[Value]:
        """The "reference" kernels show what the converter alone has done. Raises BackendError."""
        if kernels != "reference" or self._phone.name == "litert":
            return list(self._phone.run(self.content(kernels), inputs, kernels))
        program = self._edge("plain").exported_program().module()
        with torch.no_grad():
            return [to_array(x) for x in program(*map(torch.tensor, inputs))]

    def content(self, kernels: Kernels) -> bytes:
        if self._phone.name == "litert":
            return bytes(self._once("file", self._to_litert))
        return bytes(self._once(kernels, lambda: self._edge(kernels).to_executorch().buffer))

    def exported(self) -> Any:
        """Both converters start with this."""
        return self._once("exported", lambda: torch.export.export(self._module, self._example))

    def _to_litert(self) -> Any:
        litert = importlib.import_module("litert_torch")
        return litert.convert(self._module, self._example).model_content()

    def _edge(self, kernels: Kernels) -> Any:
        exported = self.exported()

        def lower() -> Any:
            xnnpack = "executorch.backends.xnnpack.partition.xnnpack_partitioner"
            parts = [importlib.import_module(xnnpack).XnnpackPartitioner()] * (kernels == "xnnpack")
            exir = importlib.import_module("executorch.exir")
            return exir.to_edge_transform_and_lower(exported, partitioner=parts)

        return self._guarded(lower)

    def _once(self, key: str, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            try:
                self._made[key] = self._guarded(make)
            except ConversionError as error:
                self._made[key] = error
        if isinstance(self._made[key], ConversionError):
            raise self._made[key]
        return self._made[key]

    @staticmethod
    def _guarded(make: Callable[[], Any]) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"), silenced(), torch.no_grad(), _settled():
                return make()
        except (ConversionError, MemoryError):
            raise
        except Exception as error:
            raise ConversionError(f"the converter fails: {explain(error)}") from error


@contextmanager
def _settled() -> Iterator[None]:
    """A converter makes so many objects that Python would search all the old ones many times."""
    if is_ours := not gc.get_freeze_count():
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()
