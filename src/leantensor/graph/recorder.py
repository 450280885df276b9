"""How the tensors of a run reach whoever records them."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

from leantensor.files.dump_format import Kind
from leantensor.program.values import Value


class Recorder(Protocol):
    """It is offered what the run computes, and picks what matches its `patterns`."""

    patterns: tuple[str, ...]
    holds_arrays: bool  # If so, it must share no memory with the caller of the run.

    def add(self, name: str, kind: Kind, value: Value) -> None: ...


def matches(name: str, patterns: Iterable[str]) -> bool:
    # A name that holds `[` is not a glob for itself.
    return any(pattern in ("*", name) or fnmatchcase(name, pattern) for pattern in patterns)


class Scope(NamedTuple):
    """Where a run is: in the main graph, or in one iteration of a body."""

    recorder: Recorder
    prefix: str = ""
    outputs: Collection[str] = ()

    def record(self, pairs: Iterable[tuple[str, Value]], kind: Kind | None = None) -> None:
        for name, value in pairs:
            computed: Kind = "output" if name in self.outputs else "intermediate"
            self.recorder.add(self.prefix + name, kind or computed, value)

    def inner(self, label: str) -> "Scope":
        return Scope(self.recorder, f"{self.prefix}{label}/")


SCOPE: ContextVar[Scope | None] = ContextVar("scope", default=None)


@contextmanager
def entering(scope: Scope) -> Iterator[None]:
    token = SCOPE.set(scope)
    try:
        yield
    finally:
        SCOPE.reset(token)
