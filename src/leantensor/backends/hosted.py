"""Engines that run a backend of the public protocol."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from leantensor.backends.engine import Engine, Executable
from leantensor.backends.host import Loaded, start
from leantensor.backends.model import Purpose
from leantensor.backends.protocol import Backend
from leantensor.backends.specs import format_spec
from leantensor.backends.stage import stage
from leantensor.graph.element_types import is_numpy_number
from leantensor.graph.structure import Graph
from leantensor.program.values import TensorSpec, Value


@dataclass(frozen=True)
class Choice:
    """A backend, and the options that the user chose for it."""

    name: str
    backend: type[Backend]
    options: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None  # `module:attribute`, by which a worker finds it

    @property
    def spec(self) -> str:
        return format_spec(self.name, self.options)

    @property
    def python(self) -> str | None:
        return self.options.get("python")

    @property
    def own_options(self) -> dict[str, str]:
        return {key: value for key, value in self.options.items() if key != "python"}


class HostedEngine(Engine):
    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self.name, self.spec = choice.name, choice.spec

    def exposable(self, wanted: Sequence[TensorSpec], boundary: Sequence[TensorSpec]) -> list[str]:
        if not self.choice.backend.takes_containers:
            return super().exposable(wanted, boundary)
        # ONNX Runtime has no call that carries both those and the types that NumPy lacks.
        if not all(spec.is_numeric_tensor for spec in boundary):
            return [spec.name for spec in wanted if not _is_non_numpy(spec)]
        if any(map(_is_non_numpy, (*wanted, *boundary))):
            return super().exposable(wanted, boundary)
        return [spec.name for spec in wanted]


class LocalEngine(HostedEngine):
    """A backend in this process."""

    def __init__(self, choice: Choice) -> None:
        super().__init__(choice)
        self._backend = start(choice.backend, choice.own_options, choice.name)

    @property
    def version(self) -> str:
        return str(self._backend.version)

    @property
    def kernels(self) -> Hashable:
        return self.choice.backend, self._backend.kernels()

    def compile(self, graph: Graph, purpose: Purpose) -> Executable:
        # A function may edit the file that it is given.
        model = stage(graph, self.choice.backend, purpose, as_copy=self.choice.target is None)
        return _LocalProgram(Loaded(self._backend, self.spec, model))


class _LocalProgram(Executable):
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

    def run(self, feeds: Mapping[str, Value]) -> dict[str, Value]:
        return self._loaded.run(feeds)


def _is_non_numpy(spec: TensorSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind != "O" and not is_numpy_number(spec.dtype)
