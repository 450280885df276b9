"""ExecuTorch or LiteRT in a worker, so that a kernel that crashes is a finding."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from leantensor.arrays.dtypes import Array
from leantensor.backends.requests import Responder, engine_of
from leantensor.backends.runtimes.phones import ExecuTorch, LiteRt, PhoneBackend
from leantensor.backends.specs import name_in

Kernels = Literal["reference", "plain", "xnnpack"]

_BACKENDS: dict[str, type[PhoneBackend]] = {"executorch": ExecuTorch, "litert": LiteRt}
_HANG_SECONDS = 600.0  # Plain kernels can be a hundred times slower than PyTorch.


class Phone:
    def __init__(self, spec: str) -> None:
        self.engine = engine_of(spec, _BACKENDS[name_in(spec)])
        self.name, self._responder = self.engine.name, Responder(self.engine)
        self.choice = self.engine.choice.options.get("xnnpack")
        self.kernels: Kernels = "plain" if self.choice == "off" else "xnnpack"

    def __enter__(self) -> Self:
        self.engine.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()

    def run(
        self, content: bytes, inputs: Sequence[Array], kernels: Kernels, *, taps: bool = False
    ) -> Any:
        """Raises BackendError."""
        request = {"content": content, "inputs": inputs, "kernels": kernels, "taps": taps}
        return self._responder.ask(request, _HANG_SECONDS)
