"""What an operation states about itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from leantensor.arrays.layout import order_of
from leantensor.arrays.views import dtype_name
from leantensor.dispatch.devices import Route

Outcome = TypeVar("Outcome")


class Result(NamedTuple):
    """A result without its data."""

    shape: Sequence[Any]  # None for a size that depends on values
    dtype: str
    order: Sequence[int] | None = None  # the axes in memory, outermost first; None for C order


def like(array: Any) -> Result:
    return Result(tuple(array.shape), dtype_name(array), order_of(array))


class Pullback(NamedTuple):
    """A backward pass: `function(*upstream, *arrays, *settings)` gives gradients by argument name.

    `upstream` has a gradient for each differentiable result. Only `arrays` may hold arrays, because
    frameworks must know what is kept. The function calls other operations, so it runs on any array.
    """

    function: Callable[..., Mapping[str, Any]]
    arrays: Sequence[Any]
    settings: Sequence[Any] = ()


@dataclass(eq=False)
class Declaration:
    """Each function takes checked arguments, of which the first is an array.

    Attributes:
        name, signature: As in a torch schema. Saved programs refer to both, so they never change.
            An operation without results writes to its first argument.
        shapes: `(*arguments)`, reading only shapes and dtypes, gives a `Result` or a list of them.
        cpu: `(*arguments)` on ndarrays.
        gpu: `(*arguments)` on torch tensors that stay on their device. By default, `portable`.
        portable: `(xp, *arguments)` in the operations of `Standard`, for exports and for devices
            without kernels. Its framework can differentiate it, so gradients need none.
        xla: `(operation, *arguments)` on JAX arrays: it deals with bad values, and chooses between
            `cpu` and `portable`. By default, `portable`.
        gradient: `(wanted, result, *arguments)` gives the `Pullback` for the names in `wanted`.
            Without one, torch differentiates `portable`.
        differentiable: How many of the results, from the first, have a gradient.
        waits: Whether `gpu` reads something back, which a CUDA graph cannot capture.
    """

    name: str
    signature: str
    shapes: Callable[..., Result | list[Result] | None]
    cpu: Callable[..., Any]
    gpu: Callable[..., Any] | None = None
    portable: Callable[..., Any] | None = None
    gradient: Callable[..., Pullback] | None = None
    differentiable: int = 1
    waits: bool = False
    xla: Callable[..., Any] | None = None
    argument_names: list[str] = field(init=False)
    writes: bool = field(init=False)

    def __post_init__(self) -> None:
        arguments, _, results = self.signature.rpartition(") -> ")
        self.argument_names = [item.split()[-1] for item in arguments.split(",")]
        self.writes = results == "()"
        DECLARED[self.name] = self
        for observer in _observers:
            observer(self)


@dataclass(frozen=True)
class Routine(Generic[Outcome]):
    """Work that no framework traces or differentiates, so it states only its three forms.

    They take the same arguments. The caller asks `route_of` once, and calls the form `on` that.
    """

    cpu: Callable[..., Outcome]
    gpu: Callable[..., Outcome]
    portable: Callable[..., Outcome]

    def on(self, route: Route) -> Callable[..., Outcome]:
        form: Callable[..., Outcome] = getattr(self, route)
        return form


DECLARED: dict[str, Declaration] = {}
_observers: list[Callable[[Declaration], None]] = []


def for_each_declaration(observer: Callable[[Declaration], None]) -> None:
    """Call `observer` with the operations declared so far, and with each later one."""
    _observers.append(observer)
    for operation in list(DECLARED.values()):
        observer(operation)
